import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import express from 'express';
import { expect, onTestFinished, test } from 'vitest';
import { BuildService } from '../../api/templates/builds.ts';
import { templateRoutes } from '../../api/templates/routes.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { catalogServices, openRouter } from '../support/one-team.ts';

test("a template's builds are listed by status and tag, in pages", async () => {
  const root = mkdtempSync(join(tmpdir(), 'aenv-store-'));
  const store = new DirectoryStore(root);
  const builds = new BuildService({ store });
  const server = express()
    .use(openRouter(templateRoutes({ ...catalogServices(new Catalog(store)), builds })))
    .listen(0, '127.0.0.1');
  onTestFinished(() => {
    server.close().closeAllConnections();
    rmSync(root, { recursive: true });
  });
  await once(server, 'listening');
  const get = (path) => fetch(`http://127.0.0.1:${server.address().port}/templates/app${path}`);
  const tagsOf = async (answer) => (await answer.json()).flatMap(({ tags }) => tags);

  for (const tag of ['a', 'b', 'c']) {
    const size = { cpuCount: 1, memoryMiB: 128 };
    const { id } = await builds.request({ templateId: templateIdOf('app'), name: 'app', tags: [tag], size });
    if (tag === 'b') await builds.fail(id, { kind: 'failed', message: 'It failed.' });
  }
  expect((await (await get('')).json()).builds).toHaveLength(3);
  expect(await tagsOf(await get('/builds?tags=a,b&statuses=error,ready'))).toEqual(['b']);

  const first = await get('/builds?statuses=waiting&limit=1');
  const second = await get(`/builds?statuses=waiting&limit=1&nextToken=${first.headers.get('x-next-token')}`);
  expect([await tagsOf(first), await tagsOf(second)].sort()).toEqual([['a'], ['c']]);
  expect(second.headers.has('x-next-token')).toBe(false);
});
