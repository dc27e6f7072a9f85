// The names that `aenv pull` gives, through the real routes and store. A test ends each build in the workflow's place.
import { asyncLocalStorage } from '@temporalio/activity';
import express from 'express';
import { expect, onTestFinished, test, vi } from 'vitest';
import { createBuildRecordActivities } from '../../activities/build-records.ts';
import { buildRoutes } from '../../api/templates/build-routes.ts';
import { BuildService } from '../../api/templates/builds.ts';
import { Api } from '../../cli/client/api.ts';
import { note, print } from '../../cli/client/output.ts';
import { pull } from '../../cli/client/pull.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { listen } from '../support/image-server.ts';
import { catalogServices, openRouter } from '../support/one-team.ts';
import { folderWith } from '../support/setup.ts';

vi.mock('../../cli/client/output.ts');

const resources = { cpuCount: 1, memoryMiB: 512, diskMiB: 1024 };
const product = { snapshot: { id: 'snapshot', host: 'host' }, resources };

async function server() {
  vi.stubEnv('DOCKER_CONFIG', await folderWith());
  onTestFinished(() => void vi.unstubAllEnvs());
  const store = new DirectoryStore(await folderWith());
  const secret = new ClusterSecret('s'.repeat(64));
  const catalog = new Catalog(store);
  const builds = new BuildService({ store, secret, storage: { requireRoom: async () => undefined } });
  const open = [];
  /** Each build's image, as that was spelt. */
  const images = new Map();
  builds.start = async ({ id }, work) => {
    await builds.records.savePlan(id, { ...work, size: resources, uploads: {} });
    open.push(id);
    images.set(id, work.stages[0].from.image);
  };
  const routes = buildRoutes({ ...catalogServices(catalog), builds, secret });
  const { host } = await listen(express().use(express.json(), openRouter(routes)));
  const api = new Api({ url: `http://${host}`, apiKey: 'key' });
  const { endBuild } = createBuildRecordActivities({ builds: builds.records, catalog, secret });

  const begin = (image, options) => pull(api, image, { ...options, detach: true });
  async function end() {
    for (const buildId of open.splice(0)) {
      await asyncLocalStorage.run({ heartbeat() {} }, () => endBuild({ buildId, outcome: { product } }));
    }
  }
  async function imageOf(name) {
    const found = await catalog.resolve(parseTemplateReference(name));
    return found && (images.get(found.build.id) ?? 'old');
  }
  return {
    catalog,
    begin,
    end,
    fail: () => builds.fail(open.pop(), { kind: 'not-found', message: 'No such image.' }),
    /** Returns what it prints. */
    pull: (...call) =>
      begin(...call)
        .then(end)
        .then(() => print.mock.lastCall[0]),
    imagesOf: (...names) => Promise.all(names.map(imageOf)),
  };
}

test('two tags of an image both stay, and only the first moves the bare name', async () => {
  const { pull, imagesOf } = await server();
  const printed = [await pull('swe/task:v1'), await pull('swe/task:V2')];
  expect(note).toHaveBeenLastCalledWith(expect.stringContaining('watch task:v2'));
  expect(await imagesOf('task', 'task:v1', 'task:v2')).toEqual(['swe/task:v1', 'swe/task:v1', 'swe/task:V2']);
  expect(printed).toEqual([templateIdOf('task'), `${templateIdOf('task')}:v2`]);

  const [first, second] = ['docker.io/swe/task:v1', 'docker.io/swe/task:V2'];
  expect([await pull(first), await pull(second)]).toEqual(printed);
  expect(await imagesOf('task', 'task:v1', 'task:v2')).toEqual([first, first, second]);
});

test('images whose names end alike all stay, and keep their names', async () => {
  const { catalog, pull, imagesOf } = await server();
  const images = ['a/task', 'b/task', 'other.test/b/task', 'other.test/task'];
  const printed = [];
  for (const image of images) printed.push(await pull(image));
  expect(await imagesOf(...printed)).toEqual(images);
  expect(await imagesOf('task', 'b/task')).toEqual(['a/task', 'b/task']);

  await catalog.delete(await catalog.find('task'));
  await pull('b/task:latest');
  expect(await imagesOf('task', 'b/task')).toEqual([undefined, 'b/task:latest']);
});

test('pulls at one time each print a name of their own image', async () => {
  const { begin, end, imagesOf } = await server();
  const digests = ['a', 'b'].map((digit) => `a/task@sha256:${digit.repeat(64)}`);
  const images = ['a/task', 'b/task', 'c/task', 'a/task:1', 'b/task:1', 'a/task:2', 'a/task:default', ...digests];
  print.mockClear();
  await Promise.all(images.map((image) => begin(image)));
  await end();
  expect((await imagesOf(...print.mock.calls.flat())).sort()).toEqual(images.sort());
});

test('a pull that failed holds no name', async () => {
  const { begin, fail, pull, imagesOf } = await server();
  await begin('typo/task');
  await fail();
  await pull('swe/task');
  expect(await imagesOf('task')).toEqual(['swe/task']);
});

test('a template of unknown source, as the last release stored them, moves only with --name', async () => {
  const { catalog, pull, imagesOf } = await server();
  const build = { id: crypto.randomUUID(), ...product, createdAt: new Date(0).toISOString() };
  await catalog.publish({ templateId: templateIdOf('task'), name: 'task', tags: ['default'], build });
  await pull('swe/task:v1');
  expect(await imagesOf('task', 'task:v1')).toEqual(['old', 'swe/task:v1']);

  await pull('swe/task:v1', { name: 'task' });
  expect(await imagesOf('task')).toEqual(['swe/task:v1']);
  await pull('docker.io/swe/task:v1');
  expect(await imagesOf('task')).toEqual(['docker.io/swe/task:v1']);
});
