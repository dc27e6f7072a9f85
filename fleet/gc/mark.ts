import { Manifest } from '../../domain/manifest.ts';
import { isId, sandboxWorkflowId } from '../../domain/names.ts';
import { isKey } from '../../store/key-rule.ts';
import { keys } from '../../store/keys.ts';
import { forEach, inParallel } from '../../util/streams.ts';
import { markCache } from './cache.ts';
import { markExports } from './exports.ts';
import { idOf, SWEPT_FOLDERS } from './folders.ts';
import { reviewHolds } from './holds.ts';
import { hostFolder, type RemoteInventory } from './hosts.ts';
import { Marks } from './marks.ts';
import { markListedBuilds, markNames } from './records.ts';
import { originOf, type References } from './schemas.ts';
import { markCheckpoints, markRecords, type TimelineMarking } from './timelines.ts';
import {
  currentSnapshotOf,
  markBuilds,
  markPersists,
  markSandboxes,
  openBuilds,
  type WorkflowMarking,
} from './workflows.ts';

export interface Pass extends WorkflowMarking, TimelineMarking {
  hosts: RemoteInventory[];
  graceMs: number;
}

async function* mapped<T, R>(items: AsyncIterable<T>, change: (item: T) => R): AsyncGenerator<R> {
  for await (const item of items) yield change(item);
}

/** Snapshot ids begin with their maker's, so those of one maker come one after another. */
async function* byMaker(ids: AsyncIterable<string>): AsyncGenerator<{ maker: string; ids: string[] }> {
  let group: { maker: string; ids: string[] } | undefined;
  for await (const id of ids) {
    const { maker } = originOf(id);
    if (group && group.maker !== maker) yield group;
    if (group?.maker !== maker) group = { maker, ids: [] };
    group.ids.push(id);
  }
  if (group) yield group;
}

/** Temporal's index lags, so before a sandbox's snapshot counts as unmarked, the sandbox itself is asked. */
function markByMaker(
  { client, marks, signal }: Pass,
  all: AsyncIterable<string>,
  builders: Set<string>,
): Promise<void> {
  return forEach(byMaker(all), signal, async ({ maker, ids }) => {
    if (builders.has(maker)) return marks.addAll({ snapshots: ids });
    if (!isId(maker) || ids.every((id) => marks.has(keys.manifest(id)))) return;
    const current = await currentSnapshotOf(client, sandboxWorkflowId(maker));
    if (current === undefined) return;
    marks.add(keys.manifest(current));
    // Its newest snapshot may be on its way into the memo, a name or a fork.
    const newest = ids.reduce((a, b) => (originOf(b).number > originOf(a).number ? b : a));
    const outdated = originOf(current).maker === maker && originOf(newest).number < originOf(current).number;
    if (!outdated) marks.add(keys.manifest(newest));
  });
}

/** For a damaged manifest, the copy on the host that made it stands in. Without that, it may name any layer. */
async function markLayers({ store, doubts, hosts, tally }: Pass, marks: Marks, snapshotId: string): Promise<void> {
  const manifest = await doubts.read(store, keys.manifest(snapshotId), Manifest, async () => {
    const layers = (await inParallel(hosts, (host) => host.layersOf(snapshotId))).find(Boolean);
    if (layers) marks.addAll({ layers });
    else doubts.keepFolder('layers/');
  });
  marks.addLayersOf(manifest);
  if (manifest) tally?.addManifest(manifest);
}

/** Only a sandbox owns layers, so a snapshot whose top layer has no owner is a build's. */
async function markIfBuilt({ store, marks, doubts }: Pass, key: string): Promise<void> {
  const manifest = await doubts.read(store, key, Manifest, () => undefined);
  if (manifest?.disk.at(-1)?.owner === undefined) marks.add(key);
}

async function markSnapshots(pass: Pass, builders: Set<string>): Promise<void> {
  const { store, marks, doubts, hosts, signal } = pass;
  const idsOn = (host: RemoteInventory): AsyncIterable<string> => mapped(host.list('snapshots'), ({ id }) => id);
  const listings = [...hosts.map((host) => () => idsOn(host)), () => mapped(store.list('snapshots/'), idOf)];
  for (const list of listings) {
    await markByMaker(pass, list(), builders);
    await markCheckpoints(pass, list());
  }

  // The hosts first: a snapshot that one of them calls durable is then in the store's listing.
  await inParallel(hosts, async (host) => {
    for await (const { id, layers } of host.list('snapshots'))
      if (marks.has(keys.manifest(id))) marks.addAll({ layers });
  });
  await forEach(store.list('snapshots/'), signal, async (key) => {
    if (key !== keys.manifest(idOf(key))) return;
    if (doubts.builtSnapshots && !marks.has(key)) await markIfBuilt(pass, key);
    if (marks.has(key)) await markLayers(pass, marks, idOf(key));
  });
}

/** Marks all that is in use, and returns the test of whether a key must stay. */
export async function mark(pass: Pass): Promise<(key: string) => boolean> {
  const { marks, doubts, hosts, graceMs } = pass;
  // Sandboxes come before and after names, since a reference can move either way. The second listing also finds a
  // workflow that the first skipped because it continued as new.
  await markSandboxes(pass);
  const builders = await markBuilds(pass);
  await markNames(pass);
  await markSandboxes(pass);
  await markPersists(pass);
  // After names, since a snapshot may lose its name once its export has begun.
  await markExports(pass);
  await markRecords(pass);
  await inParallel(hosts, async (host) => marks.addAll(await host.pins()));
  await markSnapshots(pass, new Set([...builders, ...doubts.makers]));
  const waitingSince = await markListedBuilds(pass);

  // Apart from `marks`, so that dead cache records cannot keep each other alive.
  const lingering = new Marks();
  const keep = async (references: References): Promise<void> => {
    lingering.addAll(references);
    for (const id of references.snapshots) await markLayers(pass, lingering, id);
  };
  await markCache(pass, Math.min(waitingSince, Date.now() - graceMs), keep);
  await reviewHolds(pass, () => openBuilds(pass), keep);
  return (key) => marks.has(key) || lingering.has(key) || doubts.covers(key);
}

/** All that is in the store or on a host and need not stay, in ascending order. */
export async function* unmarked(
  { store, hosts, signal }: Pass,
  stays: (key: string) => boolean,
): AsyncGenerator<string> {
  const folders = new Map<string, () => AsyncIterable<{ key: string; keeper: string }>>();
  for (const [folder, keeperOf] of Object.entries(SWEPT_FOLDERS)) {
    folders.set(folder, () => mapped(store.list(folder), (key) => ({ key, keeper: keeperOf(key) })));
  }
  for (const host of hosts) {
    for (const [kind, keeperOf] of [['snapshots', keys.manifest] as const, ['layers', keys.layer] as const]) {
      const folder = hostFolder(host.name, kind);
      folders.set(folder, () => mapped(host.list(kind), ({ id }) => ({ key: folder + id, keeper: keeperOf(id) })));
    }
  }
  for (const [, list] of [...folders].sort(([a], [b]) => (a < b ? -1 : 1))) {
    for await (const { key, keeper } of list()) {
      signal.throwIfAborted();
      // A file that someone has dropped into a directory store may have a name that is no key.
      if (isKey(key) && !stays(keeper)) yield key;
    }
  }
}
