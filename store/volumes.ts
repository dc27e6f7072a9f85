import { basename } from 'node:path/posix';
import { AenvError } from '../domain/errors.ts';
import { FORMAT } from '../domain/record.ts';
import { MAX_VOLUMES, type PendingFolder, type Volume, VolumesRecord } from '../domain/volume-records.ts';
import { KeyedMutex } from '../util/keyed-mutex.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, updateRecord } from './records.ts';

export type TeamVolumes = Omit<VolumesRecord, 'format'>;

const NONE: TeamVolumes = { volumes: [], pending: [] };

const without = <T extends { id: string }>(items: T[], id: string): T[] => items.filter((item) => item.id !== id);

const withPending = ({ volumes, pending }: TeamVolumes, id: string, state: PendingFolder['state']): TeamVolumes => ({
  volumes: without(volumes, id),
  pending: [...without(pending, id), { id, state, since: Date.now() }],
});

function requirePlaceFor({ name }: Volume, volumes: Volume[]): void {
  // E2B answers 400 here, and not 409.
  if (volumes.some((other) => other.name === name)) {
    throw new AenvError('invalid', `There is a volume called ${name}; choose another name, or delete that one.`);
  }
  if (volumes.length >= MAX_VOLUMES) {
    throw new AenvError('conflict', `A team may have ${MAX_VOLUMES} volumes; delete one first.`);
  }
}

/** Which volumes each team has, in one record a team. A write whose answer was lost is tried again, so each is safe to repeat. */
export class VolumeRecords {
  readonly #store: ObjectStore;
  /** Writers in one process would only make each other try again. */
  readonly #writing = new KeyedMutex();

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async read(teamId: string): Promise<TeamVolumes> {
    return (await getRecord(this.#store, keys.volumes(teamId), VolumesRecord)) ?? NONE;
  }

  /** Of the teams that have a record. */
  async teamIds(): Promise<string[]> {
    const found: string[] = [];
    for await (const key of this.#store.list(keys.allVolumes)) found.push(basename(key, '.json'));
    return found;
  }

  /** Before its folder is made. The name is not held yet, so a crash does not keep it from the next create. */
  begin(teamId: string, volume: Volume): Promise<void> {
    return this.#change(teamId, (before) => {
      requirePlaceFor(volume, before.volumes);
      if (before.pending.length < MAX_VOLUMES) return withPending(before, volume.id, 'creating');
      throw new AenvError('unavailable', `${MAX_VOLUMES} volumes are being made or removed; try again later.`);
    });
  }

  /** Once its folder is there. */
  commit(teamId: string, volume: Volume): Promise<void> {
    return this.#change(teamId, ({ volumes, pending }) => {
      if (volumes.some(({ id }) => id === volume.id)) return undefined;
      if (!pending.some(({ id, state }) => id === volume.id && state === 'creating')) {
        throw new AenvError('unavailable', `Making the volume ${volume.name} took too long; try again.`);
      }
      requirePlaceFor(volume, volumes);
      return {
        volumes: [...volumes, volume].sort((a, b) => (a.name < b.name ? -1 : 1)),
        pending: without(pending, volume.id),
      };
    });
  }

  /** Gives up a create. False if that has been committed after all, and otherwise it never will be. */
  async abandon(teamId: string, id: string): Promise<boolean> {
    let isCommitted = false;
    await this.#change(teamId, (before) => {
      isCommitted = before.volumes.some((volume) => volume.id === id);
      return isCommitted ? undefined : withPending(before, id, 'removing');
    });
    return !isCommitted;
  }

  /** Gives up every create that is in flight. */
  abandonAll(teamId: string): Promise<void> {
    return this.#change(teamId, ({ volumes, pending }) =>
      pending.length > 0
        ? { volumes, pending: pending.map((folder) => ({ ...folder, state: 'removing' })) }
        : undefined,
    );
  }

  /** The volume is gone from here on, and its folder is yet to be removed. */
  delete(teamId: string, id: string): Promise<void> {
    return this.#change(teamId, (before) => withPending(before, id, 'removing'));
  }

  /** Once its folder has been removed. */
  forget(teamId: string, id: string): Promise<void> {
    return this.#change(teamId, ({ volumes, pending }) =>
      pending.some((folder) => folder.id === id) ? { volumes, pending: without(pending, id) } : undefined,
    );
  }

  /** For a team that can create no more. A record that still names a folder stays. */
  async removeIfEmpty(teamId: string): Promise<void> {
    const { volumes, pending } = await this.read(teamId);
    if (volumes.length + pending.length === 0) await this.#store.delete(keys.volumes(teamId));
  }

  async #change(teamId: string, change: (before: TeamVolumes) => TeamVolumes | undefined): Promise<void> {
    await this.#writing.run(teamId, () =>
      updateRecord(this.#store, keys.volumes(teamId), VolumesRecord, (record) => {
        const after = change(record ?? NONE);
        return after && { format: FORMAT, ...after };
      }),
    );
  }
}
