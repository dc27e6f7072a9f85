// What a look-up and a page of the list read, in catalogs of 100 and of 100,000 templates.
import { once } from 'node:events';
import { linkSync, mkdirSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { dirname, join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';
import { createS3Client } from '../../store/s3-client.ts';
import { S3Store } from '../../store/s3-store.ts';
import { S3_LOGIN } from '../support/s3.ts';
import { folderWith } from '../support/setup.ts';
import { sized } from '../support/size.ts';
import { someBuild } from './store-contract.ts';

const reads = vi.hoisted(() => ({ objects: 0, listings: 0, entries: 0 }));

vi.mock('node:fs/promises', async (original) => {
  const fs = await original();
  const readFile = (...args) => (reads.objects++, fs.readFile(...args));
  async function readdir(...args) {
    const entries = await fs.readdir(...args);
    reads.listings++;
    reads.entries += entries.length;
    return entries;
  }
  return { ...fs, readFile, readdir };
});

const PAGE = 20;
const LARGE = sized(10_000, 100_000);
const build = someBuild();
const names = new Map(Array.from({ length: LARGE }, (_, n) => [templateIdOf(`app-${n}`), `app-${n}`]));
const idsOf = (count) => [...names.keys()].slice(0, count).sort();
const indexKeyOf = (id) => keys.indexEntry(keys.builtIndex(), id);

function recordOf(id) {
  const { createdAt } = build;
  const tags = [{ tag: 'default', build }];
  return JSON.stringify({
    format: 1,
    id,
    name: names.get(id),
    public: false,
    createdAt,
    updatedAt: createdAt,
    buildCount: 1,
    tags,
  });
}

/** Links are the cheapest files. Only the records that the measured calls have reason to read are real ones. */
async function directoryOf(ids) {
  const root = await folderWith();
  const middle = ids.length / 2;
  const real = new Set([templateIdOf('app-7'), ...ids.slice(0, PAGE + 1), ...ids.slice(middle, middle + PAGE + 2)]);
  ids.forEach((id, at) => {
    const [entry, record] = [join(root, indexKeyOf(id)), join(root, keys.template(id))];
    if (id.slice(0, 2) !== ids[at - 1]?.slice(0, 2)) {
      for (const path of [entry, record]) mkdirSync(dirname(path), { recursive: true });
    }
    const empty = join(root, `empty-${Math.floor(at / 10_000)}`);
    if (at % 10_000 === 0) writeFileSync(empty, '');
    linkSync(empty, entry);
    if (real.has(id)) writeFileSync(record, recordOf(id));
    else linkSync(empty, record);
  });
  return new DirectoryStore(root);
}

/** Filling a real server would take minutes, so this one makes up S3's answers to reads and listings. */
async function bucketOf(ids) {
  const index = ids.map(indexKeyOf);
  const server = createServer((req, res) => {
    const { pathname, searchParams: query } = new URL(req.url, 'http://localhost');
    if (!query.has('list-type')) {
      reads.objects++;
      return res.end(recordOf(/(\w+)\.json$/.exec(pathname)[1]));
    }
    const after = query.get('continuation-token') ?? query.get('start-after') ?? '';
    const rest = index.filter((key) => key.startsWith(query.get('prefix')) && key > after);
    const page = rest.slice(0, Number(query.get('max-keys') ?? 1000));
    reads.listings++;
    reads.entries += page.length;
    const more = `<IsTruncated>${rest.length > page.length}</IsTruncated><NextContinuationToken>${page.at(-1)}</NextContinuationToken>`;
    const contents = page.map((key) => `<Contents><Key>${key}</Key></Contents>`).join('');
    res.end(`<ListBucketResult>${more}${contents}</ListBucketResult>`);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  for (const [name, value] of Object.entries(S3_LOGIN)) vi.stubEnv(name, value);
  const client = await createS3Client({ endpoint: `http://127.0.0.1:${server.address().port}` });
  return new S3Store(client, { bucket: 'bucket', prefix: '' });
}

async function costsOf(storeOf, count) {
  const ids = idsOf(count);
  const catalog = new Catalog(await storeOf(ids));
  async function costOf(call, expected) {
    Object.assign(reads, { objects: 0, listings: 0, entries: 0 });
    expect(await call()).toMatchObject(expected);
    return { ...reads };
  }
  const pageFrom = (at) =>
    costOf(() => catalog.list('built', { limit: PAGE, after: ids[at - 1] }), {
      templates: ids.slice(at, at + PAGE).map((id) => ({ id })),
    });
  return {
    lookUp: await costOf(() => catalog.find('app-7'), { name: 'app-7' }),
    pages: [await pageFrom(0), await pageFrom(count / 2 + 1)],
  };
}

test.each([
  // The index's 1,296 folders, and the one or two of them that hold the page.
  ['a directory', directoryOf, 1296 + 3 * 100],
  ['S3', bucketOf, 128],
])(
  `in %s, ${LARGE} templates take no more operations than 100`,
  { tags: ['again'] },
  async (_, storeOf, maxEntries) => {
    const [small, large] = [await costsOf(storeOf, 100), await costsOf(storeOf, LARGE)];
    expect([small.lookUp, large.lookUp]).toEqual(Array(2).fill({ objects: 1, listings: 0, entries: 0 }));
    for (const [at, page] of large.pages.entries()) {
      expect(page.objects).toBe(small.pages[at].objects);
      expect(page.listings).toBeLessThanOrEqual(small.pages[at].listings);
      expect(page.entries).toBeGreaterThan(PAGE);
      expect(page.entries).toBeLessThanOrEqual(maxEntries);
    }
  },
);
