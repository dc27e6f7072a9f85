import { crc32 } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { AenvError, isKind } from '../domain/errors.ts';
import type { HostRecord } from '../domain/hosts/host.ts';
import type { CallOptions } from './channel/index.ts';
import type { Fleet } from './index.ts';
import type { RpcMethod, RpcRequest, RpcResponse } from './rpc.ts';

/** A call tries no more hosts than this, however large the fleet is. */
const MAX_ATTEMPTS = 3;
/** For so long after a failure, a host is tried last. */
const SHUNNED_MS = 30_000;

const serving = (hosts: HostRecord[]): HostRecord[] =>
  hosts.filter(({ volumesId, lostAt }) => volumesId !== undefined && !lostAt);

/** An API server's way to the volumes' folder, which only hosts have. */
export class VolumeHosts {
  readonly #fleet: Fleet;
  readonly #shunned = new LRUCache<string, true>({ max: 10_000, ttl: SHUNNED_MS });

  constructor(fleet: Fleet) {
    this.#fleet = fleet;
  }

  /** Whether any host serves volumes, as far as this API server has heard. */
  async exist(): Promise<boolean> {
    return serving(await this.#fleet.live()).length > 0;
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

  /** For a method that is safe to repeat: if a host fails, the next one is asked. Calls about one `subject` go to one host. */
  call<M extends RpcMethod>(
    subject: string,
    method: M,
    request: RpcRequest<M>,
    options?: CallOptions,
  ): Promise<RpcResponse<M>> {
    return this.#inTurn(subject, (host) => this.#fleet.channel.call(host, method, request, options));
  }

  /** A host that has just reached this volume, for a call that can have neither a deadline nor a second attempt. */
  hostOf(id: string): Promise<HostRecord> {
    return this.#inTurn(id, async (host) => {
      await this.#fleet.channel.call(host, 'statInVolume', { id, path: '/' });
      return host;
    });
  }

  async #inTurn<T>(subject: string, attempt: (host: HostRecord) => Promise<T>): Promise<T> {
    const hosts = await this.require();
    const first = crc32(subject) % hosts.length;
    const isSuspect = ({ name }: HostRecord): number => Number(this.#shunned.has(name) || this.#fleet.isSilent(name));
    const order = [...hosts.slice(first), ...hosts.slice(0, first)].sort((a, b) => isSuspect(a) - isSuspect(b));
    let failure: unknown;
    for (const host of order.slice(0, MAX_ATTEMPTS)) {
      try {
        return await attempt(host);
      } catch (error) {
        if (!isKind(error, 'unavailable')) throw error;
        this.#shunned.set(host.name, true);
        failure = error;
      }
    }
    throw failure;
  }
}
