import { randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';

let root;
let store;
beforeEach(() => {
  root = mkdtempSync(join(tmpdir(), 'aenv-store-'));
  store = new DirectoryStore(root);
});
afterEach(() => rmSync(root, { recursive: true }));

describe('the directory store', () => {
  test('lists in the order of whole keys, from any key on', async () => {
    const all = ['t/a-b', 't/a.json', 't/a/1', 't/a/2', 't/ab/1', 't/b'];
    for (const key of all) await store.put(key, '');
    expect(await Array.fromAsync(store.list('t/'))).toEqual(all);
    for (const [index, key] of all.entries()) {
      expect(await Array.fromAsync(store.list('t/', key))).toEqual(all.slice(index + 1));
    }
  });
});

describe('the catalog', () => {
  const publication = (name, tags, sandboxId) => ({
    templateId: templateIdOf(name),
    name,
    tags,
    build: {
      id: randomUUID(),
      snapshot: { id: 'snapshot', host: 'host' },
      resources: { cpuCount: 1, memoryMiB: 512, diskMiB: 1024 },
      createdAt: new Date().toISOString(),
      sandboxId,
    },
  });

  test('loses no tag when builds of one name race, and counts a repeated one once', async () => {
    const catalog = new Catalog(store);
    const publications = ['a', 'b', 'c', '__proto__'].map((tag) => publication('app', [tag]));
    await Promise.all([...publications, ...publications].map((each) => catalog.publish(each)));
    expect((await catalog.find('app')).buildCount).toBe(4);
    for (const { tags, build } of publications) {
      expect((await catalog.resolve({ name: templateIdOf('app'), tag: tags[0] })).build).toEqual(build);
    }
  });

  test('deletes a tag without the others, and a name can be used again', async () => {
    const catalog = new Catalog(store);
    await catalog.publish(publication('app', ['one', 'two']));
    const template = await catalog.find('app');
    expect([await catalog.delete(template, 'one'), await catalog.delete(template, 'one')]).toEqual([true, false]);
    expect((await catalog.find('app')).tags).toMatchObject([{ tag: 'two' }]);
    expect(await catalog.delete(template)).toBe(true);
    expect(await catalog.find('app')).toBeUndefined();
    await catalog.publish(publication('app', ['three']));
    expect(await catalog.find('app')).toMatchObject({ buildCount: 1, tags: [{ tag: 'three' }] });
  });

  test('remembers the latest builds that a tag has named, each once', async () => {
    const catalog = new Catalog(store);
    const publications = Array.from({ length: 22 }, () => publication('app', ['one']));
    for (const each of [...publications, publications.at(-1)]) await catalog.publish(each);
    const [{ build, earlier }] = (await catalog.find('app')).tags;
    const latestFirst = publications.map((each) => each.build.id).reverse();
    expect([build.id, ...earlier.map(({ buildId }) => buildId)]).toEqual(latestFirst.slice(0, 20));
  });

  test('lists built templates apart from snapshots', async () => {
    const catalog = new Catalog(store);
    await catalog.publish(publication('built', ['default']));
    await catalog.publish(publication('taken', ['default'], 'a'.repeat(20)));
    const names = async (kind) => (await catalog.list(kind, { limit: 10 })).templates.map(({ name }) => name);
    expect([await names('built'), await names('snapshots')]).toEqual([['built'], ['taken']]);
    expect(await names({ sandboxId: 'b'.repeat(20) })).toEqual([]);
  });

  test('refuses a record of a newer format, and leaves it as it is', async () => {
    const key = keys.template(templateIdOf('app'));
    await store.put(key, '{"format":99}');
    await expect(new Catalog(store).publish(publication('app', ['default']))).rejects.toThrow('newer aenv');
    expect(String((await store.get(key)).body)).toBe('{"format":99}');
  });
});
