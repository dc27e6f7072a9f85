// What looking images up costs at a real registry. test/e2e/templates/images.ts has the same with Temporal and machines.
import { randomUUID } from 'node:crypto';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { createRegistryActivities } from '../../../activities/images.ts';
import { ImageTemplates, LOOK_UP_TTL_MS } from '../../../api/templates/images.ts';
import { formatImageReference } from '../../../domain/images/reference.ts';
import { ClusterSecret } from '../../../domain/secrets.ts';
import { Images } from '../../../host/builds/images.ts';
import { DirectoryStore } from '../../../store/directory-store.ts';
import { Pullers } from '../../../store/pullers.ts';
import { listen, serveImage, sources } from '../../support/image-server.ts';
import { file, image, index, layer } from '../../support/images.ts';
import { CALLER, catalogServices } from '../../support/one-team.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../support/registry.ts';
import { folderWith } from '../../support/setup.ts';

const [one, two] = ['one', 'two'].map((text) => image([layer([file('version', text)])]));
const size = { cpuCount: 1, memoryMiB: 256 };

let open, guarded;
beforeAll(async () => void ([open, guarded] = await Promise.all([startRegistry(), startRegistry({ auth: 'basic' })])));
afterAll(() => Promise.all([open?.stop(), guarded?.stop()]));

const pullsOf = ({ manifestRequests }, repository) =>
  manifestRequests.filter((request) => request.startsWith(`GET ${repository} `)).length;

/** An API server whose every workflow runs on another worker, which has seen nothing yet. All its templates exist. */
async function apiServer() {
  vi.useFakeTimers({ toFake: ['performance'] });
  // The cache takes the time 0 for none.
  vi.advanceTimersByTime(1);
  onTestFinished(() => void vi.useRealTimers());
  const secret = new ClusterSecret('s'.repeat(64));
  const store = new DirectoryStore(await folderWith());
  const execute = vi.fn((_, { args }) => {
    const sourceOf = sources();
    const registry = {
      for: () => ({ source: (reference, login) => sourceOf(formatImageReference(reference), login) }),
    };
    return createRegistryActivities(
      new Images({ registry, pullers: new Pullers(store), secret }),
      (work) => work,
    ).inspectImage(...args);
  });
  const client = { withDeadline: (_, call) => call(), workflow: { execute } };
  const find = async (id) => ({ id, tags: [{ tag: 'default', build: {} }] });
  const visible = catalogServices({ find }).catalogOf(CALLER);
  const images = new ImageTemplates({ client, secret, store });
  return {
    images,
    execute,
    create: async (name) => (await images.ofImage(visible, name, size, [])).template.id,
    wait: () => vi.advanceTimersByTime(LOOK_UP_TTL_MS + 1),
  };
}

test.each([
  ['a manifest', one, 1],
  ['an index', index([one]), 2], // Docker Hub counts the two as one pull.
])('1,000 creates by the tag of %s cost one pull, and a moved tag is followed', async (_, root, gets) => {
  const repository = randomUUID();
  const name = await open.push(`${repository}:1`, root);
  const { create, execute, wait } = await apiServer();
  const templates = [];
  for (let period = 0; period < 5; period++, wait()) {
    templates.push(...(await Promise.all(Array.from({ length: 100 }, () => create(name)))));
    for (let count = 0; count < 100; count++) templates.push(await create(name));
  }
  expect([new Set(templates).size, pullsOf(open, repository), execute.mock.calls.length]).toEqual([1, gets, 5]);

  await open.push(`${repository}:1`, two);
  expect(await create(name)).not.toBe(templates[0]);
  expect(pullsOf(open, repository)).toBe(gets + 1);
});

test("a look-up with one caller's login lets no other caller in", async () => {
  const name = await guarded.push('private:1', one);
  const { images, create } = await apiServer();
  const { image: pinned } = await images.inspect({}, name, REGISTRY_LOGIN);
  const sourceOf = sources();
  for (const reference of [name, pinned]) {
    await sourceOf(reference, REGISTRY_LOGIN).resolve();
    await expect(create(reference)).rejects.toThrow('give credentials');
    await expect(sourceOf(reference).resolve()).rejects.toThrow('give credentials');
    await expect(sourceOf(reference, { ...REGISTRY_LOGIN, password: 'x' }).resolve()).rejects.toThrow('refused');
  }
});

test("a worker's builds do not pull a manifest that it has, and see a moved tag at once", async () => {
  const name = await open.push('built:1', index([one]));
  const sourceOf = sources();
  for (const reference of [name, name, `${name}@${one.digest}`]) {
    expect((await sourceOf(reference).resolve()).digest).toBe(one.digest);
  }
  expect(pullsOf(open, 'built')).toBe(2);
  await open.push('built:1', two);
  expect((await sourceOf(name).resolve()).digest).toBe(two.digest);
});

test.each([
  ['refuses HEAD', (res) => res.writeHead(405).end()],
  ['gives no digest', (res) => res.end()],
])('a moved tag is followed at a registry that %s', async (_, answerHead) => {
  let root = one;
  const { host } = await listen((req, res) => (req.method === 'HEAD' ? answerHead(res) : serveImage(root, req, res)));
  const { create, wait } = await apiServer();
  const source = sources()(`${host}/app`);
  const [before] = await Promise.all([create(`${host}/app`), source.resolve()]);
  root = two;
  wait();
  expect(await create(`${host}/app`)).not.toBe(before);
  expect((await source.resolve()).digest).toBe(two.digest);
});
