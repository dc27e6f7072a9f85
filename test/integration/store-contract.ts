// What every object store does. `open` gives an empty one.
import { randomBytes, randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { Readable } from 'node:stream';
import pLimit from 'p-limit';
import { beforeEach, expect, test } from 'vitest';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { PART_BYTES } from '../../store/s3-store.ts';

export const textOf = async (store, key) => (await store.get(key))?.body.toString();

export function storeContract(open) {
  let store;
  beforeEach(async () => void (store = await open()));
  const keysIn = (...args) => Array.fromAsync(store.list(...args));

  test('writes, replaces and deletes an object', async () => {
    expect([await store.get('a/b'), await store.size('a/b')]).toEqual([undefined, undefined]);
    for (const text of ['', 'naïve']) {
      expect(await store.put('a/b', text)).toBe(true);
      expect([await textOf(store, 'a/b'), await store.size('a/b')]).toEqual([text, Buffer.byteLength(text)]);
    }
    await store.delete('a/b');
    await store.delete('a/b');
    expect([await store.get('a/b'), await keysIn('a/')]).toEqual([undefined, []]);
  });

  test('writes only over the version that was expected', async () => {
    expect([await store.put('a', 'one', null), await store.put('a', 'two', null)]).toEqual([true, false]);
    const { version } = await store.get('a');
    expect([await store.put('a', 'three', version), await store.put('a', 'four', version)]).toEqual([true, false]);
    const last = await store.get('a');
    expect(String(last.body)).toBe('three');
    await store.delete('a');
    expect([await store.put('a', 'five', last.version), await store.get('a')]).toEqual([false, undefined]);
  });

  test('lets one of several racing conditional writes win', async () => {
    for (const round of ['create', 'replace']) {
      const expected = (await store.get('a/b'))?.version ?? null;
      const won = await Promise.all([0, 1, 2].map((n) => store.put('a/b', `${round} ${n}`, expected)));
      expect(won.filter(Boolean)).toHaveLength(1);
      expect(await textOf(store, 'a/b')).toBe(`${round} ${won.indexOf(true)}`);
    }
  });

  test('loses no tag when two builds of one name race', async () => {
    const catalog = new Catalog(store);
    const publish = (tag) =>
      catalog.publish({ templateId: templateIdOf('app'), name: 'app', tags: [tag], build: someBuild() });
    await Promise.all([publish('a'), publish('b')]);
    const { templates } = await catalog.list('built', { limit: 10 });
    expect(templates.map(({ tags }) => tags.map(({ tag }) => tag).sort())).toEqual([['a', 'b']]);
  });

  test('keeps the first upload, and reads it by range', async () => {
    await store.upload('layer', Readable.from(['0123', '4567']));
    await store.upload('layer', Readable.from(['other']));
    const read = async (offset, length) => String(await store.readRange('layer', offset, length));
    expect([await read(0, 8), await read(2, 3), await read(6, 10)]).toEqual(['01234567', '234', '67']);
    expect([await read(8, 1), await read(100, 1), await read(3, 0)]).toEqual(['', '', '']);
    await expect(store.readRange('missing', 0, 1)).rejects.toMatchObject({ kind: 'not-found' });
  });

  test('uploads nothing as an empty object', async () => {
    await store.upload('empty', Readable.from([]));
    expect([await store.size('empty'), (await store.readRange('empty', 0, 1)).length]).toEqual([0, 0]);
  });

  test('uploads an object of several parts', async () => {
    const bytes = randomBytes(PART_BYTES + 1000);
    await store.upload('large', Readable.from([bytes.subarray(0, 77), bytes.subarray(77)]));
    expect(await store.size('large')).toBe(bytes.length);
    expect((await store.readRange('large', 0, bytes.length)).equals(bytes)).toBe(true);
    expect(await store.readRange('large', PART_BYTES - 5, 10)).toEqual(bytes.subarray(PART_BYTES - 5, PART_BYTES + 5));
  });

  test.each([4, PART_BYTES + 1])('shows nothing of an upload that broke off after %i bytes', async (size) => {
    const error = new Error('cut');
    async function* broken() {
      yield Buffer.alloc(size);
      throw error;
    }
    await expect(store.upload('x/layer', Readable.from(broken()))).rejects.toBe(error);
    expect([await keysIn('x/'), await store.size('x/layer')]).toEqual([[], undefined]);
  });

  test('reports a file to upload that cannot be opened', async () => {
    await expect(store.upload('x/layer', createReadStream('/no/such/file'))).rejects.toMatchObject({ code: 'ENOENT' });
  });

  test('lists one folder in order, from any key on', async () => {
    const all = ['t/aa/1', 't/aa/1.json', 't/aa/2', 't/ab/1', 't/b', 't/c/d/e'];
    for (const key of [...all, 's/1', 'tt/1']) await store.put(key, '');
    expect([await keysIn('t/'), await keysIn('t/', 's/1'), await keysIn('t/', 'tt/1')]).toEqual([all, all, []]);
    for (const [index, key] of all.entries()) expect(await keysIn('t/', key)).toEqual(all.slice(index + 1));
    expect([await keysIn('t/', 't/aa/3'), await keysIn('none/')]).toEqual([all.slice(3), []]);
  });

  test('lists past 1,000 keys', { tags: ['full'] }, async () => {
    const all = Array.from({ length: 1150 }, (_, n) => `many/${n % 7}/${n}`).sort();
    await pLimit(16).map(all, (key) => store.put(key, '', null));
    expect(await keysIn('many/')).toEqual(all);
    expect(await keysIn('many/', all[9])).toEqual(all.slice(10));
  });

  test.each(['../x', 'a/../../x', '/etc/passwd', 'a//b', ''])('refuses the key %j', async (key) => {
    await expect(store.put(key, '')).rejects.toThrow('not a store key');
  });
}

export const someBuild = () => ({
  id: randomUUID(),
  snapshot: { id: 'snapshot', host: 'host' },
  resources: { cpuCount: 1, memoryMiB: 512, diskMiB: 1024 },
  createdAt: new Date().toISOString(),
});
