import { randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { readFile, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { AenvError } from '../../domain/errors.ts';
import type { Layer, LayerId } from '../../domain/layer.ts';
import { layersOf, type Manifest, mapChains, writableDrivesOf } from '../../domain/manifest.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { putRecord } from '../../store/records.ts';
import { messageOf } from '../../util/errors.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { LocalSnapshots } from './local.ts';

/** Compression is background work, and must leave the cores to the guests. */
const PARALLEL_UPLOADS = 2;
/** Clients are waiting for these. */
const PARALLEL_URGENT_UPLOADS = 32;
const PARALLEL_LOOK_UPS = 8;

/** What the block daemon says of a layer that is damaged here and missing from the store. */
const BEYOND_REPAIR = /copy is bad .* no copy/;

const notStored = (id: LayerId): AenvError =>
  new AenvError('failed', `Layer ${id} is not in the store; upload it again.`);

export interface PersisterOptions {
  snapshots: LocalSnapshots;
  blocks: Blocks;
  store: ObjectStore;
  /** Emptied at each start. */
  scratchDirectory: string;
}

export interface UploadSummary {
  layers: number;
  bytes: number;
}

/** Copies snapshots from this host to the store. Every call is safe to repeat and to race. */
export class Persister {
  readonly #options: PersisterOptions;
  readonly #uploads = new SingleFlight<number>();
  readonly #limit = pLimit(PARALLEL_UPLOADS);
  readonly #urgentLimit = pLimit(PARALLEL_URGENT_UPLOADS);

  constructor(options: PersisterOptions) {
    this.#options = options;
  }

  /** Uploads each layer that the store lacks, those of the snapshot's ancestors too. */
  uploadLayers(snapshotId: string, signal: AbortSignal): Promise<UploadSummary> {
    const { snapshots } = this.#options;
    return this.#withSnapshot(snapshotId, async (manifest) => {
      await snapshots.sync(manifest);
      const summary = { layers: 0, bytes: 0 };
      const uploaded = await mapChains(manifest, async (chain) => {
        const layers = await this.#asStored(chain);
        for (const layer of layers) {
          signal.throwIfAborted();
          if (layer.bytes !== undefined) continue;
          layer.bytes = await this.uploadLayer(layer.id);
          summary.bytes += layer.bytes;
          summary.layers++;
        }
        return layers;
      });
      await snapshots.saveSizes(uploaded);
      return summary;
    });
  }

  /** Returns the layer's size in the store. */
  uploadLayer(id: LayerId): Promise<number> {
    const { snapshots, store } = this.#options;
    return this.#uploads.run(id, () =>
      snapshots.usage.during((use) => {
        use([id]);
        return this.#limit(async () => {
          await this.#upload(id);
          // An earlier upload stands, and may have been compressed otherwise.
          const bytes = await store.size(keys.layer(id));
          if (bytes === undefined) throw notStored(id);
          return bytes;
        });
      }),
    );
  }

  /** From here on the snapshot survives this host. */
  publishManifest(snapshotId: string): Promise<void> {
    const { snapshots, store } = this.#options;
    return this.#withSnapshot(snapshotId, async (local) => {
      const manifest = await mapChains(local, (chain) => this.#asStored(chain));
      const missing = layersOf(manifest).find(({ bytes }) => bytes === undefined);
      if (missing) throw notStored(missing.id);
      if (manifest.memory) await store.put(keys.vmmState(snapshotId), await readFile(snapshots.statePath(snapshotId)));
      await putRecord(store, keys.manifest(snapshotId), manifest, null);
      await snapshots.markDurable(snapshotId);
    });
  }

  /**
   * Makes a checkpoint durable in two round trips, and returns its layers' stored sizes. `known` has those of the same
   * machine's last one, which the machine has kept from being collected.
   */
  publishAtOnce(snapshotId: string, known: ReadonlyMap<LayerId, number>): Promise<Map<LayerId, number>> {
    const { snapshots, store } = this.#options;
    return this.#withSnapshot(snapshotId, async (local) => {
      const written = [local.disk, local.memory?.layers, ...writableDrivesOf(local).map(({ layers }) => layers)];
      const fresh = written.map((chain) => chain?.at(-1)?.id);
      const sizes = new Map<LayerId, number>();
      const storeLayer = async (layer: Layer): Promise<void> => {
        const { id } = layer;
        const stored = known.get(id) ?? (fresh.includes(id) ? undefined : (await this.#asStored([layer]))[0]?.bytes);
        sizes.set(id, stored ?? (await this.#uploads.run(id, () => this.#urgentLimit(() => this.#upload(id)))));
      };
      const state = readFile(snapshots.statePath(snapshotId));
      await Promise.all([
        state.then((body) => store.put(keys.vmmState(snapshotId), body)),
        ...layersOf(local).map(storeLayer),
      ]);
      const manifest = await mapChains(local, async (chain) =>
        chain.map((layer) => ({ ...layer, bytes: sizes.get(layer.id) })),
      );
      await putRecord(store, keys.manifest(snapshotId), manifest, null);
      return sizes;
    });
  }

  #withSnapshot<T>(id: string, work: (manifest: Manifest) => Promise<T>): Promise<T> {
    const { snapshots } = this.#options;
    return snapshots.usage.during(async (use) => {
      use([id]);
      const manifest = await snapshots.load(id);
      use(layersOf(manifest).map((layer) => layer.id));
      return work(manifest);
    });
  }

  /** Returns how many bytes it sent. */
  async #upload(id: LayerId): Promise<number> {
    const { blocks, snapshots, store, scratchDirectory } = this.#options;
    const compressed = join(scratchDirectory, randomUUID());
    try {
      await blocks.compress(id, compressed);
      snapshots.damagedLayers.delete(id);
      await store.upload(keys.layer(id), createReadStream(compressed, { highWaterMark: 1 << 20 }));
      return (await stat(compressed)).size;
    } catch (error) {
      if (BEYOND_REPAIR.test(messageOf(error))) snapshots.damagedLayers.add(id);
      throw error;
    } finally {
      await rm(compressed, { force: true });
    }
  }

  /**
   * Each layer with its size in the store, or with none if it is not there. A size that is already known proves nothing:
   * the layer may have been collected while this host was lost.
   */
  #asStored(chain: Layer[]): Promise<Layer[]> {
    const { store } = this.#options;
    const sizeOf = async ({ id, bytes }: Layer): Promise<number | undefined> =>
      (await store.size(keys.layer(id))) ??
      (bytes !== undefined && (await store.size(keys.remoteLayer(id))) !== undefined ? bytes : undefined);
    return pLimit(PARALLEL_LOOK_UPS).map(chain, async (layer) => ({ ...layer, bytes: await sizeOf(layer) }));
  }
}
