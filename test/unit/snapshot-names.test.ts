import { randomUUID } from 'node:crypto';
import { expect, test } from 'vitest';
import { snapshotRoutes } from '../../api/routes/snapshots.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { randomId } from '../../domain/ids.ts';
import { Catalog } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { CALLER, catalogServices } from '../support/one-team.ts';
import { folderWith } from '../support/setup.ts';

test("a snapshot's id leads to that snapshot, also if its name is the id of an earlier one", async () => {
  const catalog = new Catalog(new DirectoryStore(await folderWith()));
  const sandboxId = randomId();
  let taken = 0;
  const sandboxes = {
    send(_id, _update, { templateId, name, tag, buildId }) {
      const snapshot = { id: `${sandboxId}-${++taken}`, host: 'host' };
      const resources = { cpuCount: 1, memoryMiB: 128, diskMiB: 64 };
      const build = { id: buildId, snapshot, resources, sandboxId, createdAt: new Date().toISOString() };
      return catalog.publish({ templateId, name, tags: [tag], build });
    },
  };
  const services = { ...catalogServices(catalog), sandboxes, database: { ping() {} }, storage: { requireRoom() {} } };
  const route = snapshotRoutes(services).find(({ path }) => path === '/sandboxes/{id}/snapshots');

  async function take(name) {
    let snapshotID;
    const res = { locals: {}, status: () => res, json: (answer) => ({ snapshotID } = answer) };
    await route.serve({ params: { id: sandboxId }, body: { name } }, res, async () => CALLER);
    const found = await services.catalogOf(CALLER).resolve(parseTemplateReference(snapshotID));
    expect(found?.build.snapshot.id).toBe(`${sandboxId}-${taken}`);
    return snapshotID;
  }

  const unnamed = await take();
  expect(await take(unnamed)).toBe(unnamed);
  await take(unnamed.replace(':default', ':second'));
  expect(await take('work')).toBe('default/work:default');
  expect(await take('default/work:next')).toBe('default/work:next');

  const templateId = randomId();
  await sandboxes.send('', '', {
    templateId,
    name: 'docker.io/library/python:3.12',
    tag: 'default',
    buildId: randomUUID(),
  });
  await expect(take(templateId)).rejects.toThrow('stands for the image docker.io/library/python:3.12');
});
