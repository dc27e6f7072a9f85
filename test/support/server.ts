import { equal } from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  appendFileSync,
  copyFileSync,
  existsSync,
  globSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  writeFileSync,
} from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { setDefaultCACertificates } from 'node:tls';
import { Sandbox } from 'e2b';
import { withLock } from '../../host/setup/lock.ts';
import { temporalClient } from '../../temporal/connection.ts';
import { folderOf, removeCgroupsOfAll } from './machine-processes.ts';
import { QUICK_GUEST } from './toolchain.ts';

/** Warm machines that no test waits for would only take the cores. */
const FRUGAL = { AENV_KERNEL_ARGUMENTS: QUICK_GUEST.join(' '), AENV_POOL_MEMORY: '0', AENV_SPARE_VMMS: '0' };
/** The machine's own settings file may name a store that is in use. */
const NO_FILE = { AENV_CONFIG: '/dev/null' };
/** As on a host with 8 CPUs. */
export const WITH_THREADS = { AENV_TRAFFIC_THREADS: '2' };
export const WITH_POOL = { AENV_POOL_MEMORY: '100MiB' };

export const AENV = join(import.meta.dirname, '../../bin/aenv.js');

let lastPort = 10_000 + (process.pid % 100) * 100;

/**
 * A port to listen on later. It is below the range from which the kernel serves every socket that asks for any port,
 * so none of those can take it meanwhile, and it is handed out once.
 */
export async function freePort() {
  for (;;) {
    const port = ++lastPort;
    const server = createServer().listen(port, '0.0.0.0');
    if (!(await once(server, 'listening').catch(() => false))) continue;
    await once(server.close(), 'close');
    return port;
  }
}

/** Copies logs to where `npm test` keeps them if the run fails. Those that do not exist are left out. */
export function keepLogs(name, paths, output = '') {
  if (!process.env.AENV_TEST_LOGS) return;
  const folder = join(process.env.AENV_TEST_LOGS, name);
  mkdirSync(folder, { recursive: true });
  if (output) writeFileSync(join(folder, 'output.log'), output);
  for (const path of paths) readOr(() => copyFileSync(path, join(folder, basename(path))));
}

/** Polls until `check` gives something truthy, and returns that. It slows down, since the checks take the cores too. */
export async function eventually(check, timeoutMs = 60_000) {
  const deadline = Date.now() + timeoutMs;
  for (let restMs = 50; ; restMs = Math.min(1.2 * restMs, 300)) {
    const value = await check();
    if (value) return value;
    if (Date.now() > deadline) throw new Error(`never true: ${check}`);
    await sleep(restMs);
  }
}

/** A call is answered a moment before its workflow has recorded the outcome, and this waits for that. */
export const recordedStatus = (temporal, sandboxId) =>
  eventually(async () => {
    const { status } = (await temporal.workflow.getHandle(`sandbox/${sandboxId}`).describe()).memo;
    return !['starting', 'pausing', 'resuming'].includes(status.state) && status;
  });

/** A host begins a pause before its workflow has recorded it, and this waits for that. */
export const recordedPause = (temporal, sandboxId) =>
  eventually(
    async () => (await temporal.workflow.getHandle(`sandbox/${sandboxId}`).describe()).memo.status.state === 'pausing',
  );

export function requireNoRouteOut() {
  if (execFileSync('ip', ['route', 'show', 'default']).length > 0) {
    throw new Error('A test server needs a network namespace with no route out; run it with `npm test`.');
  }
}

const readOr = (read, fallback) => {
  try {
    return read();
  } catch {
    return fallback;
  }
};

/** One of aenv's servers in a home of its own, started as a user would. */
export class AenvProcess {
  log = '';
  owners = new Map();
  /** Which `aenv` runs, and in which folder. */
  launch = { program: AENV };

  constructor(parent = tmpdir()) {
    this.home = mkdtempSync(join(parent, 'aenv-home-'));
  }

  /** `prefix` is a program that becomes the server, such as `nsenter`. */
  spawn(command, prefix = []) {
    // A run that is interrupted stops its servers.
    const [file, ...args] = [
      ...prefix,
      'setpriv',
      '--pdeathsig',
      'INT',
      process.execPath,
      this.launch.program,
      command,
    ];
    this.logStart = this.log.length;
    this.process = spawn(file, args, {
      env: { ...process.env, ...NO_FILE, ...FRUGAL, ...this.settings },
      stdio: ['ignore', 'pipe', 'pipe'],
      detached: true,
      cwd: this.launch.cwd,
    });
    for (const output of [this.process.stdout, this.process.stderr]) {
      output.on('data', (text) => {
        this.log += text;
        if (process.env.AENV_TEST_LOG) appendFileSync(process.env.AENV_TEST_LOG, `${this.process.pid} ${text}`);
      });
    }
    this.exit = once(this.process, 'exit');
  }

  until(check) {
    return eventually(() => {
      if (!this.running) throw new Error(`the server ended:\n${this.log}`);
      return check();
    }, 200_000);
  }

  untilLogged(text) {
    return this.until(() => this.log.includes(text, this.logStart));
  }

  get running() {
    return this.process.exitCode === null && this.process.signalCode === null;
  }

  /** Signals the server's process group, as a terminal does, and returns its exit status. */
  async stop(signal = 'SIGINT') {
    if (this.running) process.kill(-this.process.pid, signal);
    return (await this.exit)[0];
  }

  /** Calls the API. The answer's `body` is parsed. */
  async api(method, path, body, headers = {}) {
    const response = await fetch(this.url + path, {
      method,
      headers: { 'x-api-key': this.env.E2B_API_KEY, 'content-type': 'application/json', ...headers },
      body: body === undefined || typeof body === 'string' ? body : JSON.stringify(body),
    });
    const text = await response.text();
    return { status: response.status, headers: response.headers, body: text ? JSON.parse(text) : undefined };
  }

  /** The processes that work in this home or name it. */
  processes() {
    return readdirSync('/proc')
      .filter((name) => /^\d+$/.test(name))
      .map((pid) => ({
        pid: Number(pid),
        command: readOr(() => readFileSync(`/proc/${pid}/cmdline`, 'utf8').replaceAll('\0', ' '), ''),
        cwd: folderOf(pid),
      }))
      .filter(({ command, cwd }) => cwd.startsWith(this.home) || command.includes(this.home));
  }

  /** The pid of a sandbox's VMM. One that has been seen is still found once its folder is gone. */
  vmmOf(sandboxId) {
    const vmms = this.processes().filter(({ command }) => /^\S*(qemu-system|firecracker)/.test(command));
    for (const { pid, cwd } of vmms)
      this.owners.set(
        pid,
        readOr(() => readFileSync(join(cwd, 'sandbox'), 'utf8'), this.owners.get(pid)),
      );
    return vmms.find(({ pid }) => this.owners.get(pid) === sandboxId)?.pid;
  }

  async destroy(signal = 'SIGINT') {
    if (this.process) await this.stop(signal);
    for (const { pid } of this.processes()) readOr(() => process.kill(pid, 'SIGKILL'));
    const logs = ['temporal/temporal.log', 'host/blockd/blockd.log'].map((path) => join(this.home, path));
    keepLogs(basename(this.home), logs, this.log);
    await removeCgroupsOfAll(join(this.home, 'host/machines'));
    rmSync(this.home, { recursive: true, force: true, maxRetries: 5 });
  }
}

/** `aenv serve`. */
export class TestServer extends AenvProcess {
  /** On a new home. */
  static start(settings = {}, launch) {
    return TestServer.#start(settings, { launch });
  }

  /** On a copy of a home in which `base` has been booted and uploaded, which is done once in a run of `npm test`. */
  static async withBase(settings = {}) {
    const original = process.env.AENV_TEST_HOME;
    if (original)
      await withLock(`${original}.lock`, async () => existsSync(original) || TestServer.#bootBase(original));
    return TestServer.#start(settings, { original });
  }

  static async #bootBase(destination) {
    const server = await TestServer.start();
    try {
      await server.until(() => globSync(join(server.home, 'host/snapshots/*.durable')).length > 0);
      equal(await server.stop(), 0, server.log);
      renameSync(server.home, destination);
    } finally {
      await server.destroy();
    }
  }

  static async #start(settings, { launch, original }) {
    requireNoRouteOut();
    const server = new TestServer();
    if (launch) server.launch = launch;
    if (original) execFileSync('cp', ['--archive', '--no-target-directory', original, server.home]);
    const ports = { AENV_PORT: await freePort(), AENV_TEMPORAL_PORT: await freePort() };
    server.settings = { AENV_HOME: server.home, ...ports, AENV_TEMPORAL_UI_PORT: await freePort(), ...settings };
    try {
      await server.start();
    } catch (error) {
      await server.destroy();
      throw error;
    }
    return server;
  }

  async start() {
    const hasTls = Boolean(this.settings.AENV_LOCAL_TLS ?? this.settings.AENV_TLS_CERT);
    this.url = `${hasTls ? 'https' : 'http'}://127.0.0.1:${this.settings.AENV_PORT}`;
    this.spawn('serve');
    if (hasTls) await this.untilLogged('Serving on https://');
    else await this.until(async () => (await fetch(`${this.url}/health`).catch(() => undefined))?.status === 204);

    const exports = execFileSync(process.execPath, [AENV, 'env', ...(hasTls ? ['--cache-dir', this.home] : [])], {
      env: { ...process.env, ...NO_FILE, ...this.settings },
    });
    /** What `aenv env` prints. */
    this.env = Object.fromEntries([...String(exports).matchAll(/^export (\w+)=(.*)$/gm)].map(([, ...pair]) => pair));
    if (hasTls) setDefaultCACertificates([readFileSync(this.env.NODE_EXTRA_CA_CERTS, 'utf8')]);
    this.temporal ??= temporalClient({ address: this.env.TEMPORAL_ADDRESS, namespace: 'default' });
    // The SDK would otherwise call its public default.
    Object.assign(process.env, this.env);
  }

  async node() {
    return (await this.api('GET', '/nodes')).body[0];
  }

  workflow(sandboxId) {
    return this.temporal.workflow.getHandle(`sandbox/${sandboxId}`);
  }

  async destroy(signal) {
    await this.temporal?.connection.close();
    await super.destroy(signal);
  }
}

/** The trimmed output of a command. */
export const output = async (sandbox, command, options) => (await sandbox.commands.run(command, options)).stdout.trim();

/** A sandbox, or a new one with these options, with a process and a file that exist only in its memory. */
export async function marked(given) {
  const sandbox = given instanceof Sandbox ? given : await Sandbox.create(given);
  const { pid } = await sandbox.commands.run('sleep 9999', { background: true, timeoutMs: 0 });
  await sandbox.files.write('/dev/shm/mark', sandbox.sandboxId);
  const expectIntact = async (copy = sandbox) =>
    equal(await output(copy, `kill -0 ${pid} && cat /dev/shm/mark`), sandbox.sandboxId);
  return { sandbox, expectIntact };
}
