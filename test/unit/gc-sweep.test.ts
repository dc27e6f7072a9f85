import { randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, mkdtempSync, rmSync, utimesSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { markCache } from '../../fleet/gc/cache.ts';
import { Doubts } from '../../fleet/gc/doubts.ts';
import { deleteUnheld, holdLayer, reviewHolds } from '../../fleet/gc/holds.ts';
import { Marks } from '../../fleet/gc/marks.ts';
import { removeObjects } from '../../fleet/gc/remove.ts';
import { judge, readList, writeList } from '../../fleet/gc/unmarked.ts';
import { CACHE_MOUNT_KEPT_MS, CacheMounts } from '../../store/cache-mounts.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';
import { Uploads } from '../../store/uploads.ts';

async function* streamOf(items) {
  yield* items;
}

function newStore() {
  const root = mkdtempSync(join(tmpdir(), 'aenv-collect-'));
  onTestFinished(() => rmSync(root, { recursive: true }));
  return { root, store: new DirectoryStore(root) };
}

/** The store, with its calls made in an order that the scheduler chooses. */
function scheduled(store, scheduler) {
  const turn = (name) => scheduler.schedule(Promise.resolve(), name);
  const calls = ['get', 'size', 'put', 'delete'].map((name) => [
    name,
    (...args) => turn(name).then(() => store[name](...args)),
  ]);
  async function* list(folder) {
    await turn('list');
    yield* store.list(folder);
  }
  return { ...Object.fromEntries(calls), list };
}

test('an object is due exactly when every pass for a grace period has found it unmarked', async () => {
  const pass = fc.record({ gap: fc.nat(8), lasts: fc.nat(4), unmarked: fc.subarray(['a', 'b', 'c/d', 'c0', 'e']) });
  const property = fc.asyncProperty(fc.array(pass), fc.nat(10), async (passes, graceMs) => {
    let [time, list] = [0, []];
    const done = [];
    for (const { gap, lasts, unmarked } of passes) {
      const startedAt = time + gap;
      time = startedAt + lasts;
      list = await Array.fromAsync(judge(streamOf(unmarked), streamOf(list), { startedAt, graceMs, now: () => time }));
      const isDue = (key) =>
        done.some(
          ({ endedAt }, at) =>
            endedAt + graceMs <= startedAt && done.slice(at).every((each) => each.unmarked.includes(key)),
        );
      expect(list.map(({ key, due }) => [key, due])).toEqual(unmarked.map((key) => [key, isDue(key)]));
      done.push({ endedAt: time, unmarked });
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});

test('a long list carries over to the next pass, and a pass that fails leaves the last one standing', async () => {
  const { store } = newStore();
  const all = Array.from({ length: 20_000 }, () => keys.layer(randomUUID())).sort();
  const at = (time) => ({ startedAt: time, graceMs: 5, now: () => time });
  await writeList(store, streamOf(all.slice(1)), at(10));
  async function* broken() {
    yield all[0];
    throw new Error('cut short');
  }
  await expect(writeList(store, broken(), at(12))).rejects.toThrow('cut short');
  const { list, unmarked } = await writeList(store, streamOf(all), at(20));
  expect(unmarked).toBe(all.length);
  const entries = await Array.fromAsync(readList(store, list));
  expect(entries.flatMap(({ key, due }) => (due ? key : []))).toEqual(all.slice(1));
  expect(await Array.fromAsync(store.list('gc/'))).toEqual([list]);
});

test('marks miss nothing, and invent next to nothing', () => {
  const marks = new Marks();
  const numbers = Array.from({ length: 20_000 }, (_, number) => number);
  for (const number of numbers) marks.add(`in/${number}`);
  expect(numbers.filter((number) => !marks.has(`in/${number}`) || marks.has(`out/${number}`))).toEqual([]);
});

test('a layer that its holder has found is never deleted, however the two interleave', async () => {
  const outcomes = new Set();
  const property = fc.asyncProperty(fc.scheduler(), fc.nat(3), async (scheduler, lateBy) => {
    const { store } = newStore();
    const [id, racing] = [randomUUID(), scheduled(store, scheduler)];
    const key = keys.layer(id);
    await store.put(key, 'x');
    const holder = async () => {
      for (let write = 0; write < lateBy; write++) await racing.put('elsewhere', '');
      await holdLayer(racing, id);
      return racing.size(key);
    };
    const [found] = await scheduler.waitFor(Promise.all([holder(), deleteUnheld(racing, [key])]));
    expect(await store.size(key)).toBe(found);
    outcomes.add(found);
  });
  await fc.assert(property, { seed: 1, numRuns: 20 });
  expect(outcomes).toEqual(new Set([1, undefined]));
});

test('what a deleted cache record named is kept until the builds that were open then have ended', async () => {
  const { store } = newStore();
  const [id, key] = [randomUUID(), keys.conversion('abc')];
  await store.put(key, JSON.stringify({ format: 1, layer: { id, bytes: 1 } }));
  expect(await removeObjects(store, [key], 0)).toBe(1);
  const keptWhile = async (...open) => {
    const kept = [];
    await reviewHolds(
      { store, doubts: new Doubts() },
      async () => open,
      async ({ layers }) => void kept.push(...layers),
    );
    return kept;
  };
  expect(await keptWhile('early')).toEqual([id]);
  expect(await keptWhile('early', 'late')).toEqual([id]);
  expect(await keptWhile('late')).toEqual([id]);
  expect(await keptWhile('late')).toEqual([]);
});

test('a name that comes back while its old record is swept is found and listed', async () => {
  const templateId = templateIdOf('app');
  const due = [keys.indexEntry(keys.builtIndex(), templateId), keys.template(templateId)];
  const resources = { cpuCount: 1, memoryMiB: 256, diskMiB: 1024 };
  const build = {
    id: randomUUID(),
    snapshot: { id: 's-1', host: 'h' },
    resources,
    createdAt: new Date().toISOString(),
  };
  const publication = { templateId, name: 'app', tags: ['default'], build };
  const withDeleted = async () => {
    const { store } = newStore();
    const catalog = new Catalog(store);
    await catalog.publish(publication);
    await catalog.delete({ id: templateId });
    return { store, catalog };
  };
  expect(await removeObjects((await withDeleted()).store, due, 0)).toBe(2);

  const property = fc.asyncProperty(fc.scheduler(), async (scheduler) => {
    const { store, catalog } = await withDeleted();
    const racing = scheduled(store, scheduler);
    await scheduler.waitFor(Promise.all([new Catalog(racing).publish(publication), removeObjects(racing, due, 0)]));
    expect((await catalog.list('built', { limit: 2 })).templates).toMatchObject([{ name: 'app' }]);
  });
  await fc.assert(property, { seed: 1, numRuns: 30 });
});

test('an upload that a client has just been told of stays', async () => {
  const { store } = newStore();
  const [uploadId, key] = [randomUUID(), keys.uploadName('abc')];
  await store.put(keys.upload(uploadId), 'x');
  await store.put(key, JSON.stringify({ format: 1, uploadId, usedAt: new Date(0).toISOString() }));
  expect(await new Uploads(store).find('abc')).toBe(uploadId);
  expect(await removeObjects(store, [key], 60_000)).toBe(0);
});

test('a cache mount stays for days after its last use, without the content that it has replaced', async () => {
  const { store } = newStore();
  const mounts = new CacheMounts(store);
  const save = async (text) => {
    await mounts.save('abc', randomUUID(), streamOf([Buffer.from(text)]));
    return keys.upload((await mounts.find('abc')).uploadId);
  };
  const objects = [await save('old'), await save('new'), keys.cacheMount('abc')];
  const markedAfter = async (ms) => {
    const marks = new Marks();
    await markCache({ store, marks, signal: new AbortController().signal }, Date.now() + ms);
    return objects.map((key) => marks.has(key));
  };
  expect(await markedAfter(CACHE_MOUNT_KEPT_MS - 60_000)).toEqual([false, true, true]);
  // The content goes in a later pass than its name.
  expect(await markedAfter(CACHE_MOUNT_KEPT_MS + 60_000)).toEqual([false, true, false]);
});

test("a directory store loses old drafts and a build's empty folder, and nothing else", async () => {
  const { root, store } = newStore();
  const files = ['builds/ab/one/build.json', 'builds/ab/one/.old.1.draft', 'builds/ab/one/.new.2.draft'];
  const paths = [...files, 'builds/ab/two', 'builds/cd'];
  for (const folder of ['builds/ab/one', ...paths.slice(3)]) mkdirSync(join(root, folder), { recursive: true });
  for (const file of files) writeFileSync(join(root, file), '');
  for (const path of paths) if (!path.includes('new')) utimesSync(join(root, path), 0, 0);
  await store.tidy('builds/', 1_000);
  expect(paths.filter((path) => !existsSync(join(root, path)))).toEqual([files[1], 'builds/ab/two']);
});
