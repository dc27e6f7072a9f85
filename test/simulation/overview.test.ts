// The routes that the console needs beyond E2B's: figures, bulk changes, trees, pages of steps and failed uploads.
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { eventually } from '../support/server.ts';
import { times } from '../support/size.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { simulatedServer } from './harness/index.ts';

const HOUR = { timeoutMs: 3_600_000 };

let server;
beforeAll(async () => {
  server = await simulatedServer({ AENV_PERSIST_ATTEMPTS: 1, AENV_MAX_GUEST_MEMORY: '64GiB' });
});
afterAll(() => server?.destroy());

const get = async (caller, path) => (await caller.api('GET', path)).body;
const create = ({ options }, metadata, template = 'base') =>
  Sandbox.create(template, { ...options, ...HOUR, metadata });

async function allPages(caller, method, path) {
  const pages = [];
  for (let token = ''; token !== null;) {
    const { status, body, headers } = await caller.api(method, path + (token && `&nextToken=${token}`));
    expect(status, body?.message).toBe(200);
    pages.push(body);
    token = headers.get('x-next-token');
  }
  return pages;
}

test('a key learns what it is, and only the root key learns of other teams', async () => {
  const team = await addTeam(server, 'curious');
  const reader = await addKey(server, 'reader', { team: 'curious', readOnly: true });
  const teams = [{ teamID: team.id, name: 'curious' }];
  expect(await get(reader, '/whoami')).toEqual({
    key: 'reader',
    team: 'curious',
    teamID: team.id,
    isRoot: false,
    readOnly: true,
    seesHosts: false,
    teams,
  });
  expect(await get(server, '/whoami')).toMatchObject({ isRoot: true, teams: expect.arrayContaining(teams) });
});

test("a team's figures count its own starts, states and ends, and the root key's can count all", async () => {
  const [team, other] = [await addTeam(server, 'counted'), await addTeam(server, 'idle')];
  const [running, paused, killed, crashed] = await Promise.all(times(4, () => create(team)));
  await Promise.all([running.fork(), paused.pause(), killed.kill()]);
  await server.simulation.machines(crashed.sandboxId)[0].kill();
  const figures = {
    now: { running: 2, suspended: 0, paused: 1 },
    total: { started: 5, ended: { killed: 1, 'machine-failed': 1 }, latencyMs: { p50: expect.any(Number) } },
  };
  await expect.poll(() => get(team, '/stats')).toMatchObject(figures);
  expect(await get(server, '/stats?allTeams=true&range=7d')).toMatchObject(figures);
  await expect.poll(async () => (await get(team, '/stats?range=15m')).steps.at(-1).most).toEqual(figures.now);
  for (const caller of [other, server])
    expect(await get(caller, '/stats')).toMatchObject({ now: { running: 0, paused: 0 }, total: { started: 0 } });
  for (const path of ['/stats', '/failed-snapshots', '/v2/sandboxes/count'])
    expect((await other.api('GET', `${path}?allTeams=true`)).status).toBe(403);

  const { hosts, backlog } = await get(server, '/admin/stats');
  const { id, load } = await server.node();
  expect([hosts.map((host) => host.id), backlog.length]).toEqual([[id], 60]);
  const usedPct = 100 * (1 - load.disk.freeBytes / load.disk.totalBytes);
  expect(hosts[0].diskUsedPct.findLast((value) => value !== null)).toBeCloseTo(usedPct, -1);
});

test('all that match are counted, and then paused, resumed and killed in pages, but none that started later', async () => {
  const [team, other] = [await addTeam(server, 'bulk'), await addTeam(server, 'bystander')];
  await Promise.all([
    ...times(3, () => create(team, { run: 'a' })),
    create(team, { run: 'b' }),
    create(other, { run: 'a' }),
  ]);
  const { count, startedBefore } = await get(team, '/v2/sandboxes/count?metadata=run%3Da');
  expect(count).toBe(3);
  await create(team, { run: 'a' });
  const apply = async (action) =>
    (
      await allPages(team, 'POST', `/v2/sandboxes/${action}?metadata=run%3Da&limit=2&startedBefore=${startedBefore}`)
    ).map(({ doneCount, failures }) => [doneCount, ...failures.map(({ code }) => code)]);
  const countOf = async (caller, state) => (await get(caller, `/v2/sandboxes/count?state=${state}`)).count;

  expect([await apply('pause'), await countOf(team, 'paused')]).toEqual([[[2], [1]], 3]);
  await server.api('PATCH', '/admin/teams/bulk', { quotas: { maxSandboxes: 4 } });
  expect(await apply('resume')).toEqual([[2], [0, 429]]);
  expect(await apply('kill')).toEqual([[2], [1]]);
  expect([await countOf(team, 'ended'), await countOf(team, 'running'), await countOf(other, 'running')]).toEqual([
    3, 2, 1,
  ]);
  expect((await team.api('POST', '/v2/sandboxes/kill')).body.message).toMatch(/^startedBefore: /);
  expect((await team.api('POST', `/v2/sandboxes/pause?state=paused&startedBefore=${startedBefore}`)).status).toBe(400);
});

test('a tree has forks and what started from a checkpoint or a snapshot, also after their ends', async () => {
  const team = await addTeam(server, 'family');
  const root = await create(team, { 'aenv.checkpoints': 'true' });
  await root.files.write('/file', 'text');
  const [fork] = await root.fork();
  const branch = await create(team, {}, `${root.sandboxId}@1`);
  const { snapshotId } = await branch.createSnapshot();
  const leaf = await create(team, {}, snapshotId);
  await root.kill();

  const pages = await allPages(team, 'GET', `/sandboxes/${root.sandboxId}/tree?limit=1`);
  expect(pages.map(({ children }) => children)).toMatchObject([
    [{ sandboxID: fork.sandboxId, via: 'fork', hasChildren: false }],
    [{ sandboxID: branch.sandboxId, via: 'checkpoint', step: 1, hasChildren: true }],
  ]);
  expect(await get(team, `/sandboxes/${leaf.sandboxId}/tree`)).toMatchObject({
    ancestors: [{ sandboxID: root.sandboxId, via: 'template', endReason: 'killed' }, { sandboxID: branch.sandboxId }],
    sandbox: { via: 'snapshot', state: 'running' },
    children: [],
  });
  expect(await get(team, `/sandboxes/${root.sandboxId}/summary`)).toMatchObject({
    state: 'ended',
    checkpoints: 'kept',
  });
  await expect
    .poll(() => get(team, `/templates/${snapshotId.split(':')[0]}/versions`))
    .toMatchObject([
      { tag: 'default', sandboxID: branch.sandboxId, durability: 'durable', storedBytes: expect.any(Number) },
    ]);
});

test("among all teams, a template's name means each team's, and with a team before it that team's alone", async () => {
  const started = [];
  for (const team of [await addTeam(server, 'left'), await addTeam(server, 'right')]) {
    await (await create(team)).createSnapshot({ name: 'shared-name' });
    started.push((await create(team, {}, 'shared-name')).sandboxId);
  }
  const listed = async (template) =>
    (await get(server, `/v2/sandboxes?allTeams=true&order=asc&template=${template}`)).map(({ sandboxID }) => sandboxID);
  expect([await listed('shared-name'), await listed('right/shared-name')]).toEqual([started, [started[1]]]);
});

test('steps come in either order, and all of them or only those that failed', async () => {
  const sandbox = await Sandbox.create(HOUR);
  const numbers = async (query) =>
    (await allPages(server, 'GET', `/sandboxes/${sandbox.sandboxId}/steps?${query}`)).map(({ steps }) =>
      steps.map(({ number }) => number),
    );
  expect(await numbers('order=desc')).toEqual([[]]);
  for (const code of [1, 0, 2, 3, 0]) await sandbox.commands.run(`exit ${code}`).catch(() => undefined);
  expect(await numbers('order=desc&limit=2')).toEqual([[5, 4], [3, 2], [1]]);
  expect(await numbers('order=desc&limit=2&failed=true')).toEqual([[4, 3], [1]]);
  expect(await numbers('limit=2&failed=true')).toEqual([[1, 3], [4]]);
  expect(await numbers('limit=5')).toEqual([[1, 2, 3, 4, 5]]);
});

test('a failed upload is listed for its team alone, until a retry', async () => {
  const [team, other] = [await addTeam(server, 'unlucky'), await addTeam(server, 'lucky')];
  const sandbox = await create(team);
  onTestFinished(() => server.steps.reset());
  server.steps.fail('blocks.compress', { every: true });
  await sandbox.pause();
  const failure = await eventually(async () => (await get(team, '/failed-snapshots'))[0]);
  expect(failure).toMatchObject({ sandboxID: sandbox.sandboxId, error: expect.stringContaining('made to fail') });
  expect(await get(other, '/failed-snapshots')).toEqual([]);
  expect(await get(server, '/failed-snapshots?allTeams=true')).toContainEqual(failure);
  const retry = (caller) => caller.api('POST', `/snapshots/${failure.snapshotID}/retry`);
  expect((await retry(other)).status).toBe(404);

  server.steps.reset();
  expect((await retry(team)).status).toBe(202);
  await expect.poll(() => get(team, `/sandboxes/${sandbox.sandboxId}`)).toMatchObject({ durability: 'durable' });
  await expect.poll(() => get(team, '/failed-snapshots')).toEqual([]);
});
