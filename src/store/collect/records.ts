// What the store's own records keep.
import { z } from 'zod';
import { BuildRecord, hasEnded, START_WITHIN_MS } from '../../domain/build.ts';
import type { References } from '../../domain/collect.ts';
import { derivedId } from '../../domain/ids.ts';
import { Layer } from '../../domain/layer.ts';
import { SnapshotId } from '../../domain/names.ts';
import { Template } from '../../domain/template.ts';
import { indexesOf } from '../catalog.ts';
import { keys } from '../keys.ts';
import type { ObjectStore } from '../object-store.ts';
import { decodeRecord, getRecord } from '../records.ts';
import { UploadName } from '../uploads.ts';
import { buildIdOfEntry } from './folders.ts';
import type { Marks } from './marks.ts';
import { forEach } from './streams.ts';

/** How long a template lists a build that none of its tags points at. */
const BUILD_KEPT_MS = 7 * 24 * 3600 * 1000;

/** The fields by which any kind of cache record refers to something. */
const CacheRecord = z.object({
  layer: Layer.optional(),
  disk: z.array(Layer).optional(),
  snapshotId: SnapshotId.optional(),
  buildId: z.uuid().optional(),
});

export interface Marking {
  store: ObjectStore;
  marks: Marks;
  signal: AbortSignal;
}

export async function markNames({ store, marks, signal }: Marking): Promise<void> {
  await forEach(store.list('templates/'), signal, async (key) => {
    const template = await getRecord(store, key, Template);
    if (!template?.tags.length) return;
    marks.add(key);
    // A template that was made of an image has the image's name.
    if (template.name !== undefined) marks.add(keys.knownImage(derivedId(template.name)));
    for (const { build } of template.tags) {
      marks.add(keys.manifest(build.snapshot.id));
      marks.add(keys.build(build.id));
      for (const index of indexesOf(build)) marks.add(keys.indexEntry(index, template.id));
    }
  });
}

/** Marks the builds that their templates still list. Returns when the oldest that is waiting for its files began. */
export async function markListedBuilds({ store, marks, signal }: Marking): Promise<number> {
  let waitingSince = Infinity;
  await forEach(store.list('index/builds/'), signal, async (entry) => {
    const key = keys.build(buildIdOfEntry(entry));
    const record = await getRecord(store, key, BuildRecord);
    if (!record || !(marks.has(key) || Date.now() < Date.parse(record.updatedAt) + BUILD_KEPT_MS)) return;
    marks.add(key);
    marks.add(keys.indexEntry(keys.builtIndex, record.templateId));
    if (record.leader !== undefined) marks.add(keys.build(record.leader));
    if (hasEnded(record)) return;
    const createdAt = Date.parse(record.createdAt);
    if (record.status === 'waiting' && Date.now() < createdAt + START_WITHIN_MS) {
      waitingSince = Math.min(waitingSince, createdAt);
    }
  });
  return waitingSince;
}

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

export const isUploadName = (key: string): boolean => key.startsWith('cache/uploads/');

export async function uploadOf(store: ObjectStore, key: string): Promise<{ key?: string; usedAt: number }> {
  const name = await cacheRecord(store, key, UploadName);
  return { key: name && keys.upload(name.uploadId), usedAt: Date.parse(name?.usedAt ?? '') || 0 };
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
