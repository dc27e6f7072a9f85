import { z } from 'zod';
import { derivedId } from '../domain/ids.ts';
import { Digest, ImageBlob } from '../domain/images/image.ts';
import { Layer, type LayerId } from '../domain/layer.ts';
import { GuestConfig, layersOf, Manifest } from '../domain/manifest.ts';
import { SnapshotId } from '../domain/names.ts';
import { FORMAT, Format } from '../domain/record.ts';
import { type Owned, scopeOf, TeamId } from '../domain/teams.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, putRecord, updateRecord } from './records.ts';

const MAX_REMOTE_SOURCES = 4;

const Conversion = z.object({ format: Format, layer: Layer });

/** The result of a step. It names its layers itself, so it stays useful for as long as any template keeps them. */
const CachedDisk = z.object({ format: Format, disk: z.array(Layer), diskMiB: z.int(), guest: GuestConfig });
export type CachedDisk = Omit<z.infer<typeof CachedDisk>, 'format'>;

const CachedSnapshot = z.object({ format: Format, snapshotId: SnapshotId });

const RemoteSource = z.object({ image: z.string(), sealedCredentials: z.string().optional() });
export type RemoteSource = z.infer<typeof RemoteSource>;

/** A layer that stays in its registry. `sources` are images that have it, the latest first, as its team pulled them. */
const RemoteLayer = z.object({
  format: Format,
  teamId: TeamId.optional(),
  blob: ImageBlob,
  sources: z.array(RemoteSource),
});
export type RemoteLayer = z.infer<typeof RemoteLayer>;

const KnownImage = z.object({ format: Format, digest: Digest, rootDigest: Digest.optional() });
export type KnownImage = Omit<z.infer<typeof KnownImage>, 'format'>;

export const knownImageKey = (image: string, teamId: string | undefined): string =>
  keys.knownImage(derivedId(image, ...scopeOf({ teamId })));

/**
 * Work that need not be done again. Write a record only once its layers are in the store. None keeps its layers from
 * being collected, so one whose layers are gone is a miss.
 */
export class BuildCache {
  readonly #store: ObjectStore;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async conversion(name: string): Promise<Layer | undefined> {
    const layer = (await getRecord(this.#store, keys.conversion(derivedId(name)), Conversion))?.layer;
    return layer && (await this.#hasAll([layer])) ? layer : undefined;
  }

  /** Two conversions give different blocks, so the first stands. Returns that one. */
  async saveConversion(name: string, layer: Layer): Promise<Layer> {
    const key = keys.conversion(derivedId(name));
    for (;;) {
      const seen = (await getRecord(this.#store, key, Conversion))?.layer;
      if (seen && (await this.#hasAll([seen]))) return seen;
      const saved = await updateRecord(this.#store, key, Conversion, (current) =>
        current?.layer.id === seen?.id ? { format: FORMAT, layer } : undefined,
      );
      if (saved) return layer;
    }
  }

  async disk(key: string): Promise<CachedDisk | undefined> {
    const record = await getRecord(this.#store, keys.cachedStep(key), CachedDisk);
    if (!record || !(await this.#hasAll(record.disk))) return undefined;
    return { disk: record.disk, diskMiB: record.diskMiB, guest: record.guest };
  }

  async saveDisk(key: string, { disk, diskMiB, guest }: CachedDisk): Promise<void> {
    const sized = async ({ id, bytes }: Layer): Promise<Layer> => ({
      id,
      bytes: bytes ?? (await this.#store.size(keys.layer(id))),
    });
    const record = { format: FORMAT, disk: await Promise.all(disk.map(sized)), diskMiB, guest };
    await putRecord(this.#store, keys.cachedStep(key), record);
  }

  async snapshot(key: string): Promise<Manifest | undefined> {
    const record = await getRecord(this.#store, keys.cachedSnapshot(key), CachedSnapshot);
    const manifest = record && (await getRecord(this.#store, keys.manifest(record.snapshotId), Manifest));
    if (!manifest || (await this.#store.size(keys.vmmState(manifest.id))) === undefined) return undefined;
    return (await this.#hasAll(layersOf(manifest))) ? manifest : undefined;
  }

  async saveSnapshot(key: string, snapshotId: string): Promise<void> {
    await putRecord(this.#store, keys.cachedSnapshot(key), { format: FORMAT, snapshotId });
  }

  remoteLayer(id: LayerId): Promise<RemoteLayer | undefined> {
    return getRecord(this.#store, keys.remoteLayer(id), RemoteLayer);
  }

  async saveRemoteLayer(
    id: LayerId,
    { digest, size }: ImageBlob,
    { teamId, ...source }: RemoteSource & Owned,
  ): Promise<void> {
    await updateRecord(this.#store, keys.remoteLayer(id), RemoteLayer, (current) => {
      const others = current?.sources.filter(({ image }) => image !== source.image) ?? [];
      return {
        format: FORMAT,
        teamId,
        blob: { digest, size },
        sources: [source, ...others].slice(0, MAX_REMOTE_SOURCES),
      };
    });
  }

  /** The manifest that an image's name led to when the team last looked it up. */
  knownImage(image: string, teamId: string | undefined): Promise<KnownImage | undefined> {
    return getRecord(this.#store, knownImageKey(image, teamId), KnownImage);
  }

  async saveImage(image: string, { digest, rootDigest }: KnownImage, teamId: string | undefined): Promise<void> {
    await putRecord(this.#store, knownImageKey(image, teamId), { format: FORMAT, digest, rootDigest });
  }

  async #hasAll(layers: Layer[]): Promise<boolean> {
    const has = async ({ id }: Layer): Promise<boolean> =>
      ((await this.#store.size(keys.layer(id))) ?? (await this.#store.size(keys.remoteLayer(id)))) !== undefined;
    return (await Promise.all(layers.map(has))).every(Boolean);
  }
}
