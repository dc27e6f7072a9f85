import { EventEmitter } from 'node:events';
import { AenvError } from '../../domain/errors.ts';
import type { HostLoad, OfferRequest } from '../../domain/host.ts';
import { type Capacity, lackOfRoom, MEMORY_TIGHT } from './capacity.ts';
import type { PoolSurroundings } from './pool.ts';

type Size = OfferRequest['resources'];

/** Who is on this host, and whether it takes more. Emits `draining` whenever it is told that it is. */
export class Admission extends EventEmitter<{ draining: [] }> implements PoolSurroundings {
  /** The process is stopping. */
  closing = false;
  readonly #capacity: Capacity;
  readonly #running = new Map<string, Size>();
  readonly #starting = new Map<string, Size>();
  #draining = false;

  constructor(capacity: Capacity) {
    super();
    this.#capacity = capacity;
  }

  get draining(): boolean {
    return this.#draining;
  }

  setDraining(draining: boolean): void {
    this.#draining = draining;
    if (draining) this.emit('draining');
  }

  load(): HostLoad {
    return this.#capacity.load({ running: [...this.#running.values()], starting: [...this.#starting.values()] });
  }

  /** Why a sandbox of that size would be refused now. */
  refusalOf(size: Size, { whileDraining = false } = {}): string | undefined {
    if (this.closing) return 'the host is stopping';
    return this.#draining && !whileDraining ? 'the host is draining' : lackOfRoom(this.load(), size);
  }

  admit(id: string, size: Size, { regardless, whileDraining }: { regardless: boolean; whileDraining?: boolean }): void {
    const refusal = regardless ? undefined : this.refusalOf(size, { whileDraining });
    if (refusal) throw new AenvError('exhausted', `No host has room (${refusal}); try again shortly.`);
    this.#starting.set(id, size);
  }

  runs(id: string, size: Size): void {
    this.#starting.delete(id);
    this.#running.set(id, size);
  }

  leave(id: string): void {
    this.#starting.delete(id);
    this.#running.delete(id);
  }

  isClosed(): boolean {
    return this.closing || this.#draining || this.load().freeMemory < MEMORY_TIGHT;
  }

  isBusy(): boolean {
    const { starting, cpuCount, idleCpu } = this.load();
    return starting >= cpuCount / 4 || idleCpu * cpuCount < 0.5;
  }
}
