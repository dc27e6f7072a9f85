// Hundreds of hosts in one process. Each has a worker's real supervisor, ledger, admission, lease, search for orphans,
// task queue and RPC server. Its machines are objects, whose files are empty and which run no commands.
import { join } from 'node:path';
import { randomUUID } from 'node:crypto';
import pLimit from 'p-limit';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { createMachineActivities } from '../../../activities/machines.ts';
import { createPresenceActivities } from '../../../activities/presence.ts';
import { HOST_HEADERS } from '../../../domain/hosts/host.ts';
import { randomId } from '../../../domain/ids.ts';
import { hostQueue, SANDBOX_WORKFLOW, sandboxWorkflowId } from '../../../domain/names.ts';
import { FORMAT } from '../../../domain/record.ts';
import { ClusterSecret } from '../../../domain/secrets.ts';
import { Pool } from '../../../host/pools/pool.ts';
import { Admission } from '../../../host/sandboxes/admission.ts';
import { Capacity } from '../../../host/sandboxes/capacity.ts';
import { Ledger } from '../../../host/sandboxes/ledger.ts';
import { Supervisor } from '../../../host/sandboxes/supervisor.ts';
import { Catalog, templateIdOf } from '../../../store/catalog.ts';
import { DirectoryStore } from '../../../store/directory-store.ts';
import { keys } from '../../../store/keys.ts';
import { putRecord } from '../../../store/records.ts';
import { temporalClient } from '../../../temporal/connection.ts';
import { startTemporalWorkers } from '../../../temporal/workers.ts';
import { Cleanup } from '../../../util/cleanup.ts';
import { untimed } from '../../../util/timed.ts';
import { FailedUploads } from '../../../worker/failed-uploads.ts';
import { Membership } from '../../../worker/membership.ts';
import { OrphanReclaimer } from '../../../worker/orphans.ts';
import { rpcHandlers } from '../../../worker/rpc-handlers.ts';
import { rpcServer } from '../../../worker/rpc.ts';
import { listen } from '../../../worker/server.ts';
import { serveHost } from '../../../worker/traffic/index.ts';
import { startOptions } from '../../../workflows/sandbox/starting.ts';
import { times } from '../../support/size.ts';

const vmm = { name: 'qemu', version: 'simulated', cpu: 'none' };
const resources = { cpuCount: 1, memoryMiB: 128, diskMiB: 64 };
const templateId = templateIdOf('base');
const LOST_AFTER_SECONDS = 300;

const logger = pino({ level: 'error' });
const nothing = async () => {};

const machine = { vmm, exited: new Promise(() => {}), pause: nothing, resume: nothing, capture: async () => 'nothing' };
const files = { read: async () => ({ length: 0, modifiedMs: 0, content: [] }) };
const guest = { slot: { index: 0, enforce: nothing }, machine, agent: { files, holdOutput: nothing, close() {} } };
const launcher = {
  launch: async () => ({ ...guest, name: randomId() }),
  run: nothing,
  kill: nothing,
  destroy: nothing,
};

const manifests = new Map();
/** What a host's parts need of its storage. All hosts share it. */
const storage = {
  blocks: { sealDisk: nothing, cached: async () => new Map() },
  readAhead: { begin() {} },
  merger: { shortening: (work) => work((chain) => chain) },
  snapshots: {
    find: async (id) => manifests.get(id),
    load: async (id) => manifests.get(id),
    save: async (manifest) => void manifests.set(manifest.id, manifest),
    statePath: (id) => id,
    stateDigest: async () => '0'.repeat(64),
    unlessOutage: (_manifest, start) => start,
  },
};

export class ManyHosts {
  hosts = [];
  #cleanup = new Cleanup(console.error);
  #stopping = new AbortController();

  /** `fleet` has a directory for its store. `onCall` gets the name of each RPC, activity and request that a host takes. */
  constructor(fleet, onCall) {
    Object.assign(this, { fleet, onCall });
    this.store = new DirectoryStore(fleet.settings.AENV_STORE);
    this.secret = new ClusterSecret(fleet.settings.AENV_CLUSTER_SECRET);
  }

  /** Adds hosts until there are that many. These reach Temporal at `endpoint`. */
  async growTo(count, endpoint) {
    const client = temporalClient(endpoint);
    this.#cleanup.add(() => client.connection.close());
    const added = await Promise.all(
      times(count - this.hosts.length, (at) => this.#open(`host-${this.hosts.length + at}`, client)),
    );
    this.hosts.push(...added);
    const queues = added.map(({ name, activities }) => ({
      taskQueue: hostQueue(name),
      activities,
      maxConcurrentActivityTaskPolls: 2,
    }));
    const workers = await startTemporalWorkers(
      { endpoint, identity: 'hosts', metrics: new Registry(), logger },
      queues,
    );
    this.#cleanup.add(() => workers.stop());
    await pLimit(8).map(added, ({ membership }) => membership.join().then(() => membership.register()));
    this.snapshot ??= await this.#publishBase();
  }

  /** Running sandboxes with real workflows, spread over the hosts. No API server has seen them. Gives their ids. */
  async addSandboxes(count) {
    const endAt = new Date(Date.now() + 86_400_000).toISOString();
    return pLimit(16).map(Array.from({ length: count }), async (_, at) => {
      const [id, { name: host, supervisor }] = [randomId(), this.hosts[at % this.hosts.length]];
      const facts = { id, templateId, startedAt: new Date().toISOString(), resources, metadata: {}, onTimeout: 'kill' };
      const status = { revision: 1, state: 'running', endAt, host, snapshot: this.snapshot };
      const input = { facts, status, metadataHashes: [], progress: { epoch: 1, operation: 0, answered: [] } };
      await this.fleet.temporal.workflow.start(SANDBOX_WORKFLOW, startOptions(input));
      await supervisor.start(sandboxWorkflowId(id), { id, epoch: 1, snapshotId: this.snapshot.id, templateId });
      return id;
    });
  }

  async destroy() {
    this.#stopping.abort();
    for (const { membership } of this.hosts) membership.stop();
    await this.#cleanup.run();
  }

  async #open(name, client) {
    const { fleet, store, secret, onCall } = this;
    const admission = new Admission(new Capacity({ home: fleet.folder, maxSandboxes: 1000 }), () => undefined);
    const ledger = await Ledger.open(join(fleet.folder, name), logger);
    const parts = { ...storage, launcher, admission, ledger, secret, timed: untimed, logger };
    const supervisor = new Supervisor({ ...parts, pool: new Pool(parts), timelines: { open: () => undefined } });
    const { server, url } = await listen(name, { secret, tls: {}, address: '127.0.0.1', port: 0 });
    this.#cleanup.add(() => server.close().closeAllConnections());
    const record = { name, url, vmm };
    const membership = new Membership({
      ...parts,
      record,
      lostAfterSeconds: LOST_AFTER_SECONDS,
      client,
      store,
      supervisor,
    });
    const orphans = new OrphanReclaimer({ client, supervisor, logger });
    void orphans.watch(this.#stopping.signal);

    const host = {
      ...parts,
      supervisor,
      recorder: { pending: () => [] },
      snapshots: { ...parts.snapshots, notDurable: async () => [] },
      pool: { warmCount: 0 },
      driver: { incompatibility: () => undefined },
    };
    const reporting = { drain: { progress: () => undefined }, failedUploads: new FailedUploads(), home: fleet.folder };
    const rpc = rpcServer(rpcHandlers({ host, membership, orphans, secret, ...reporting }), logger);
    await serveHost(server, { supervisor, membership, threads: 0, rpc, logger }, this.#cleanup);
    const count = ({ url: path, headers }) => onCall(headers[HOST_HEADERS.sandbox] ? 'traffic' : path);
    server.on('request', count).on('checkContinue', count);
    const work = { ...createMachineActivities(supervisor), uploadLayers: nothing, publishManifest: nothing };
    const counted = Object.entries(work).map(([activity, run]) => [
      activity,
      (input) => (onCall(activity), run(input)),
    ]);
    const activities = { ...Object.fromEntries(counted), ...createPresenceActivities(LOST_AFTER_SECONDS) };
    return { name, supervisor, membership, activities };
  }

  async #publishBase() {
    const [snapshot, createdAt] = [{ id: `${randomId()}-1`, host: this.hosts[0].name }, new Date().toISOString()];
    const memory = { layers: [], vmm, stateSha256: '0'.repeat(64) };
    const manifest = {
      format: FORMAT,
      id: snapshot.id,
      createdAt,
      resources,
      guest: { user: 'user', env: {} },
      disk: [],
      memory,
    };
    await storage.snapshots.save(manifest);
    await putRecord(this.store, keys.manifest(snapshot.id), manifest);
    const build = { id: randomUUID(), snapshot, resources, createdAt };
    await new Catalog(this.store).publish({ templateId, name: 'base', tags: ['default'], build });
    return snapshot;
  }
}
