// What a host and an API server make of a store that is away, and of a power cut.
import { randomUUID } from 'node:crypto';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { pino } from 'pino';
import { afterEach, beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { Ledger, newEntry } from '../../host/sandboxes/ledger.ts';
import { serveChunks } from '../../host/layers/chunks.ts';
import { LocalSnapshots } from '../../host/snapshots/local.ts';
import { removeUnsyncedLayers } from '../../host/snapshots/reboot.ts';
import { Catalog } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';
import { StoreOutage } from '../../store/outage.ts';
import { putRecord } from '../../store/records.ts';

const OUTAGE = { kind: 'unavailable', message: expect.stringMatching(/^The store /) };
let home, store, layers;
beforeEach(() => {
  home = mkdtempSync(join(tmpdir(), 'aenv-store-faults-'));
  store = new DirectoryStore(join(home, 'store'));
  mkdirSync((layers = join(home, 'layers')));
});
afterEach(() => {
  vi.useRealTimers();
  rmSync(home, { recursive: true });
});

const openSnapshots = (options) =>
  LocalSnapshots.open({
    directory: join(home, 'snapshots'),
    blocks: { layerPath: (id) => join(layers, id) },
    store,
    logger: pino({ level: 'silent' }),
    ...options,
  });

async function saveOneLayer(snapshots, id) {
  const [layer, resources] = [randomUUID(), { cpuCount: 1, memoryMiB: 256, diskMiB: 1024 }];
  writeFileSync(join(layers, layer), 'x');
  const rest = { createdAt: new Date().toISOString(), resources, guest: { user: 'user', env: {} } };
  await snapshots.save({ format: 1, id, disk: [{ id: layer }], ...rest });
  return layer;
}

test('a store that hangs is an outage after ten seconds', async () => {
  vi.useFakeTimers();
  const found = new Catalog({ get: () => new Promise(() => undefined) }).find('base').catch((error) => error);
  await vi.advanceTimersByTimeAsync(10_000);
  expect(await found).toMatchObject(OUTAGE);
});

test(
  'a start gives up in an outage once the block daemon waits for a layer whose file is here',
  { tags: ['full'] },
  async () => {
    const read = () => Promise.reject(new StoreOutage('The store is away.'));
    const chunks = await serveChunks({ directory: home, read, logger: pino({ level: 'silent' }) });
    onTestFinished(() => chunks.close());
    const snapshots = await openSnapshots({ store: { readRange: read }, isAwaited: chunks.isAwaited });
    const layerId = await saveOneLayer(snapshots, 's-1');
    expect(chunks.isAwaited(layerId)).toBe(false);
    const daemon = connect(join(home, 'chunks.sock'));
    daemon.write(`${JSON.stringify({ layerId, offset: 0, length: 1 })}\n`);
    expect(await json(daemon)).toMatchObject({ status: 'retry' });
    const stuck = new Promise(() => undefined);
    await expect(snapshots.unlessOutage(await snapshots.find('s-1'), stuck)).rejects.toMatchObject(OUTAGE);
  },
);

test('a directory store whose folder has gone is an outage, and not an empty store', async () => {
  await store.put('a/b', 'x');
  await store.get('a/b');
  renameSync(join(home, 'store'), join(home, 'away'));
  await expect(store.get('a/b')).rejects.toMatchObject(OUTAGE);
  await expect(store.put('a/c', 'x')).rejects.toMatchObject(OUTAGE);
  renameSync(join(home, 'away'), join(home, 'store'));
  expect(await store.size('a/b')).toBe(1);
});

test("a host's copy is not whole without its manifest, or without a layer that the store lacks", async () => {
  const snapshots = await openSnapshots();
  const layer = await saveOneLayer(snapshots, 's-1');
  expect(await snapshots.copyOf('s-1')).toEqual({ layers: [layer], whole: true });
  rmSync(join(layers, layer));
  expect([(await snapshots.copyOf('s-1')).whole, (await snapshots.copyOf('s-2')).whole]).toEqual([false, false]);
});

test.for([
  ['a flipped bit', (text) => text.replace('"memoryMiB":256', '"memoryMiB":656')],
  ['a torn end', (text) => text.slice(0, -20)],
])("a host's manifest with %s is never used, and the store's copy stands in", async ([, damage]) => {
  const before = await openSnapshots();
  await saveOneLayer(before, 's-1');
  const [manifest, path] = [await before.find('s-1'), join(home, 'snapshots/s-1.json')];
  await before.sync(manifest);
  writeFileSync(path, damage(readFileSync(path, 'utf8')));

  const snapshots = await openSnapshots();
  expect(await snapshots.copyOf('s-1')).toEqual({ whole: false });
  await expect(snapshots.load('s-1')).rejects.toThrow('Snapshot s-1');
  await putRecord(store, keys.manifest('s-1'), manifest);
  expect(await snapshots.load('s-1')).toEqual(manifest);
});

test('after a reboot, and only then, the layer files that no snapshot has synced are removed', async () => {
  const [snapshots, marker] = [await openSnapshots(), join(home, 'boot-id')];
  const named = await saveOneLayer(snapshots, 's-1');
  writeFileSync(join(layers, randomUUID()), '');
  for (let start = 0; start < 2; start++) await removeUnsyncedLayers(marker, layers, snapshots.usage);
  expect(readdirSync(layers)).toHaveLength(2);
  writeFileSync(marker, 'an earlier boot');
  await removeUnsyncedLayers(marker, layers, snapshots.usage);
  expect(readdirSync(layers)).toEqual([named]);
});

test('a ledger opens without the entries that a power cut has torn', async () => {
  const open = () => Ledger.open(join(home, 'ledger'), pino({ level: 'silent' }));
  const entry = newEntry('a'.repeat(20), 'owner');
  await (await open()).put(entry);
  for (const [name, text] of Object.entries({ empty: '', short: '{"format":1,', zeros: '\0'.repeat(90) })) {
    writeFileSync(join(home, 'ledger/open', `${name}.json`), text);
  }
  expect((await open()).all()).toEqual([entry]);
});
