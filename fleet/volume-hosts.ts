import { AenvError } from '../domain/errors.ts';
import type { HostRecord } from '../domain/hosts/host.ts';
import type { Fleet } from './index.ts';

const serving = (hosts: HostRecord[]): HostRecord[] =>
  hosts.filter(({ volumesId, lostAt }) => volumesId !== undefined && !lostAt);

/** An API server's way to the volumes' folder, which only hosts have. */
export class VolumeHosts {
  readonly #fleet: Fleet;

  constructor(fleet: Fleet) {
    this.#fleet = fleet;
  }

  /** Those that serve volumes. It throws if there is none. */
  async require(): Promise<HostRecord[]> {
    const known = serving(await this.#fleet.live());
    if (known.length > 0) return known;
    // One may have joined a moment ago.
    const all = await this.#fleet.read();
    if (serving(all).length > 0) return serving(all);
    if (all.every(({ lostAt }) => lostAt) || all.some(({ volumesId }) => volumesId !== undefined)) {
      throw new AenvError('unavailable', 'No host that serves volumes is running; try again shortly.');
    }
    throw new AenvError(
      'unsupported',
      'This fleet has no volumes; set AENV_VOLUMES_DIR on its hosts to a folder that they all share.',
    );
  }
}
