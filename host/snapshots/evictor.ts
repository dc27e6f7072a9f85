import { rm, stat } from 'node:fs/promises';
import type { Logger } from 'pino';
import type { LayerId } from '../../domain/layer.ts';
import { MIB } from '../../domain/manifest.ts';
import type { DiskSpace } from '../../store/disk-space.ts';
import { unlessMissing } from '../../util/errors.ts';
import { rest } from '../../util/timers.ts';
import type { HostInventory, HostInventoryOptions } from './inventory.ts';

const LEAST_REST_MS = 1_000;
/** On a host with very many layers, the rounds take no more than this share of the time. */
const DUTY = 1 / 50;
/** A start that has just read its manifest is about to open these files. */
const JUST_USED_MS = 3_000;
/** A layer that a build has just sealed is not yet in any manifest. */
const JUST_MADE_MS = 600_000;

/** Shares of the cache: what each kind gets however much the other wants, and the room that chunks have to grow in. */
const FILES_SHARE = 1 / 2;
const CHUNKS_SHARE = 1 / 4;
const HEADROOM = 1 / 8;

/** On a disk that is filling up, the cache gives way down to this. With none, every read would go to the store. */
const LEAST_CACHE_BYTES = 64 * MIB;

export interface EvictorOptions extends Pick<
  HostInventoryOptions,
  'installedLayers' | 'blocks' | 'snapshots' | 'merger' | 'launcher'
> {
  inventory: HostInventory;
  cacheBytes: number;
  diskSpace: () => DiskSpace;
  logger: Logger;
}

interface LayerFile {
  id: LayerId;
  bytes: number;
  madeAt: number;
}

const sum = (numbers: Iterable<number>): number => [...numbers].reduce((total, each) => total + each, 0);

/** Keeps the layer files that the store also has, and the cached chunks, within one limit. */
export class Evictor {
  /** The bytes that the last round left. */
  held = { layers: 0, chunks: 0 };
  readonly #options: EvictorOptions;
  readonly #stopped = new AbortController();
  #files = new Map<LayerId, LayerFile>();
  #chunkLimit: number;

  constructor(options: EvictorOptions) {
    this.#options = options;
    this.#chunkLimit = options.cacheBytes;
  }

  /** Resolves after `stop`. */
  async run(): Promise<void> {
    const { signal } = this.#stopped;
    while (!signal.aborted) {
      const began = Date.now();
      await this.#round().catch((error: unknown) => {
        if (!signal.aborted) this.#options.logger.warn({ err: error }, 'could not evict layers');
      });
      const restMs = Math.max(LEAST_REST_MS, (Date.now() - began) / DUTY);
      await rest(Math.min(restMs, 10 * LEAST_REST_MS), signal);
    }
  }

  stop(): void {
    this.#stopped.abort();
  }

  async #round(): Promise<void> {
    const { blocks } = this.#options;
    const files = await this.#countedFiles();
    const chunks = sum((await blocks.cached()).values());
    let bytes = sum(files.map((file) => file.bytes));
    const { spareBytes, reserveBytes } = this.#options.diskSpace();
    const room = Math.max(LEAST_CACHE_BYTES, bytes + chunks + spareBytes - reserveBytes);
    const cacheBytes = Math.min(this.#options.cacheBytes, room);
    const allowed = Math.max(cacheBytes * FILES_SHARE, cacheBytes * (1 - HEADROOM) - chunks);
    if (bytes > allowed) bytes -= await this.#evict(files, bytes - allowed);
    this.held = { layers: bytes, chunks };
    const chunkLimit = Math.ceil(Math.max(cacheBytes * CHUNKS_SHARE, cacheBytes - bytes));
    if (chunkLimit !== this.#chunkLimit) await blocks.limitCache(chunkLimit);
    this.#chunkLimit = chunkLimit;
  }

  /** Set-up's disks belong to the installation, and what is not persisted is no cache. */
  async #countedFiles(): Promise<LayerFile[]> {
    const { blocks, inventory, snapshots, installedLayers } = this.#options;
    const files = new Map<LayerId, LayerFile>();
    for (const id of await inventory.layerFiles()) {
      const known = this.#files.get(id);
      const found = known ? undefined : await unlessMissing(stat(blocks.layerPath(id)));
      const file = known ?? (found && { id, bytes: found.size, madeAt: found.mtimeMs });
      if (file && !installedLayers.includes(id)) files.set(id, file);
    }
    this.#files = files;
    return [...files.values()].filter(({ id }) => !snapshots.usage.isNeeded(id));
  }

  /** Deletes the coldest files, and returns how many bytes that freed. */
  async #evict(files: LayerFile[], wanted: number): Promise<number> {
    const { blocks, inventory, merger, snapshots } = this.#options;
    const { usage } = snapshots;
    const usedAt = ({ id, madeAt }: LayerFile): number => usage.usedAt(id) ?? madeAt;
    const mayGo = (file: LayerFile, machines: Set<LayerId>): boolean => {
      const { id } = file;
      const graceMs = usage.isNamed(id) || merger.offers(id) ? JUST_USED_MS : JUST_MADE_MS;
      return !(machines.has(id) || usage.isNeeded(id) || usage.isBusy(id)) && usedAt(file) + graceMs < Date.now();
    };
    const choose = (candidates: LayerFile[]): LayerFile[] => {
      const machines = inventory.machineLayers();
      let bytes = 0;
      return candidates.filter((file) => mayGo(file, machines) && (bytes += file.bytes) - file.bytes < wanted);
    };
    const cold = choose(files.toSorted((a, b) => usedAt(a) - usedAt(b)));
    if (cold.length === 0) return 0;
    await this.#closeImagesOn(new Set(cold.map(({ id }) => id)));
    // Chosen again, and with no wait between that and the withdrawals, since a capture may have taken one meanwhile.
    const victims = choose(cold);
    for (const { id } of victims) merger.withdraw(id);
    await Promise.all(victims.map(({ id }) => rm(blocks.layerPath(id), { force: true })));
    return sum(victims.map((file) => file.bytes));
  }

  /** A file's space comes back only once no export stands on it. */
  async #closeImagesOn(layers: Set<LayerId>): Promise<void> {
    const { blocks, snapshots, launcher } = this.#options;
    for (const name of (await blocks.list()).memories) {
      // The layers of a snapshot from another host are not known here.
      const onThem = snapshots.usage.snapshots.get(name)?.layers.some(({ id }) => layers.has(id)) ?? true;
      if (onThem) await launcher.closeIdleImage(name);
    }
  }
}
