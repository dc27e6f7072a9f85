// What the store's own records keep.
import { BuildRecord, hasEnded, START_WITHIN_MS } from '../../domain/builds/record.ts';
import { withoutDigest } from '../../domain/images/reference.ts';
import { Template, versionsOf } from '../../domain/template.ts';
import { knownImageKey } from '../../store/build-cache.ts';
import { BASE_TEMPLATE_ID, indexesOf } from '../../store/catalog.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { updateRecord } from '../../store/records.ts';
import { withoutSuperseded } from '../../store/versions.ts';
import { forEach } from '../../util/streams.ts';
import type { Doubts } from './doubts.ts';
import { buildIdOfEntry, idOf } from './folders.ts';
import type { Marks } from './marks.ts';
import type { Tally } from './tally.ts';

/** How long a template lists a build that none of its tags points at. */
const BUILD_KEPT_MS = 7 * 24 * 3600 * 1000;

export interface Marking {
  store: ObjectStore;
  marks: Marks;
  doubts: Doubts;
  signal: AbortSignal;
  /** Absent while the database is down. */
  tally?: Tally;
}

/** A damaged build may have made any snapshot, and have any other build's log as its own. */
export function readBuild({ store, doubts }: Marking, id: string): Promise<BuildRecord | undefined> {
  return doubts.read(store, keys.build(id), BuildRecord, () => {
    doubts.builtSnapshots = true;
    doubts.keepFolder('builds/');
  });
}

/** Takes from a template's tags the earlier versions that a durable one has made needless, and returns it if there were any. */
function releaseVersions(store: ObjectStore, key: string): Promise<Template | undefined> {
  return updateRecord(store, key, Template, async (current) => {
    if (!current) return undefined;
    const tags = await Promise.all(current.tags.map((entry) => withoutSuperseded(store, entry)));
    return tags.some((entry, at) => entry !== current.tags[at]) ? { ...current, tags } : undefined;
  });
}

/** A damaged record does not say which team's indexes have its template. */
async function markEntriesOf({ store, marks, signal }: Marking, ids: Set<string>): Promise<void> {
  for (const id of ids)
    for (const index of [keys.builtIndex(), keys.snapshotIndex()]) marks.add(keys.indexEntry(index, id));
  for await (const entry of store.list('index/teams/')) {
    signal.throwIfAborted();
    if (ids.has(idOf(entry))) marks.add(entry);
  }
}

/** The indexes tell what a damaged template may name: its own builds, and the snapshots of the sandboxes that it is of. */
async function markDamagedNames(marking: Marking, ids: Set<string>): Promise<void> {
  const { store, marks, doubts, signal } = marking;
  await markEntriesOf(marking, ids);
  for (const id of ids) {
    marks.add(keys.template(id));
    // It has no record of its builds.
    if (id === BASE_TEMPLATE_ID) doubts.builtSnapshots = true;
    await forEach(store.list(keys.templateBuilds(id)), signal, async (entry) => {
      marks.add(keys.build(buildIdOfEntry(entry)));
      const product = (await readBuild(marking, buildIdOfEntry(entry)))?.product;
      if (product) marks.add(keys.manifest(product.snapshot.id));
    });
  }
  for await (const entry of store.list('index/sandboxes/')) {
    signal.throwIfAborted();
    if (!ids.has(idOf(entry))) continue;
    marks.add(entry);
    doubts.makers.add(entry.split('/')[3] ?? '');
  }
}

export async function markNames(marking: Marking): Promise<void> {
  const { store, marks, doubts, signal } = marking;
  const damaged = new Set<string>();
  await forEach(store.list('templates/'), signal, async (key) => {
    const template = await doubts.read(store, key, Template, () => damaged.add(idOf(key)));
    if (!template?.tags.length) return;
    marks.add(key);
    // A template that was made of an image has the image's name.
    if (template.name !== undefined) marks.add(knownImageKey(template.name, template.teamId));
    for (const build of template.tags.flatMap(versionsOf)) {
      for (const { snapshot } of [build, ...(build.boots ?? [])]) marks.add(keys.manifest(snapshot.id));
      marks.add(keys.build(build.id));
      // A create may have named a drive's image with its digest or without.
      for (const { image } of build.resources.drives ?? []) {
        for (const name of [image, withoutDigest(image)]) marks.add(knownImageKey(name, template.teamId));
      }
      for (const index of indexesOf(build, template.teamId)) marks.add(keys.indexEntry(index, template.id));
    }
    const released = template.tags.some(({ previous }) => previous) ? await releaseVersions(store, key) : undefined;
    marking.tally?.addTemplate(released ?? template);
  });
  if (damaged.size > 0) await markDamagedNames(marking, damaged);
}

/** Marks the builds that their templates still list. Returns when the oldest that is waiting for its files began. */
export async function markListedBuilds(marking: Marking): Promise<number> {
  const { store, marks, doubts, signal } = marking;
  let waitingSince = Infinity;
  const withDamagedBuilds = new Set<string>();
  await forEach(store.list('index/builds/'), signal, async (entry) => {
    const key = keys.build(buildIdOfEntry(entry));
    const record = await readBuild(marking, buildIdOfEntry(entry));
    if (doubts.damaged.has(key)) {
      withDamagedBuilds.add(entry.split('/')[3] ?? '');
      waitingSince = Math.min(waitingSince, Date.now() - START_WITHIN_MS);
    }
    if (!record || !(marks.has(key) || Date.now() < Date.parse(record.updatedAt) + BUILD_KEPT_MS)) return;
    marks.add(key);
    marks.add(keys.indexEntry(keys.builtIndex(record.teamId), record.templateId));
    if (record.leader !== undefined) marks.add(keys.build(record.leader));
    if (hasEnded(record)) return;
    const createdAt = Date.parse(record.createdAt);
    if (record.status === 'waiting' && Date.now() < createdAt + START_WITHIN_MS) {
      waitingSince = Math.min(waitingSince, createdAt);
    }
  });
  if (withDamagedBuilds.size > 0) await markEntriesOf(marking, withDamagedBuilds);
  return waitingSince;
}
