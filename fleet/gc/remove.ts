import { Admissions } from '../../domain/builds/admissions.ts';
import { BuildRecord, hasEnded } from '../../domain/builds/record.ts';
import { Template, versionsOf } from '../../domain/template.ts';
import { indexesOf } from '../../store/catalog.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { DamagedRecord, getRecord, updateRecord } from '../../store/records.ts';
import { inParallel } from '../../util/streams.ts';
import { isUploadName, referencesOfCache, uploadOf } from './cache.ts';
import { Doubts } from './doubts.ts';
import { idOf, isBuiltEntry } from './folders.ts';
import { deleteUnheld, DELETION_MS, putHold, requireTimeToDelete } from './holds.ts';

/** The store has no conditional delete, so the record first says that it is about to go, and a writer waits for that. */
async function removeTemplate(store: ObjectStore, key: string): Promise<boolean> {
  const until = Date.now() + DELETION_MS;
  const announced = await updateRecord(store, key, Template, (current) =>
    current?.tags.length === 0 ? { ...current, removingUntil: until } : undefined,
  );
  if (!announced) return false;
  requireTimeToDelete(until);
  await store.delete(key);
  return true;
}

async function haveEnded(store: ObjectStore, builds: { buildId: string }[]): Promise<boolean> {
  const doubts = new Doubts();
  const records = await inParallel(builds, ({ buildId }) =>
    doubts.read(store, keys.build(buildId), BuildRecord, () => undefined),
  );
  return doubts.damaged.size === 0 && records.every((record) => !record || hasEnded(record));
}

/** As a template's record, once none of its builds runs. A damaged one would otherwise stop its team's builds for good. */
async function removeAdmissions(store: ObjectStore, key: string): Promise<boolean> {
  const until = Date.now() + DELETION_MS;
  const mayGo = await updateRecord(store, key, Admissions, async (current) =>
    current && (await haveEnded(store, current.builds)) ? { ...current, removingUntil: until } : undefined,
  ).catch((error: unknown) => {
    if (error instanceof DamagedRecord) return true;
    throw error;
  });
  if (!mayGo) return false;
  requireTimeToDelete(until);
  await store.delete(key);
  return true;
}

async function isListed(store: ObjectStore, entry: string): Promise<boolean> {
  const id = idOf(entry);
  const template = await getRecord(store, keys.template(id), Template);
  const indexes = template?.tags.flatMap(versionsOf).flatMap((build) => indexesOf(build, template.teamId)) ?? [];
  if (indexes.some((index) => keys.indexEntry(index, id) === entry)) return true;
  if (!isBuiltEntry(entry)) return false;
  for await (const _build of store.list(keys.templateBuilds(id))) return true;
  return false;
}

/** A name may come back at any moment. Its writer adds the entry after the record, and this looks after deleting. */
async function removeIndexEntry(store: ObjectStore, entry: string): Promise<boolean> {
  if (await isListed(store, entry)) return false;
  await store.delete(entry);
  return !((await isListed(store, entry)) && (await store.put(entry, '', null)));
}

/** A build may have read one of these records just now, so what they refer to gets a hold first. */
async function holdCached(store: ObjectStore, records: string[]): Promise<void> {
  const references = await inParallel(records, (key) => referencesOfCache(store, key));
  const layers = [...new Set(references.flatMap((each) => each.layers))];
  const snapshots = references.flatMap((each) => each.snapshots);
  if (layers.length + snapshots.length > 0) await putHold(store, 'cache', { layers, snapshots });
}

/** Deletes a batch of objects that are due, but none that has come back into use. Returns how many went. */
export async function removeObjects(store: ObjectStore, due: string[], graceMs: number): Promise<number> {
  const isLayer = (key: string): boolean => /^(remote-)?layers\//.test(key);
  async function remove(key: string): Promise<boolean> {
    if (key.startsWith('templates/')) return removeTemplate(store, key);
    if (key.startsWith('running-builds/')) return removeAdmissions(store, key);
    if (/^index\/(?!builds\/)/.test(key)) return removeIndexEntry(store, key);
    if (isUploadName(key) && (await uploadOf(store, key)).usedAt > Date.now() - graceMs) return false;
    await store.delete(key);
    return true;
  }
  const cached = due.filter((key) => key.startsWith('cache/'));
  await holdCached(store, cached);
  const others = due.filter((key) => !isLayer(key));
  const removed = await inParallel(others, remove);
  return removed.filter(Boolean).length + (await deleteUnheld(store, due.filter(isLayer)));
}
