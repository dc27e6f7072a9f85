import { randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { AenvError } from '../../domain/errors.ts';
import type { Layer, LayerId } from '../../domain/layer.ts';
import { layersOf, type Manifest } from '../../domain/manifest.ts';
import { SingleFlight } from '../../domain/single-flight.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { LocalSnapshots } from './local.ts';

/** Compression is background work, and must leave the cores to the guests. */
const PARALLEL_UPLOADS = 2;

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

  constructor(options: PersisterOptions) {
    this.#options = options;
  }

  /** Uploads each layer that the store lacks, those of the snapshot's ancestors too. */
  async uploadLayers(snapshotId: string, signal: AbortSignal): Promise<UploadSummary> {
    const manifest = await this.#options.snapshots.load(snapshotId);
    await this.#options.snapshots.sync(manifest);
    const summary = { layers: 0, bytes: 0 };
    for (const layer of layersOf(manifest)) {
      signal.throwIfAborted();
      if ((await this.#storedBytes(layer)) !== undefined) continue;
      summary.bytes += await this.uploadLayer(layer.id);
      summary.layers++;
    }
    return summary;
  }

  /** Returns the layer's size in the store. */
  uploadLayer(id: LayerId): Promise<number> {
    const { blocks, store, scratchDirectory } = this.#options;
    return this.#uploads.run(id, () =>
      this.#limit(async () => {
        const compressed = join(scratchDirectory, randomUUID());
        try {
          await blocks.compress(id, compressed);
          await store.upload(keys.layer(id), createReadStream(compressed, { highWaterMark: 1 << 20 }));
        } finally {
          await rm(compressed, { force: true });
        }
        return (await this.#stored({ id })).bytes;
      }),
    );
  }

  /** From here on the snapshot survives this host. */
  async publishManifest(snapshotId: string): Promise<void> {
    const { snapshots, store } = this.#options;
    const local = await snapshots.load(snapshotId);
    const stored = (layers: Layer[]): Promise<Layer[]> => Promise.all(layers.map((layer) => this.#stored(layer)));
    const manifest: Manifest = {
      ...local,
      disk: await stored(local.disk),
      memory: local.memory && { ...local.memory, layers: await stored(local.memory.layers) },
    };
    if (manifest.memory) await store.put(keys.vmmState(snapshotId), await readFile(snapshots.statePath(snapshotId)));
    await store.put(keys.manifest(snapshotId), JSON.stringify(manifest), null);
    await snapshots.markDurable(snapshotId);
  }

  async #storedBytes(layer: Layer): Promise<number | undefined> {
    return layer.bytes ?? this.#options.store.size(keys.layer(layer.id));
  }

  async #stored(layer: Layer): Promise<Layer & { bytes: number }> {
    const bytes = await this.#storedBytes(layer);
    if (bytes === undefined) throw new AenvError('failed', `Layer ${layer.id} is not in the store; upload it again.`);
    return { ...layer, bytes };
  }
}
