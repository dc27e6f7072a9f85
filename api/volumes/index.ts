import { randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import type { Logger } from 'pino';
import type { SandboxIndex } from '../../db/sandboxes.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Team } from '../../domain/teams.ts';
import { sizeBytesOf, type Volume, type VolumeView } from '../../domain/volume-records.ts';
import type { VolumeUsage } from '../../domain/volumes.ts';
import type { VolumeHosts } from '../../fleet/volume-hosts.ts';
import type { VolumeRecords } from '../../store/volumes.ts';
import { type Keyring, REFRESH_MS } from '../http/keyring.ts';
import type { TeamStorage } from '../storage.ts';

const SANDBOXES_NAMED = 3;

export interface VolumesOptions {
  records: VolumeRecords;
  hosts: VolumeHosts;
  keyring: Keyring;
  storage: TeamStorage;
  index: SandboxIndex;
  logger: Logger;
}

const notFound = (given: string): AenvError =>
  new AenvError('not-found', `Volume ${given.slice(0, 128)} was not found.`);

const viewOf = ({ id, ...volume }: Volume, usage?: Pick<VolumeUsage, 'usedBytes' | 'limitBytes'>): VolumeView => ({
  volumeID: id,
  ...volume,
  usedBytes: usage?.usedBytes ?? null,
  limitBytes: usage?.limitBytes ?? null,
});

/** The teams' volumes. The store says which there are, and hosts keep their folders. */
export class Volumes {
  readonly records: VolumeRecords;
  readonly hosts: VolumeHosts;
  readonly #options: VolumesOptions;
  /** Each team's names by id. While the store is down, the last ones hold. */
  readonly #recent = new LRUCache<string, Map<string, string>>({
    max: 1_000,
    ttl: REFRESH_MS,
    fetchMethod: async (teamId) => new Map((await this.list({ id: teamId })).map(({ id, name }) => [id, name])),
    ignoreFetchAbort: true,
    allowStaleOnFetchRejection: true,
  });

  constructor(options: VolumesOptions) {
    this.#options = options;
    this.records = options.records;
    this.hosts = options.hosts;
  }

  /** Refuses if the fleet serves no volumes. */
  async requireServed(): Promise<void> {
    await this.hosts.require();
  }

  /** In the order of their names. It costs one read of the store. */
  async list(team: Pick<Team, 'id'>): Promise<Volume[]> {
    return (await this.records.read(team.id)).volumes;
  }

  async get(team: Pick<Team, 'id'>, idOrName: string): Promise<Volume> {
    const all = await this.list(team);
    const volume = all.find(({ id }) => id === idOrName) ?? all.find(({ name }) => name === idOrName);
    if (!volume) throw notFound(idOrName);
    return volume;
  }

  /** Refuses a volume that has been deleted. It seldom costs a read, and may be seconds late to hear of that. */
  async nameOf(team: Pick<Team, 'id'>, id: string): Promise<string> {
    const recent = (await this.#recent.fetch(team.id))?.get(id);
    const name = recent ?? (await this.list(team)).find((volume) => volume.id === id)?.name;
    if (name === undefined) throw notFound(id);
    return name;
  }

  /** With its use, if a host tells that. */
  async viewOf(volume: Volume): Promise<VolumeView> {
    return viewOf(volume, (await this.#usageOf(volume.id, [volume])).get(volume.id));
  }

  async viewsOf(team: Pick<Team, 'id'>): Promise<VolumeView[]> {
    const volumes = await this.list(team);
    const usage = await this.#usageOf(team.id, volumes);
    return volumes.map((volume) => viewOf(volume, usage.get(volume.id)));
  }

  async create(
    { id: teamId }: Pick<Team, 'id'>,
    { name, sizeMB }: Pick<Volume, 'name' | 'sizeMB'>,
  ): Promise<VolumeView> {
    const { keyring, storage } = this.#options;
    const volume = { id: randomUUID(), name, sizeMB, createdAt: new Date().toISOString() };
    const { id } = volume;
    // While no host answers, a client that tries again and again adds nothing to the record.
    await this.hosts.call(id, 'volumeUsage', { ids: [id] });
    // That may have taken long enough for the team to be closed for its removal.
    const team = await keyring.team(teamId);
    await storage.requireRoom(team);
    const limitBytes = Math.min(sizeBytesOf(volume), await storage.volumes.roomOf(team));
    await this.records.begin(team.id, volume);
    // After a failure the folder may yet appear, so that one is left to garbage collection.
    await this.hosts.call(id, 'createVolume', { id, limitBytes });
    try {
      await this.records.commit(team.id, volume);
    } catch (error) {
      if (await this.records.abandon(team.id, id)) {
        await this.#removeFolder(team.id, id);
        throw error;
      }
    }
    return viewOf(volume, { usedBytes: 0, limitBytes });
  }

  /** Refuses while a sandbox, running or paused, has it mounted. */
  async delete(team: Team, idOrName: string): Promise<void> {
    const { index, storage } = this.#options;
    const { id, name } = await this.get(team, idOrName);
    const users = await index.mounting(team.id, id);
    if (users.length > 0) {
      const named = users.slice(0, SANDBOXES_NAMED).join(', ') + (users.length > SANDBOXES_NAMED ? ' and more' : '');
      throw new AenvError('conflict', `Volume ${name} is mounted in ${named}; kill those sandboxes first.`);
    }
    await this.records.delete(team.id, id);
    this.#recent.delete(team.id);
    if (await this.#removeFolder(team.id, id)) await storage.volumes.measure(team.id);
  }

  async #usageOf(subject: string, volumes: Volume[]): Promise<Map<string, VolumeUsage>> {
    const ids = volumes.map(({ id }) => id);
    const usages = ids.length > 0 ? await this.hosts.call(subject, 'volumeUsage', { ids }).catch(() => []) : [];
    return new Map(usages.map((usage) => [usage.id, usage]));
  }

  /** What fails here is finished by garbage collection. */
  async #removeFolder(teamId: string, id: string): Promise<boolean> {
    try {
      await this.hosts.call(id, 'removeVolume', { id });
      await this.records.forget(teamId, id);
      return true;
    } catch (err) {
      this.#options.logger.warn({ err, volume: id }, "could not remove a volume's folder; garbage collection will");
      return false;
    }
  }
}
