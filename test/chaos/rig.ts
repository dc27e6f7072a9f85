// The fleet that is put to the test, and the run's own records.
import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { appendFileSync, mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Channel } from '../../fleet/channel/index.ts';
import { TestFleet } from '../support/fleet.ts';
import { WITH_POOL, WITH_THREADS } from '../support/server.ts';
import { Disk } from './disk.ts';
import { RECEIVER, startTeam, TEAM_NAME } from './team.ts';
import { volumesDirOf } from './volume.ts';

export const HOUR_MS = 3_600_000;
const CALL_TIMEOUT_MS = 150_000;

/** Every slow clock runs fast, and the cache is small, so that a short run sees losses, evictions and collections. */
const SETTINGS = {
  ...WITH_POOL,
  ...WITH_THREADS,
  AENV_SPARE_VMMS: 2,
  AENV_HOST_LOST_SECONDS: 21,
  AENV_GC_INTERVAL_SECONDS: 8,
  AENV_GC_GRACE_SECONDS: 15,
  AENV_RECORD_KEEP_SECONDS: 20,
  AENV_CHECKPOINT_KEEP_SECONDS: 10,
  AENV_CACHE_SIZE: '96MiB',
  AENV_WEBHOOK_ALLOWED_RANGES: `${RECEIVER}/32`,
};

export class Rig {
  /** When the last fault was over. */
  mendedAt = 0;
  /** Numbers files and builds. */
  serial = 0;
  counts = { operations: {}, onDrives: {}, failures: {}, faults: {}, ends: {}, damage: {} };
  stopped = new AbortController();
  #turn = 0;
  #images;

  /** `folder` gets the logs and the hosts' disks. */
  constructor(folder) {
    this.folder = folder;
  }

  async start(settings) {
    this.#images = mkdtempSync(join(this.folder, 'disk-images-'));
    execFileSync('mount', ['-t', 'tmpfs', 'images', this.#images]);
    this.fleet = await TestFleet.start({
      apiServers: 2,
      hosts: 0,
      settings: { ...SETTINGS, AENV_VOLUMES_DIR: volumesDirOf(this), ...settings },
    });
    this.channel = new Channel(new ClusterSecret(this.fleet.settings.AENV_CLUSTER_SECRET));
    await Promise.all([this.addHost(), this.addHost()]);
  }

  async addTeam() {
    this.team = await startTeam(this.fleet.apiServers[0]);
  }

  /** Each has a file system of its own, which can be made full and can lose power. */
  async addHost() {
    const disk = new Disk(this.folder, this.#images);
    const NODE_OPTIONS = ['./boot.ts', './crash-points.ts'].map((file) => `--import=${import.meta.resolve(file)}`);
    const settings = { NODE_OPTIONS: NODE_OPTIONS.join(' '), CHAOS_FOLDER: this.folder, CHAOS_BOOT_ID: randomUUID() };
    return Object.assign(await this.fleet.addHost(settings, disk.path), { disk });
  }

  /** Those that have not been destroyed. */
  get hosts() {
    return this.fleet.hosts.filter(({ namespace, name }) => namespace && name);
  }

  /** Leaves the host that much room, or all of it again. */
  leaveRoom({ disk }, bytes) {
    disk.leaveRoom(bytes);
  }

  sdkOptions(random) {
    return { ...random.pick(this.fleet.apiServers).options, apiKey: this.team.key, requestTimeoutMs: CALL_TIMEOUT_MS };
  }

  /** For what the SDK has no call, as the root key acting for the team. It fails as the SDK does. */
  async call(method, path, body) {
    const apiServer = this.fleet.apiServers[this.#turn++ % this.fleet.apiServers.length];
    const answer = await apiServer.api(method, path, body, { 'x-team-id': TEAM_NAME });
    if (answer.status >= 400) throw new Error(`${answer.status}: ${answer.body?.message}`);
    return answer.body;
  }

  get(path) {
    return this.call('GET', path);
  }

  /** The hosts that would take a request for that sandbox, even from an API server with an old route. */
  async hostsServing(id) {
    const answers = this.hosts.map(async ({ name, address }) => {
      const host = { name, url: `https://${address}:8001` };
      const found = this.channel.call(host, 'findSandbox', { id }, { timeoutMs: 1000 });
      return (await found.catch(() => undefined)) ? [name] : [];
    });
    return (await Promise.all(answers)).flat();
  }

  note(line) {
    appendFileSync(join(this.folder, 'calls.log'), `${new Date().toISOString()} ${line}\n`);
  }

  count(table, name) {
    this.counts[table][name] = (this.counts[table][name] ?? 0) + 1;
  }

  total(table) {
    return Object.values(this.counts[table]).reduce((sum, count) => sum + count, 0);
  }

  async stop() {
    this.stopped.abort();
    this.channel?.close();
    this.team?.receiver.stop();
    await this.fleet?.destroy();
  }
}
