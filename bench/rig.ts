import { join } from 'node:path';
import { Template } from 'e2b';
import { execa } from 'execa';
import { Catalog } from '../store/catalog.ts';
import { DirectoryStore } from '../store/directory-store.ts';
import { eventually, TestServer } from '../test/support/server.ts';
import { BareVmm } from './bare.ts';
import { quiet } from './timing.ts';

export const NO_POOL = { AENV_POOL_MEMORY: '0' };
/** Undoes what the tests change. */
export const AS_SHIPPED = { AENV_KERNEL_ARGUMENTS: '', AENV_POOL_MEMORY: '', AENV_SPARE_VMMS: '' };
export const HOUR_MS = 3_600_000;

export async function echo(sandbox) {
  const { stdout } = await sandbox.commands.run('echo hello', { timeoutMs: 0, requestTimeoutMs: 0 });
  if (stdout !== 'hello\n') throw new Error(`echo printed ${stdout}`);
}

export const killAll = (sandboxes) => Promise.all(sandboxes.map((sandbox) => sandbox.kill()));

/** A server that is killed leaves the route of its range, so no later one can have that range. */
const RANGES = Array.from({ length: 100 }, (_, at) => ({ AENV_NETWORK_RANGE: `10.${100 + at}.0.0/16` })).values();

/** Servers side by side, each with its own `settings` and `launch`. Each gets the SDK's `options`. */
export async function withServers(kinds, use) {
  const servers = [];
  try {
    for (const [at, { settings, launch }] of kinds.entries()) {
      const range = RANGES.next().value;
      servers.push(await TestServer.start({ ...AS_SHIPPED, ...NO_POOL, ...range, ...settings }, launch));
      const { E2B_API_URL: apiUrl, E2B_SANDBOX_URL: sandboxUrl, E2B_API_KEY: apiKey } = servers[at].env;
      servers[at].options = { apiUrl, sandboxUrl, apiKey };
    }
    return await use(servers);
  } finally {
    for (const server of servers) await server.destroy('SIGKILL');
  }
}

/** A server, and the bare VMM for each of its templates. */
export class Rig {
  #bares = new Map();

  static async start(settings) {
    const server = await TestServer.start({ ...AS_SHIPPED, ...RANGES.next().value, ...settings });
    return Object.assign(new Rig(), { server });
  }

  /** `base` with 1 GiB of memory. */
  async large() {
    this.building ??= Template.build(Template().fromTemplate('base'), 'large', { cpuCount: 1, memoryMB: 1024 });
    await this.building;
    return 'large';
  }

  async buildOf(name) {
    const catalog = new Catalog(new DirectoryStore(join(this.server.home, 'store')));
    return (await catalog.resolve({ name, tag: 'default' })).build;
  }

  async bare(name = 'base') {
    if (!this.#bares.has(name)) {
      await this.settled();
      this.#bares.set(name, await BareVmm.prepare(this.server.home, (await this.buildOf(name)).snapshot.id));
    }
    return this.#bares.get(name);
  }

  async storedKiB() {
    return parseInt((await execa('du', ['-sk', join(this.server.home, 'store')], { reject: false })).stdout);
  }

  /** Resolves once every snapshot is durable. */
  async settled() {
    // Temporal's index must first have heard of the latest.
    await quiet();
    const query = "WorkflowType = 'persistSnapshot' AND ExecutionStatus = 'Running'";
    await eventually(async () => (await this.server.temporal.workflow.count(query)).count === 0, HOUR_MS);
  }

  async stop() {
    for (const bare of this.#bares.values()) await bare.stop();
    await this.server.destroy('SIGKILL');
  }
}
