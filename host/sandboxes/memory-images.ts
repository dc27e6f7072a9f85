import { KeyedMutex } from '../../util/keyed-mutex.ts';
import type { Blocks, Stack } from '../layers/blocks.ts';

/** An unused image stays open for a while, because closing it drops the pages that its next machine needs. */
const MAX_IDLE = 32;

/** Shares one export of a snapshot's memory, of a kernel's modules or of a read-only drive, among the machines that read it. */
export class MemoryImages {
  readonly #blocks: Blocks;
  readonly #users = new Map<string, number>();
  /** Oldest first. */
  readonly #idle = new Set<string>();
  readonly #mutex = new KeyedMutex();

  constructor(blocks: Blocks) {
    this.#blocks = blocks;
  }

  /** Counts a user. Each call needs its `release`. */
  retain(name: string): void {
    this.#idle.delete(name);
    this.#users.set(name, (this.#users.get(name) ?? 0) + 1);
  }

  /** The path of an image that the caller has retained. */
  open(name: string, stack: Stack): Promise<string> {
    return this.#mutex.run(name, () => this.#blocks.openMemory(name, stack));
  }

  async release(name: string, { keep = true } = {}): Promise<void> {
    const users = (this.#users.get(name) ?? 1) - 1;
    if (users > 0) return void this.#users.set(name, users);
    this.#users.delete(name);
    if (!keep) return this.closeIfUnused(name);
    this.#idle.add(name);
    const [oldest] = this.#idle;
    if (oldest !== undefined && this.#idle.size > MAX_IDLE) await this.closeIfUnused(oldest);
  }

  closeIfUnused(name: string): Promise<void> {
    this.#idle.delete(name);
    return this.#mutex.run(name, async () => {
      if (!this.#users.has(name)) await this.#blocks.closeMemory(name);
    });
  }
}
