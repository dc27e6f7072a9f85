// Which volumes a create may mount, and where such a sandbox may run.
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { addTeam } from '../support/teams.ts';
import { simulatedFleet } from './harness/index.ts';

let fleet, api, serving;
beforeAll(async () => {
  fleet = await simulatedFleet({ apiServers: 1, hosts: 1 });
  api = (...call) => fleet.apiServers[0].api(...call);
});
afterAll(() => fleet?.destroy());

const create = (volumeMounts, templateID = 'base', call = api) =>
  call('POST', '/v2/sandboxes', { templateID, volumeMounts });
const mountedIn = (id, path) => fleet.simulation.machines(id)[0].guest.read(`/dev/shm/.mounts${path}`);

test('a fleet without the folder refuses a mount, and names the setting', async () => {
  expect((await create([{ name: 'a', path: '/a' }])).body.message).toContain('AENV_VOLUMES_DIR');
});

test('a sandbox with a mount, and its forks, run only on a host that serves volumes', async () => {
  serving = await fleet.addHost({ AENV_VOLUMES_DIR: join(fleet.folder, 'volumes') });
  await api('GET', '/nodes');
  const { volumeID } = (await api('POST', '/volumes', { name: 'a' })).body;
  const mounts = [{ name: 'a', path: '/a', readOnly: true }];
  const made = [];
  for (let count = 0; count < 4; count++) made.push((await create(mounts)).body);
  made.push(
    ...(await api('POST', `/sandboxes/${made[0].sandboxID}/fork`, { count: 2 })).body.map(({ sandbox }) => sandbox),
  );
  for (const { sandboxID, clientID } of made)
    expect([clientID, mountedIn(sandboxID, '/a')]).toEqual([serving.name, volumeID]);
  expect((await api('GET', '/v2/sandboxes')).body).toMatchObject(made.map(() => ({ volumeMounts: mounts })));
});

test('a start from a snapshot keeps the mounts that it asks for again, also inside one that changes', async () => {
  const { volumeID } = (await api('POST', '/volumes', { name: 'b' })).body;
  const [outer, inner, gone] = [
    { name: 'a', path: '/a' },
    { name: 'b', path: '/a/b' },
    { name: 'b', path: '/gone' },
  ];
  const { sandboxID } = (await create([inner, outer, gone])).body;
  const { snapshotID } = (await api('POST', `/sandboxes/${sandboxID}/snapshots`, {})).body;
  const { sandboxID: id } = (await create([inner, { ...outer, name: 'b' }], snapshotID)).body;
  expect(['/a', '/a/b', '/gone'].map((path) => mountedIn(id, path))).toEqual([volumeID, volumeID, undefined]);
  const { memory } = fleet.simulation.machines(id)[0].guest;
  expect(
    memory
      .filter(([path]) => path.includes('.mounts'))
      .slice(-2)
      .map(([path]) => path.split('.mounts')[1]),
  ).toEqual(['/a', '/a/b']);
});

test("one refusal lists every wrong mount, and another team's volume is as one that does not exist", async () => {
  const paths = ['', 'a', '/a/', '/a/../b', '/', '/dev/x', '/a\n', '/ok', '/ok'];
  const { status, body } = await create([...paths.map((path) => ({ name: 'a', path })), { name: 'none', path: '/n' }]);
  const wrong = [...[0, 1, 2, 3, 4, 5, 6, 8].map((index) => `volumeMounts.${index}.path`), 'volumeMounts.9.name'];
  expect([status, body.message.match(/volumeMounts\.\d\.\w+/g)]).toEqual([400, wrong]);
  expect((await create([{ name: 'a', path: '/a', read_only: true }])).status).toBe(400);

  const other = await addTeam(fleet.apiServers[0], 'other');
  const refusals = await Promise.all(['a', 'z'].map((name) => create([{ name, path: '/v' }], 'base', other.api)));
  expect(refusals.map(({ body }) => body.message)).toEqual(
    ['a', 'z'].map((name) => `volumeMounts.0.name: volume '${name}' was not found`),
  );
});
