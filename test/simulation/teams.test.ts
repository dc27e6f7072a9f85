// Managing teams with the CLI, and what the root key can do in them.
import { globSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { AENV } from '../support/server.ts';
import { addTeam } from '../support/teams.ts';
import { simulatedServer } from './harness/index.ts';

let server;
beforeAll(async () => {
  server = await simulatedServer({ AENV_WEBHOOK_ALLOWED_RANGES: '127.0.0.2/32' });
});
afterAll(() => server?.destroy());

const aenv = async (args, env) =>
  (await execa(process.execPath, [AENV, ...args], { env: { HOME: server.home, ...env } })).stdout;
const idsIn = (json) => JSON.parse(json).map(({ sandboxID }) => sandboxID);

test("the root key lists default's sandboxes unless it asks for more, and what it makes of a team's is that team's", async () => {
  await aenv(['team', 'add', 'red', '--max-sandboxes', '3', '--max-stored', '2GiB', '--host-logins']);
  const apiKey = await aenv(['key', 'add', 'red-ci', '--team', 'red']);
  const [theirs, ours] = [await Sandbox.create({ apiKey }), await Sandbox.create()];
  expect(idsIn(await aenv(['ls']))).toEqual([ours.sandboxId]);
  expect(idsIn(await aenv(['ls'], { AENV_TEAM: 'red' }))).toEqual([theirs.sandboxId]);
  expect(await aenv(['ls', '--all-teams', '-o', 'table'])).toMatch(
    new RegExp(`${ours.sandboxId} +default .*\\n${theirs.sandboxId} +red `),
  );
  expect(await aenv(['team', 'ls', '-o', 'table'])).toMatch(/^red +1 of 3 .* of 2 GiB .* public, host logins$/m);

  expect((await server.api('GET', `/sandboxes/${ours.sandboxId}`, undefined, { 'x-team-id': 'red' })).status).toBe(404);
  await Sandbox.createSnapshot(theirs.sandboxId, { name: 'evidence' });
  const names = async (options) =>
    (await Sandbox.listSnapshots(options).nextItems()).map(({ snapshotId }) => snapshotId);
  expect([await names({ apiKey }), await names({})]).toEqual([['red/evidence:default'], []]);
});

test('a team is removed only once it has no data, and a new one of its name inherits nothing', async () => {
  const team = await addTeam(server, 'blue');
  const sandbox = await Sandbox.create(team.options);
  await sandbox.createSnapshot({ name: 'kept' });
  await sandbox.pause();
  await team.api('POST', '/secrets', { name: 'model', value: 'value' });
  const events = ['sandbox.lifecycle.created'];
  await team.api('POST', '/events/webhooks', {
    name: 'hook',
    url: 'http://127.0.0.2:1',
    events,
    signatureSecret: 'x'.repeat(32),
  });
  const stored = () => globSync(join(server.home, `store/{secrets,webhooks}/**/${team.id}.json`));
  expect(stored()).toHaveLength(2);

  await expect(aenv(['team', 'rm', 'blue'])).rejects.toThrow(/still has sandboxes .*, snapshots/);
  await aenv(['team', 'kill', 'blue']);
  await aenv(['snapshot', 'rm', 'kept'], { AENV_TEAM: 'blue' });
  await aenv(['team', 'rm', 'blue']);
  expect([(await team.api('GET', '/teams')).status, stored()]).toEqual([401, []]);
  const steps = `/sandboxes/${sandbox.sandboxId}/steps`;
  const heir = await addTeam(server, 'blue');
  expect([(await server.api('GET', steps)).status, (await heir.api('GET', steps)).status]).toEqual([200, 404]);
  await expect(aenv(['team', 'rm', 'default'])).rejects.toThrow('cannot be removed');
  await expect(aenv(['key', 'add', 'lost', '--team', 'green'])).rejects.toThrow('Team green was not found');
});

test('a team whose sandbox is still starting is not removed, and keeps its quotas', async () => {
  const team = await addTeam(server, 'busy', { quotas: { maxBuilds: 2 } });
  const start = server.steps.hold('agent.initialize', { every: true });
  const creating = Sandbox.create(team.options);
  await start.reached;
  await expect(aenv(['team', 'rm', 'busy'])).rejects.toThrow('still has sandboxes');
  start.release();
  await creating;
  expect((await server.api('GET', '/admin/teams')).body.at(-1).quotas).toEqual({ maxBuilds: 2 });
});
