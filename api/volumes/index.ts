import type { Team } from '../../domain/teams.ts';
import type { Volume } from '../../domain/volume-records.ts';
import type { VolumeHosts } from '../../fleet/volume-hosts.ts';
import type { VolumeRecords } from '../../store/volumes.ts';

export interface VolumesOptions {
  records: VolumeRecords;
  hosts: VolumeHosts;
}

/** The teams' volumes. The store says which there are, and hosts keep their folders. */
export class Volumes {
  readonly #options: VolumesOptions;

  constructor(options: VolumesOptions) {
    this.#options = options;
  }

  /** Refuses if the fleet serves no volumes. */
  async requireServed(): Promise<void> {
    await this.#options.hosts.require();
  }

  /** In the order of their names. It costs one read of the store. */
  async list(team: Pick<Team, 'id'>): Promise<Volume[]> {
    return (await this.#options.records.read(team.id)).volumes;
  }

  async findByName(team: Pick<Team, 'id'>, name: string): Promise<Volume | undefined> {
    return (await this.list(team)).find((volume) => volume.name === name);
  }
}
