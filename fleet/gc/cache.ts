// What the records under `cache/` keep, and how long they stay themselves.
import { z } from 'zod';
import { Layer } from '../../domain/layer.ts';
import { SnapshotId } from '../../domain/names.ts';
import { CACHE_MOUNT_KEPT_MS } from '../../store/cache-mounts.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { decodeRecord } from '../../store/records.ts';
import { UploadName } from '../../store/uploads.ts';
import { forEach } from '../../util/streams.ts';
import type { Marking } from './records.ts';
import type { References } from './schemas.ts';

/** The fields by which any kind of cache record refers to something. */
const CacheRecord = z.object({
  layer: Layer.optional(),
  disk: z.array(Layer).optional(),
  snapshotId: SnapshotId.optional(),
  buildId: z.uuid().optional(),
});

/** A record that cannot be read refers to nothing, since no build can use it either. */
async function cacheRecord<T>(store: ObjectStore, key: string, schema: z.ZodType<T>): Promise<T | undefined> {
  const object = await store.get(key);
  try {
    return object && decodeRecord(schema, object.body, key);
  } catch {
    return undefined;
  }
}

export async function referencesOfCache(store: ObjectStore, key: string): Promise<References & { buildId?: string }> {
  const { layer, disk = [], snapshotId, buildId } = (await cacheRecord(store, key, CacheRecord)) ?? {};
  const layers = [...disk, ...(layer ? [layer] : [])].map(({ id }) => id);
  return { layers, snapshots: snapshotId === undefined ? [] : [snapshotId], buildId };
}

const isCacheMount = (key: string): boolean => key.startsWith('cache/mounts/');

export const isUploadName = (key: string): boolean => key.startsWith('cache/uploads/') || isCacheMount(key);

/** A cache mount counts as in use for days after a build has had it. */
export async function uploadOf(store: ObjectStore, key: string): Promise<{ key?: string; usedAt: number }> {
  const name = await cacheRecord(store, key, UploadName);
  const usedAt = (Date.parse(name?.usedAt ?? '') || 0) + (isCacheMount(key) ? CACHE_MOUNT_KEPT_MS : 0);
  return { key: name && keys.upload(name.uploadId), usedAt };
}

/**
 * A cache record is marked while all that it refers to is marked anyway. A build may use it for as long as it exists,
 * so `keep` gets the references of the others. An upload is marked if it has been asked for since `usedSince`.
 */
export async function markCache(
  { store, marks, signal }: Marking,
  usedSince: number,
  keep: (references: References) => Promise<void>,
): Promise<void> {
  await forEach(store.list('cache/'), signal, async (key) => {
    if (isUploadName(key)) {
      const upload = await uploadOf(store, key);
      if (upload.key === undefined) return;
      if (upload.usedAt >= usedSince) marks.add(key);
      return marks.add(upload.key);
    }
    const { buildId, ...references } = await referencesOfCache(store, key);
    const needs = [
      ...references.layers.map(keys.layer),
      ...references.snapshots.map(keys.manifest),
      ...(buildId === undefined ? [] : [keys.buildPlan(buildId)]),
    ];
    if (needs.length > 0 && needs.every((need) => marks.has(need))) marks.add(key);
    else await keep(references);
  });
}
