// Each team's stored bytes. Garbage collection runs only when a test asks for a pass, and deletes nothing.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { eventually } from '../support/server.ts';
import { addTeam } from '../support/teams.ts';
import { simulatedServer } from './harness/index.ts';

/** Of each file. Simulated layers are not compressed, and all else in them is far smaller. */
const SIZE = 100 * 1024;
const YEARS = 10 * 365 * 86_400;
const SLOW = { tags: ['full'] };

let server;
beforeAll(async () => {
  server = await simulatedServer({ AENV_GC_INTERVAL_SECONDS: YEARS });
});
afterAll(() => server?.destroy());

/** It measures nothing itself, unless the database is new. */
const bytesOf = async ({ name }) =>
  (await server.api('GET', '/admin/teams')).body.find((team) => team.name === name).use.storedBytes;
const filesOf = async (team) => Math.round((await bytesOf(team)) / SIZE);
const untilFiles = (team, count) => eventually(async () => (await filesOf(team)) === count);

async function pass() {
  const schedule = server.temporal.schedule.getHandle('aenv-gc');
  // Passes that start within one second have the same workflow id.
  const runs = async () => (await schedule.describe()).info.recentActions.map(({ action }) => action.workflow);
  const before = (await runs()).map((run) => run.firstExecutionRunId);
  await schedule.trigger('BUFFER_ALL');
  const run = await eventually(async () => (await runs()).find((each) => !before.includes(each.firstExecutionRunId)));
  await server.temporal.workflow.getHandle(run.workflowId, run.firstExecutionRunId).result();
}

async function withFile({ options }, { template = 'base', ...more } = {}) {
  const sandbox = await Sandbox.create(template, { ...options, timeoutMs: 600_000, ...more });
  await sandbox.files.write(sandbox.sandboxId, 'x'.repeat(SIZE));
  return sandbox;
}

async function snapshotOf(team, sandbox, name) {
  expect(await team.api('POST', `/sandboxes/${sandbox.sandboxId}/snapshots`, { name })).toMatchObject({ status: 201 });
  await eventually(async () => (await team.api('GET', `/snapshots/${name}`)).body.durability === 'durable');
}

test('snapshots and pauses count at once, each layer once, and a pass takes off what was deleted', async () => {
  const team = await addTeam(server, 'counted');
  const sandbox = await withFile(team);
  await pass();
  expect(await bytesOf(team)).toBe(0);

  await snapshotOf(team, sandbox, 'first');
  await snapshotOf(team, sandbox, 'again');
  await untilFiles(team, 1);
  const child = await withFile(team, { template: 'first' });
  await child.pause();
  await untilFiles(team, 2);
  const added = await bytesOf(team);
  await pass();
  expect(await bytesOf(team)).toBe(added);

  await sandbox.kill();
  for (const name of ['first', 'again']) await team.api('DELETE', `/snapshots/${name}`);
  await pass();
  expect(await filesOf(team)).toBe(2);
  await child.kill();
  await eventually(async () => (await pass(), (await bytesOf(team)) === 0));
  expect(await bytesOf({ name: 'default' })).toBe(0);
});

test('a team at its quota is refused with no pass, and let in again once it has deleted something', async () => {
  const team = await addTeam(server, 'limited', { quotas: { maxStoredBytes: 1.5 * SIZE } });
  const [first, second] = [await withFile(team), await withFile(team)];
  await snapshotOf(team, first, 'first');
  await snapshotOf(team, second, 'second');

  const fork = () => team.api('POST', `/sandboxes/${first.sandboxId}/fork`, {});
  const refusal = await eventually(async () => {
    const answer = await fork();
    return answer.status === 429 && answer;
  });
  expect(refusal.body.message).toMatch(
    /^Team limited may store 150 KiB \(max-stored\), and has 20\d(\.\d)? KiB\. Delete/,
  );
  expect((await team.api('POST', `/sandboxes/${first.sandboxId}/pause`)).status).toBe(429);

  expect((await team.api('DELETE', '/snapshots/second')).status).toBe(204);
  await eventually(async () => (await fork()).status !== 429);
  expect(await filesOf(team)).toBe(1);
});

test('checkpoints count against the quota with no pass, until their sandbox ends', SLOW, async () => {
  const team = await addTeam(server, 'stepping', { quotas: { maxStoredBytes: 0.5 * SIZE } });
  const metadata = { 'aenv.checkpoints': 'true' };
  const sandbox = await withFile(team, { metadata });
  async function create() {
    const { status, body } = await team.api('POST', '/v2/sandboxes', { templateID: 'base', metadata });
    if (status === 201) await team.api('DELETE', `/sandboxes/${body.sandboxID}`);
    return status;
  }
  await eventually(async () => (await create()) === 429);
  await pass();
  expect(await filesOf(team)).toBe(1);
  await sandbox.kill();
  await eventually(async () => (await create()) === 201);
});

test('the first team to publish a layer pays for it, and a new database is filled again', SLOW, async () => {
  const [author, reader] = [await addTeam(server, 'author'), await addTeam(server, 'reader')];
  async function publish(team, name, options) {
    const sandbox = await withFile(team, options);
    await snapshotOf(team, sandbox, name);
    await sandbox.kill();
    expect(await team.api('PATCH', `/v2/templates/${name}`, { public: true })).toMatchObject({ status: 200 });
  }
  const files = () => Promise.all([author, reader].map(filesOf));
  await publish(author, 'original');
  await publish(reader, 'derived', { template: 'author/original' });
  expect(await files()).toEqual([1, 1]);
  await pass();
  const measured = await Promise.all([author, reader].map(bytesOf));
  expect(await files()).toEqual([1, 1]);

  await server.stop();
  rmSync(join(server.home, 'db'), { recursive: true });
  await server.start();
  await untilFiles(reader, 1);
  await untilFiles(author, 1);
  expect(await Promise.all([author, reader].map(bytesOf))).toEqual(measured);

  await author.api('DELETE', '/templates/original');
  await pass();
  expect(await files()).toEqual([0, 2]);
});
