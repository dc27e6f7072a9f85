// Whole passes of the collector over a directory store, in a fleet with no open workflow.
import { randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Registry } from 'prom-client';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { Manifest } from '../../domain/manifest.ts';
import { DRIVES_FORMAT } from '../../domain/record.ts';
import { GarbageCollector } from '../../fleet/gc/index.ts';
import { BuildCache } from '../../store/build-cache.ts';
import { Builds } from '../../store/builds.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { joinFleet } from '../../store/fleet.ts';
import { updateHost } from '../../store/hosts.ts';
import { keys } from '../../store/keys.ts';
import { putRecord, updateRecord } from '../../store/records.ts';

const resources = { cpuCount: 1, memoryMiB: 256, diskMiB: 1024 };
const vmm = { name: 'qemu', version: '7.2.0', cpu: 'max' };
let root, store, collector, metrics, logged, hostCopies, beforeCall;
beforeEach(async () => {
  root = mkdtempSync(join(tmpdir(), 'aenv-doubts-'));
  [store, metrics, logged, hostCopies] = [new DirectoryStore(root), new Registry(), [], {}];
  await joinFleet(store, { token: () => 'check' });
  await updateHost(store, 'host', () => ({ name: 'host', url: 'https://127.0.0.1:1', vmm }));
  const answers = { pins: { layers: [], snapshots: [] }, inventory: { items: [] } };
  beforeCall = () => undefined;
  async function call(host, method, { id }) {
    return (await beforeCall(host, method)) ?? answers[method] ?? { layers: hostCopies[id], whole: true };
  }
  const closed = { describe: async () => ({ closeTime: new Date(), status: { name: 'COMPLETED' } }) };
  const run = (_limit, work) => work();
  collector = new GarbageCollector({
    client: { withDeadline: run, withAbortSignal: run, workflow: { list: () => [], getHandle: () => closed } },
    store,
    channel: { call },
    meter: { begin: () => Promise.reject(new Error('The database is down.')) },
    waitMs: 60_000,
    metrics,
    logger: { error: ({ key }) => logged.push(key), warn: () => undefined },
  });
});
afterEach(() => rmSync(root, { recursive: true }));

async function passes(count = 2) {
  const { signal } = new AbortController();
  for (let pass = 0; pass < count; pass++) await collector.sweep((await collector.mark(0, signal)).list, 0, signal);
}

/** A snapshot of one layer, by a sandbox of its own unless it is `built`. */
function snapshot({ built = false } = {}) {
  const maker = built ? randomUUID() : randomUUID().replaceAll('-', '').slice(0, 20);
  const [id, layer, sandboxId] = [`${maker}-1`, randomUUID(), built ? undefined : maker];
  const createdAt = new Date().toISOString();
  const build = { id: built ? maker : randomUUID(), snapshot: { id, host: 'host' }, resources, createdAt, sandboxId };
  const disk = [{ id: layer, bytes: 1, owner: sandboxId }];
  const manifest = { format: 1, id, createdAt, resources, guest: { user: 'user', env: {} }, disk };
  const objects = [keys.manifest(id), keys.layer(layer)];
  return {
    id,
    layer,
    build,
    async persist() {
      await Promise.all([putRecord(store, objects[0], manifest), store.put(objects[1], 'x')]);
      return this;
    },
    async name(name, teamId) {
      await new Catalog(store).publish({
        teamId,
        templateId: templateIdOf(name, teamId),
        name,
        tags: ['default'],
        build,
      });
      return this;
    },
    left: async () => (await Promise.all(objects.map((key) => store.size(key)))).filter(Boolean).length,
  };
}

const stored = (options) => snapshot(options).persist();
const metric = async (line) => Number((await metrics.metrics()).split(`\naenv_gc_${line} `)[1]?.split('\n')[0]);

async function builtAs(name) {
  const built = await (await stored({ built: true })).name(name);
  const { id, createdAt, snapshot: made } = built.build;
  const record = { format: 1, id, templateId: templateIdOf(name), name, tags: ['default'], size: resources };
  const end = { status: 'ready', createdAt, updatedAt: createdAt, product: { snapshot: made, resources } };
  await new Builds(store).create({ ...record, ...end });
  return built;
}

test('a name keeps its durable version until the new one is durable, and no longer', async () => {
  const old = await (await stored()).name('best');
  const next = await snapshot().name('best');
  await passes();
  expect(await old.left()).toBe(2);
  await next.persist();
  await passes(3);
  expect([await old.left(), await next.left()]).toEqual([0, 2]);
  expect((await new Catalog(store).find('best')).tags[0].previous).toBeUndefined();
});

test("a template keeps its drives' layers and what their images' names stand for, until it is deleted", async () => {
  const [named, cache, digest] = [snapshot({ built: true }), new BuildCache(store), `sha256:${'a'.repeat(64)}`];
  const drive = {
    id: 'data',
    image: `registry.test/data:1@${digest}`,
    readOnly: true,
    mountPath: '/data',
    diskMiB: 64,
  };
  const layers = [randomUUID(), randomUUID()];
  named.build.resources = { ...resources, drives: [drive] };
  await (await named.persist()).name('app');
  await updateRecord(store, keys.manifest(named.id), Manifest, (manifest) => ({
    ...manifest,
    format: DRIVES_FORMAT,
    resources: named.build.resources,
    drives: [layers.map((id) => ({ id, bytes: 1 }))],
  }));
  await Promise.all(layers.map((id) => store.put(keys.layer(id), 'x')));
  await cache.saveImage('registry.test/data:1', { digest });
  const left = async () => [
    ...(await Promise.all(layers.map((id) => store.size(keys.layer(id))))),
    (await cache.knownImage('registry.test/data:1'))?.digest,
  ];
  await passes();
  expect(await left()).toEqual([1, 1, digest]);
  await store.delete(keys.template(templateIdOf('app')));
  await passes(3);
  expect(await left()).toEqual([undefined, undefined, undefined]);
});

test.each([
  ['a snapshot', 'best', async () => (await stored()).name('best')],
  ['a built template', 'app', () => builtAs('app')],
  ['base', 'base', async () => (await stored({ built: true })).name('base')],
])('the damaged record of %s keeps what it may name, and the rest goes', async (_kind, name, make) => {
  const [named, garbage, key] = [await make(), await stored(), keys.template(templateIdOf(name))];
  const before = await Array.fromAsync(store.list('index/'));
  await store.put(key, '');
  await passes();
  expect([await named.left(), await garbage.left(), await store.size(key)]).toEqual([2, 0, 0]);
  expect(await Array.fromAsync(store.list('index/'))).toEqual(before);
  expect(logged).toEqual([key, key]);
  expect([await metric('damaged_records'), await metric('deleted_total{from="store"}')]).toEqual([1, 2]);
  expect(await metric('passes_total{outcome="ok"}')).toBe(2);
});

test("a team's index entries and known images stay with their templates, even damaged ones, and go with them", async () => {
  const [teamId, catalog] = [crypto.randomUUID(), new Catalog(store)];
  const image = 'registry.test/app:1';
  await (await stored({ built: true })).name(image, teamId);
  await (await stored()).name('best', teamId);
  await new BuildCache(store).saveImage(image, { digest: `sha256:${'a'.repeat(64)}` }, teamId);
  const left = async () =>
    (await Promise.all(['index/teams/', 'cache/'].map((folder) => Array.fromAsync(store.list(folder))))).flat();
  const key = keys.template(templateIdOf('best', teamId));
  const { body } = await store.get(key);
  await store.put(key, '');
  await passes(3);
  expect(await left()).toHaveLength(3);

  await store.put(key, body);
  for (const name of [image, 'best']) await catalog.delete(await catalog.find(name, teamId));
  await passes(3);
  expect(await left()).toEqual([]);
});

test("a damaged manifest keeps all layers, or only its own if its host's copy names them", async () => {
  const [named, garbage] = [await (await stored()).name('best'), await stored()];
  await store.put(keys.manifest(named.id), '{"format":1,');
  await passes();
  expect([await named.left(), await garbage.left()]).toEqual([2, 1]);
  hostCopies[named.id] = [named.layer];
  await passes();
  expect([await named.left(), await garbage.left()]).toEqual([2, 0]);
});

test("a damaged build stays, and the collector's own damaged records are replaced", async () => {
  const [built, garbage] = [await builtAs('app'), await stored()];
  const damaged = [keys.build(built.build.id), 'gc/deleting/a.json', 'gc/holds/b.json', 'gc/unmarked/c.jsonl'];
  for (const key of damaged) await store.put(key, '?\n');
  await passes(3);
  expect([await built.left(), await garbage.left(), await store.size(damaged[0])]).toEqual([2, 0, 2]);
  expect(new Set(logged)).toEqual(new Set(damaged));
  expect(await metric('damaged_records')).toBe(1);
});

test('a record of a newer release still stops the pass, which is counted', async () => {
  await putRecord(store, keys.template(templateIdOf('new')), { format: 99 });
  await expect(passes()).rejects.toThrow('newer aenv');
  expect(await metric('passes_total{outcome="failed"}')).toBe(1);
});

test('a pass waits for a host that restarts, keeps what that has pinned, and goes on once a silent one is lost', async () => {
  const [pinned, garbage] = [crypto.randomUUID(), crypto.randomUUID()];
  for (const id of [pinned, garbage]) await store.put(keys.layer(id), 'x');
  await updateHost(store, 'dying', () => ({ name: 'dying', url: 'https://127.0.0.1:2', vmm }));
  beforeCall = async ({ name, url }, method) => {
    if (url.endsWith(':3')) return method === 'pins' ? { layers: [pinned], snapshots: [] } : undefined;
    const change = name === 'dying' ? { lostAt: new Date().toISOString() } : { url: 'https://127.0.0.1:3' };
    await updateHost(store, name, (known) => ({ ...known, ...change }));
    throw new Error('silent');
  };
  await passes();
  expect([await store.size(keys.layer(pinned)), await store.size(keys.layer(garbage))]).toEqual([1, undefined]);
});
