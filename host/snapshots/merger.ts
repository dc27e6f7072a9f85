import { randomUUID } from 'node:crypto';
import { stat } from 'node:fs/promises';
import { setImmediate as nextTurn } from 'node:timers/promises';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import type { Layer, LayerId } from '../../domain/layer.ts';
import { layersOf, type Manifest, MIB, writableDrivesOf } from '../../domain/manifest.ts';
import { unlessMissing } from '../../util/errors.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { LocalSnapshots } from './local.ts';
import { MERGE_WIDTH, mergeableParts, mergeStart } from './merge-plan.ts';

/** Two, so that one large merge does not hold up all the small ones. */
const PARALLEL_MERGES = 2;
/** A start merges only what the hosts before this one have left undone, since it may have to download all of it. */
const OVERDUE_WIDTH = 2 * MERGE_WIDTH;

export interface MergerOptions {
  blocks: Blocks;
  snapshots: LocalSnapshots;
  logger: Logger;
}

interface Merge {
  inputs: LayerId[];
  output: Layer;
}

export type Shorten = (chain: Layer[]) => Layer[];

/**
 * Merges runs of layers in the background, and offers the results to later captures. No manifest ever changes its
 * layers, and the results are remembered only in memory: a crash leaves at most a file that nothing names.
 */
export class Merger {
  readonly #options: MergerOptions;
  /** By output, oldest first. */
  readonly #merges = new Map<LayerId, Merge>();
  readonly #byFirstInput = new Map<LayerId, Merge[]>();
  /** The newest chains of each sandbox that is waiting for its turn, or having it. */
  readonly #waiting = new Map<string, { manifest: Manifest; width: number }>();
  readonly #turns = new KeyedMutex();
  readonly #running = new SingleFlight<void>();
  readonly #limit = pLimit(PARALLEL_MERGES);

  constructor(options: MergerOptions) {
    this.#options = options;
    options.snapshots.on('saved', (manifest) => this.#consider(manifest, MERGE_WIDTH));
    options.snapshots.on('loaded', (manifest) => this.#consider(manifest, OVERDUE_WIDTH));
  }

  /** Lets `work` put finished merges in the place of their inputs. It must have recorded them by the time it ends. */
  shortening<T>(work: (shorten: Shorten) => Promise<T>): Promise<T> {
    return this.#options.snapshots.usage.during((use) =>
      work((chain) => {
        const shorter = this.#shorten(chain);
        use(shorter.map(({ id }) => id));
        return shorter;
      }),
    );
  }

  /** The layers that a capture may yet be given. */
  outputs(): LayerId[] {
    return [...this.#merges.keys()];
  }

  offers(id: LayerId): boolean {
    return this.#merges.has(id);
  }

  /** Call it before the layer's file is deleted. */
  withdraw(id: LayerId): void {
    const [first] = this.#merges.get(id)?.inputs ?? [];
    if (first === undefined) return;
    this.#merges.delete(id);
    const others = this.#byFirstInput.get(first)?.filter(({ output }) => output.id !== id) ?? [];
    if (others.length > 0) this.#byFirstInput.set(first, others);
    else this.#byFirstInput.delete(first);
  }

  /** Withdraws the merges that fit no chain any more. */
  prune(isInChain: (id: LayerId) => boolean): void {
    for (const [id, { inputs }] of this.#merges) {
      if (!inputs.every((input) => isInChain(input) || this.offers(input))) this.withdraw(id);
    }
  }

  #shorten(chain: Layer[]): Layer[] {
    const shorter = [...chain];
    for (let at = 0; at < shorter.length; at++) {
      const fits = ({ inputs }: Merge): boolean => inputs.every((id, index) => shorter[at + index]?.id === id);
      const merge = this.#byFirstInput.get(shorter[at]?.id ?? '')?.findLast(fits);
      if (!merge) continue;
      shorter.splice(at, merge.inputs.length, merge.output);
      // The result may be an input of a merge that starts lower.
      at = -1;
    }
    return shorter;
  }

  #consider(manifest: Manifest, width: number): void {
    const owner = manifest.disk.at(-1)?.owner;
    if (owner === undefined) return;
    const waiting = this.#waiting.get(owner);
    if (waiting && width > waiting.width) return;
    this.#waiting.set(owner, { manifest, width });
    // The sandbox may end before its turn comes, and its layers would be collected under the merge.
    void this.#options.snapshots.usage.during((use) => {
      use(layersOf(manifest).map(({ id }) => id));
      return this.#turns.run(owner, () => this.#mergeNewest(owner));
    });
  }

  async #mergeNewest(owner: string): Promise<void> {
    if (!this.#waiting.has(owner)) return;
    await this.#limit(async () => {
      await nextTurn();
      const job = this.#waiting.get(owner);
      if (!job) return;
      const { disk, memory, resources, id } = job.manifest;
      try {
        await this.#mergeChain(disk, resources.diskMiB * MIB, job.width);
        for (const { layers, diskMiB } of writableDrivesOf(job.manifest)) {
          await this.#mergeChain(layers, diskMiB * MIB, job.width);
        }
        await this.#mergeChain(memory?.layers ?? [], resources.memoryMiB * MIB, job.width);
      } catch (error) {
        this.#options.logger.warn({ err: error, snapshot: id }, 'a merge failed; the next snapshot tries again');
      }
      if (this.#waiting.get(owner) === job) this.#waiting.delete(owner);
    });
  }

  #mergeChain(original: Layer[], bytes: number, width: number): Promise<void> {
    const { blocks, snapshots } = this.#options;
    const sizeOf = async (layer: Layer): Promise<number> =>
      (await unlessMissing(stat(blocks.layerPath(layer.id))))?.size ?? layer.bytes ?? 0;
    return this.shortening(async (shorten) => {
      const chain = shorten(original);
      for (const { start, end } of mergeableParts(chain)) {
        if (end - start < width) continue;
        const part = await snapshots.readable(chain.slice(start, end));
        const skipped = mergeStart(await Promise.all(part.map(sizeOf)), width);
        if (skipped === undefined) continue;
        const layers = part.slice(skipped);
        // Forks of one sandbox want the same merge.
        await this.#running.run(layers.map(({ id }) => id).join(), () =>
          this.#merge(layers, bytes, start + skipped === 0),
        );
      }
    });
  }

  async #merge(layers: Layer[], bytes: number, bottom: boolean): Promise<void> {
    const { blocks, snapshots, logger } = this.#options;
    const inputs = layers.map(({ id }) => id);
    const [first] = inputs;
    if (first === undefined || this.#shorten(layers).length < layers.length) return;
    const merge = { inputs, output: { id: randomUUID(), owner: layers.at(-1)?.owner } };
    await snapshots.usage.during(async (use) => {
      use([merge.output.id]);
      await blocks.merge({ layers, bytes }, merge.output.id, { bottom });
      this.#merges.set(merge.output.id, merge);
      this.#byFirstInput.set(first, [...(this.#byFirstInput.get(first) ?? []), merge]);
    });
    logger.debug({ layer: merge.output.id, inputs: inputs.length }, 'merged layers');
  }
}
