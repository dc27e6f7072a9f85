// What a request and an idle moment cost as a fleet grows. The hosts are simulated; all else is real.
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { getSignature, Sandbox } from 'e2b';
import { pino } from 'pino';
import { randomId } from '../domain/ids.ts';
import { prepareNamespace } from '../temporal/namespace.ts';
import { ManyHosts } from '../test/simulation/harness/many-hosts.ts';
import { TestFleet } from '../test/support/fleet.ts';
import { eventually } from '../test/support/server.ts';
import { startTemporalGate } from '../test/support/temporal-gate.ts';
import { HOUR_MS } from './rig.ts';

const IDLE_SECONDS = 30;
const BATCH = 100;
const SETTLE_MS = 180_000;
/** What goes on whether or not there are requests. `fleet-idle` counts it, and `fleet-calls` does not. */
const PERIODIC = [
  /^hosts' |compareMachines|rpc\/report|ListWorkflowExecutions/,
  /and "host" = |count\(\*\)|"(meta|team_load|hosts|stats|failed_uploads)"/,
  /^update "events".* returning |"reservations" where "expires_at" </,
  // Nothing tells whose transaction these belong to.
  /^(begin|commit)\b/,
];
const isCaused = (call) => !PERIODIC.some((pattern) => pattern.test(call));

/** Gives `onCall` the text of each statement on its way to PostgreSQL. */
async function watchDatabase({ port, url }, onCall) {
  const server = createServer({ noDelay: true }, (client) => {
    client.on('data', (bytes) => {
      for (const [statement] of String(bytes).matchAll(/(select|insert|update|delete|begin|commit)\b[^\0]*/gi))
        onCall(statement);
    });
    pipeline(client, connect({ host: '127.0.0.1', port, noDelay: true }), client, () => undefined);
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return url.replace(`:${port}/`, `:${server.address().port}/`);
}

/** One API server and its hosts, with every call between them, Temporal and the database on record. */
class CountedFleet {
  calls = [];
  /** Running sandboxes that no request has named yet. */
  unused = [];
  folder = mkdtempSync(join(tmpdir(), 'aenv-store-'));

  async start() {
    const note = (call) => this.calls.push(call);
    const fleet = (this.fleet = await TestFleet.start({
      apiServers: 0,
      hosts: 0,
      settings: { AENV_STORE: this.folder },
    }));
    this.direct = { address: fleet.address, namespace: 'fleet' };
    await prepareNamespace(fleet.temporal, this.direct, pino({ level: 'silent' }));
    this.gate = await startTemporalGate(fleet, (headers) =>
      note(`${headers.caller ?? "the API server's"} ${headers[':path']}`),
    );
    const { env } = this.gate;
    const tls = {
      serverRootCACertificate: readFileSync(env.TEMPORAL_TLS_SERVER_CA_CERT_PATH),
      serverNameOverride: env.TEMPORAL_TLS_SERVER_NAME,
    };
    this.gated = {
      ...this.direct,
      address: env.TEMPORAL_ADDRESS,
      apiKey: env.TEMPORAL_API_KEY,
      tls,
      metadata: { caller: "hosts'" },
    };
    Object.assign(fleet.settings, env, { AENV_DATABASE_URL: await watchDatabase(fleet.database, note) });
    await fleet.addApiServer();
    [this.server] = fleet.apiServers;
    Object.assign(process.env, this.server.env);
    this.hosts = new ManyHosts(fleet, note);
  }

  async growTo(hosts, endpoint) {
    await this.hosts.growTo(hosts, endpoint);
    // The API server reads the list of hosts every 5 s.
    await sleep(6_000);
  }

  async fillTo(sandboxes) {
    const running = async () =>
      Number((await this.fleet.database.query("select count(*) from sandboxes where state = 'running'"))[0].count);
    // In batches, or their first tasks would still be queued when the counting begins.
    for (let count = await running(); count < sandboxes; count += BATCH) {
      this.unused.push(...(await this.hosts.addSandboxes(Math.min(BATCH, sandboxes - count))));
      await eventually(async () => (await running()) >= count, HOUR_MS);
    }
    await eventually(async () => (await running()) >= sandboxes, HOUR_MS);
    await this.#causedCalls();
  }

  async callsPerSecond() {
    this.calls = [];
    await sleep(IDLE_SECONDS * 1000);
    return this.calls.length / IDLE_SECONDS;
  }

  /** The mean for each kind of request. */
  async callsPerRequest(rounds) {
    const { server } = this;
    const status = async (expected, answer) => {
      const { status } = await answer;
      if (status !== expected) throw new Error(`a request got a ${status}`);
    };
    const traffic = (id) =>
      fetch(`${server.url}/files?path=a`, {
        headers: { 'e2b-sandbox-id': id, 'x-access-token': this.hosts.secret.accessToken(id) },
      });
    const created = [];
    const requests = {
      create: async () => created.push(await Sandbox.create()),
      get: (id) => Sandbox.getInfo(id),
      list: () => Sandbox.list().nextItems(),
      wake: (id) => status(200, traffic(id)),
      'signed URL': async (id) => {
        const { signature } = await getSignature({
          path: 'a',
          operation: 'read',
          envdAccessToken: this.hosts.secret.accessToken(id),
        });
        await status(200, fetch(`${server.url}/files?${new URLSearchParams({ path: 'a', signature })}`));
      },
      'log read': (id) => status(200, server.api('GET', `/v2/sandboxes/${id}/logs`)),
      'wrong id': () =>
        Promise.all([status(404, server.api('GET', `/sandboxes/${randomId()}`)), status(502, traffic(randomId()))]),
    };
    const suspend = (id) =>
      this.fleet.temporal.workflow
        .getHandle(`sandbox/${id}`)
        .executeUpdate('suspend', { args: [{ reason: 'to wake it' }] });
    const means = {};
    for (const [kind, request] of Object.entries(requests)) {
      const ids = this.unused.splice(-rounds);
      if (kind === 'wake') await Promise.all(ids.map(suspend));
      await this.#causedCalls();
      for (const id of ids) await request(id);
      means[kind] = (await this.#causedCalls()) / rounds;
    }
    await Promise.all(created.map((sandbox) => sandbox.kill()));
    return means;
  }

  /** Waits until requests cause no more calls, and gives how many they have caused since the last time. */
  async #causedCalls() {
    const caused = () => this.calls.filter(isCaused);
    const deadline = Date.now() + SETTLE_MS;
    for (let before = -1; before < (before = caused().length);) {
      if (Date.now() > deadline) throw new Error(`calls go on with no requests, such as: ${caused().at(-1)}`);
      await sleep(1_500);
    }
    return this.calls.splice(0).filter(isCaused).length;
  }

  async stop() {
    await this.hosts?.destroy();
    this.gate?.close();
    await this.fleet?.destroy();
    rmSync(this.folder, { recursive: true, force: true });
  }
}

export const FLEET_ROW = {
  name: 'fleet',
  unit: 'calls',
  ownServers: true,
  async run(_rig, rounds = 10) {
    const fleet = new CountedFleet();
    try {
      await fleet.start();
      await fleet.growTo(5, fleet.gated);
      await fleet.fillTo(100);
      const small = await fleet.callsPerRequest(rounds);
      await fleet.growTo(50, fleet.gated);
      const baseline = [await fleet.callsPerSecond()];
      await fleet.fillTo(10_000);
      const ours = [await fleet.callsPerSecond()];
      // Their heartbeats count in neither row, so they need not load the gate.
      await fleet.growTo(500, fleet.direct);
      const large = await fleet.callsPerRequest(rounds);

      const kinds = Object.keys(small);
      const worst = kinds.reduce((a, b) => (large[b] / small[b] > large[a] / small[a] ? b : a));
      const note = `the worst is ${worst}; ${kinds.map((kind) => `${kind} ${large[kind]} (${small[kind]})`).join(', ')}`;
      return [
        { name: 'fleet-calls', atMost: 1.1, ours: [large[worst]], baseline: [small[worst]], note },
        { name: 'fleet-idle', atMost: 1.5, unit: 'calls/s', ours, baseline },
      ];
    } finally {
      await fleet.stop();
    }
  },
};
