import { VolumesRecord } from '../domain/volume-records.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord } from './records.ts';

export type TeamVolumes = Omit<VolumesRecord, 'format'>;

const NONE: TeamVolumes = { volumes: [], pending: [] };

/** Which volumes each team has, in one record a team. */
export class VolumeRecords {
  readonly #store: ObjectStore;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async read(teamId: string): Promise<TeamVolumes> {
    return (await getRecord(this.#store, keys.volumes(teamId), VolumesRecord)) ?? NONE;
  }
}
