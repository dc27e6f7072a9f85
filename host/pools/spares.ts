import type { Logger } from 'pino';
import type { MachineSize } from '../vmm/machine.ts';

/** Spawning waits after a start, so that it takes no core from that sandbox's restore and first command. */
const REFILL_DELAY_MS = 600;

const keyOf = ({ cpuCount, memoryMiB, drives = [] }: MachineSize): string =>
  `${cpuCount} ${memoryMiB} ${drives.length}`;

export interface SparesOptions<T> {
  count: number;
  make: (size: MachineSize) => Promise<T>;
  destroy: (spare: T) => Promise<void>;
  isAlive: (spare: T) => boolean;
  logger: Logger;
}

/** VMM processes that wait for a snapshot, in the sizes of the latest restores. */
export class Spares<T> {
  readonly #options: SparesOptions<T>;
  #ready: { key: string; spare: T }[] = [];
  #wanted: MachineSize[] = [];
  #timer: NodeJS.Timeout | undefined;
  #refilling: Promise<void> = Promise.resolve();
  #closed = false;

  constructor(options: SparesOptions<T>) {
    this.#options = options;
  }

  get count(): number {
    return this.#ready.length;
  }

  take(size: MachineSize): T | undefined {
    const { count, isAlive } = this.#options;
    if (this.#closed || count === 0) return undefined;
    this.#wanted = [size, ...this.#wanted].slice(0, count);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#timer = undefined;
      this.#refilling = this.#refilling.then(() => this.#refill());
    }, REFILL_DELAY_MS).unref();
    const found = this.#ready.find(({ key, spare }) => key === keyOf(size) && isAlive(spare));
    this.#ready = this.#ready.filter((entry) => entry !== found);
    return found?.spare;
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#timer);
    await this.#refilling;
    await Promise.all(this.#ready.splice(0).map(({ spare }) => this.#options.destroy(spare)));
  }

  async #refill(): Promise<void> {
    const { make, destroy, isAlive, logger } = this.#options;
    const lacking = [...this.#wanted];
    const surplus = this.#ready.filter(({ key, spare }) => {
      const index = isAlive(spare) ? lacking.findIndex((size) => keyOf(size) === key) : -1;
      return index < 0 || lacking.splice(index, 1).length === 0;
    });
    this.#ready = this.#ready.filter((entry) => !surplus.includes(entry));
    try {
      await Promise.all(surplus.map(({ spare }) => destroy(spare)));
      for (const size of lacking) {
        if (this.#closed || this.#timer) return;
        const spare = await make(size);
        this.#ready.push({ key: keyOf(size), spare });
      }
    } catch (error) {
      logger.warn({ err: error }, 'could not keep a spare VMM');
    }
  }
}
