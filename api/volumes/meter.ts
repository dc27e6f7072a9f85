import type { Logger } from 'pino';
import { takeTurn } from '../../db/meta.ts';
import type { StoredObjects } from '../../db/stored-objects.ts';
import type { Team } from '../../domain/teams.ts';
import { sizeBytesOf } from '../../domain/volume-records.ts';
import type { VolumeHosts } from '../../fleet/volume-hosts.ts';
import type { VolumeRecords } from '../../store/volumes.ts';
import { inParallel } from '../../util/streams.ts';
import type { Keyring } from '../http/keyring.ts';
import type { Services } from '../services.ts';

export const METER_INTERVAL_MS = 10_000;
/** With less than this share of its quota left, a team's deletions from the store are looked for too. */
const NEARLY_FULL = 0.1;

export interface VolumeMeterOptions {
  records: VolumeRecords;
  hosts: VolumeHosts;
  objects: StoredObjects;
  keyring: Keyring;
  logger: Logger;
}

/** Counts volumes towards their team's stored bytes, and lets each grow only by what the team's quota has left. */
export class VolumeMeter {
  readonly #options: VolumeMeterOptions;

  constructor(options: VolumeMeterOptions) {
    this.#options = options;
  }

  /** By the last measurements. Infinity without a quota. */
  async roomOf({ id, quotas: { maxStoredBytes } }: Team): Promise<number> {
    if (maxStoredBytes === undefined) return Infinity;
    return Math.max(0, maxStoredBytes - (await this.#options.objects.total(id)));
  }

  /** Gives the team's room, if it has volumes. This never fails: the last figure and limits hold until the next time. */
  measure(teamId: string): Promise<number | undefined> {
    return this.#measure(teamId).catch((err: unknown) => {
      this.#options.logger.debug({ err, team: teamId }, 'could not measure the volumes');
      return undefined;
    });
  }

  async #measure(teamId: string): Promise<number | undefined> {
    const { records, hosts, objects, keyring } = this.#options;
    const team = keyring.knownTeam(teamId);
    if (!team) return undefined;
    const sizes = new Map((await records.read(teamId)).volumes.map((volume) => [volume.id, sizeBytesOf(volume)]));
    const usages = sizes.size > 0 ? await hosts.call(teamId, 'volumeUsage', { ids: [...sizes.keys()] }) : [];
    await objects.setVolumeBytes(
      teamId,
      usages.reduce((sum, { usedBytes }) => sum + usedBytes, 0),
    );
    if (usages.length === 0) return undefined;
    const room = await this.roomOf(team);
    const limits = usages.flatMap(({ id, usedBytes, limitBytes: old }) => {
      const limitBytes = Math.min(sizes.get(id) ?? 0, usedBytes + room);
      return limitBytes === old ? [] : { id, limitBytes };
    });
    if (limits.length > 0) await hosts.call(teamId, 'limitVolumes', { limits });
    return room;
  }
}

/** Guests write without a word to any API server, so those take turns to measure every team that has volumes. */
export async function measureVolumes({ database, keyring, storage, volumes }: Services): Promise<void> {
  if (!(await volumes.hosts.exist()) || !(await takeTurn(database, 'volume-meter', METER_INTERVAL_MS))) return;
  await inParallel(await volumes.records.teamIds(), async (teamId) => {
    const room = (await storage.volumes.measure(teamId)) ?? Infinity;
    if (room < NEARLY_FULL * (keyring.knownTeam(teamId)?.quotas.maxStoredBytes ?? 0)) await storage.usage(teamId);
  });
}
