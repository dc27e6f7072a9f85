// What reads show while other parts are stuck, down or lost.
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Database } from '../../db/database.ts';
import { randomId } from '../../domain/ids.ts';
import { eventually, marked, output, recordedPause } from '../support/server.ts';
import { simulatedFleet } from './harness/index.ts';

let fleet, first, second;
beforeAll(async () => {
  fleet = await simulatedFleet({ apiServers: 2, hosts: 1 });
  [first, second] = fleet.apiServers;
});
afterAll(() => fleet?.destroy());
afterEach(async () => {
  fleet.steps.reset();
  for (const id of Object.keys(await listed())) await first.api('DELETE', `/sandboxes/${id}`);
});

const workflowOf = ({ sandboxId }) => fleet.temporal.workflow.getHandle(`sandbox/${sandboxId}`);
const recordedState = async (sandbox) => (await workflowOf(sandbox).describe()).memo.status.state;
const detailOf = async ({ sandboxId }) => (await second.api('GET', `/sandboxes/${sandboxId}`)).body;
const create = (options) => Sandbox.create({ ...first.options, ...options });

async function listed(query = '') {
  const { status, body } = await second.api('GET', `/v2/sandboxes${query}`);
  expect(status, body.message).toBe(200);
  return Object.fromEntries(body.map(({ sandboxID, state }) => [sandboxID, state]));
}

/** Through the API server that has not seen the sandbox yet. */
async function knock({ sandboxId }) {
  const answer = await fetch(second.url, { headers: { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': '8000' } });
  return answer.ok ? answer.text() : answer.status;
}

test("every answered call shows at once on another API server, and the workflow's own write changes nothing", async () => {
  const sandbox = await create();
  const id = sandbox.sandboxId;
  async function expectShown(state) {
    const [list, early] = await Promise.all([listed(), detailOf(sandbox)]);
    expect([list, early.state]).toEqual([{ [id]: state }, state]);
    await expect.poll(() => recordedState(sandbox)).toBe(state);
    const { endAt, clientID, pauseMode } = early;
    expect(await detailOf(sandbox)).toMatchObject({ state, endAt, clientID, ...(pauseMode && { pauseMode }) });
  }
  await expectShown('running');
  for (const memory of [true, false, true]) {
    await first.api('POST', `/sandboxes/${id}/pause`, { memory });
    await expectShown('paused');
    await sandbox.connect();
    await expectShown('running');
  }
  await sandbox.setTimeout(7_200_000);
  expect(Date.parse((await detailOf(sandbox)).endAt)).toBeGreaterThan(Date.now() + 3_600_000);
  await sandbox.kill();
  expect([await listed(), (await detailOf(sandbox)).code]).toEqual([{}, 404]);
});

test('a sandbox that is stuck in a start, a pause or a resume holds up no read', async () => {
  const [pausing, resuming] = [await create(), await create({ metadata: { kind: 'resuming' } })];
  await resuming.pause();
  const holds = [
    fleet.steps.hold('machine.capture', { sandbox: pausing.sandboxId }),
    fleet.steps.hold('agent.initialize', { every: true }),
  ];
  const calls = [pausing.pause(), resuming.connect(), create()];
  await Promise.all(holds.map(({ reached }) => reached));
  await expect.poll(() => Promise.all([pausing, resuming].map(recordedState))).toEqual(['pausing', 'resuming']);

  expect(await listed()).toEqual({ [pausing.sandboxId]: 'running', [resuming.sandboxId]: 'paused' });
  expect(await listed('?metadata=kind%3Dresuming')).toEqual({ [resuming.sandboxId]: 'paused' });
  expect([(await detailOf(pausing)).state, (await detailOf(resuming)).state]).toEqual(['running', 'paused']);
  fleet.steps.reset();
  const [, , { sandboxId: started }] = await Promise.all(calls);
  expect(await listed()).toEqual({
    [pausing.sandboxId]: 'paused',
    [resuming.sandboxId]: 'running',
    [started]: 'running',
  });
});

test('a request waits for a suspension that is under way, and wakes the sandbox', async () => {
  const sandbox = await create();
  const capture = fleet.steps.hold('machine.capture', { sandbox: sandbox.sandboxId });
  const suspended = workflowOf(sandbox).executeUpdate('suspend', { args: [{ reason: 'a test' }] });
  await capture.reached;
  const answer = knock(sandbox);
  const hasAsked = async () => JSON.stringify(await workflowOf(sandbox).fetchHistory()).includes('"name":"status"');
  await expect.poll(hasAsked).toBe(true);
  capture.release();
  await suspended;
  expect(await answer).toBe(sandbox.sandboxId);
});

test('the workflow writes the index when the API server that was asked has died', async () => {
  const sandbox = await create();
  const capture = fleet.steps.hold('machine.capture', { sandbox: sandbox.sandboxId });
  const lost = first.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`).catch(() => 'lost');
  await Promise.all([capture.reached, recordedPause(fleet.temporal, sandbox.sandboxId)]);
  await first.stop('SIGKILL');
  capture.release();
  expect(await lost).toBe('lost');
  await expect.poll(() => listed()).toEqual({ [sandbox.sandboxId]: 'paused' });
  await first.start();
});

test('a sandbox whose workflow an operator terminates leaves the index', async () => {
  const [watched, killed] = [await create(), await create()];
  await Promise.all([watched, killed].map((sandbox) => workflowOf(sandbox).terminate()));
  expect(await killed.kill()).toBe(false);
  expect(await listed()).not.toHaveProperty(killed.sandboxId);
  await expect.poll(() => listed()).toEqual({});
});

test('gets, lists and new routes work while Temporal or the host is down', async () => {
  const [running, paused] = [await create(), await create()];
  await paused.pause();
  const states = { [running.sandboxId]: 'running', [paused.sandboxId]: 'paused' };
  await fleet.killTemporal();
  try {
    expect([await listed(), (await detailOf(running)).state]).toEqual([states, 'running']);
    expect([await knock(running), await knock(paused)]).toEqual([running.sandboxId, 502]);
  } finally {
    await fleet.startTemporal();
  }
  await fleet.hosts[0].stop('SIGKILL');
  try {
    expect([await listed(), (await detailOf(running)).state]).toEqual([states, 'running']);
  } finally {
    await fleet.hosts[0].start();
  }
});

test('while the database is down, creates and lists are refused, and kills, deadlines and traffic take effect', async () => {
  const [kept, suspended, killed, expiring] = await Promise.all([create(), create(), create(), create()]);
  await workflowOf(suspended).executeUpdate('suspend', { args: [{ reason: 'a test' }] });
  const machines = ({ sandboxId }) => fleet.simulation.machines(sandboxId).length;
  await fleet.database.stop();
  try {
    const calls = [
      ['GET', '/v2/sandboxes'],
      ['POST', '/v2/sandboxes', { templateID: 'base' }],
      ['POST', `/sandboxes/${kept.sandboxId}/fork`, {}],
      ['POST', `/sandboxes/${expiring.sandboxId}/timeout`, { timeout: 1 }],
      ['DELETE', `/sandboxes/${killed.sandboxId}`],
    ];
    for (const call of calls) {
      const { status, body } = await first.api(...call);
      expect([call, status, body.message]).toEqual([call, 503, expect.stringContaining('database')]);
    }
    const health = await first.api('GET', '/health');
    expect([health.status, health.body.message]).toEqual([503, 'The database does not answer.']);
    await expect.poll(() => [killed, expiring].map(machines)).toEqual([0, 0]);
    expect([await knock(kept), await knock(suspended)]).toEqual([kept.sandboxId, suspended.sandboxId]);
    expect(await output(kept, 'echo alive')).toBe('alive');
  } finally {
    await fleet.database.start();
  }
  const ends = await Promise.all([killed, expiring].map((sandbox) => workflowOf(sandbox).result()));
  expect(ends).toEqual([{ reason: 'killed' }, { reason: 'timeout' }]);
  expect(await listed()).toEqual({ [kept.sandboxId]: 'running', [suspended.sandboxId]: 'running' });
});

test('a kill that meets the start of a fork ends the parent, and the child runs if the fork was answered', async () => {
  const [workflow, child] = [workflowOf(await create()), randomId()];
  const capture = fleet.steps.hold('machine.capture');
  const send = (name, request) => workflow.startUpdate(name, { args: [request], waitForStage: 'ACCEPTED' });
  await send('pause', {});
  const fork = await send('fork', { children: [child], timeoutSeconds: 600 });
  // The pause's write to the index then holds open the workflow task that starts the child.
  fleet.database.hang();
  try {
    capture.release();
    await eventually(async () => {
      const { pendingActivities, pendingWorkflowTask } = (await workflow.describe()).raw;
      return pendingActivities.length === 0 && pendingWorkflowTask?.startedTime;
    });
    await workflow.signal('kill');
  } finally {
    fleet.database.resume();
  }
  await expect.poll(async () => (await workflow.describe()).status.name, { timeout: 30_000 }).toBe('COMPLETED');
  // The kill may still come first, and the fork is then refused.
  const refusal = await fork.result().then(
    () => undefined,
    (error) => error.cause.type,
  );
  expect([undefined, 'not-found']).toContain(refusal);
  await expect.poll(() => listed()).toEqual(refusal ? {} : { [child]: 'running' });
});

test('a running sandbox is found while Temporal and the database are both down', { tags: ['full'] }, async () => {
  const sandbox = await create();
  await Promise.all([fleet.database.stop(), fleet.killTemporal()]);
  try {
    expect(await knock(sandbox)).toBe(sandbox.sandboxId);
  } finally {
    await Promise.all([fleet.database.start(), fleet.startTemporal()]);
  }
});

test('an index that is lost is built again, and one that is behind is repaired', { tags: ['full'] }, async () => {
  const { sandbox: running, expectIntact } = await marked(await create({ metadata: { kept: 'yes' } }));
  const [paused, ended] = [await create(), await create()];
  const database = await Database.open({ databaseUrl: fleet.database.env.AENV_DATABASE_URL });
  const rows = () =>
    database.run((db) => db.selectFrom('sandboxes').selectAll().where('ended_at', 'is', null).execute());
  const backup = await rows();
  await Promise.all([paused.pause(), ended.kill()]);
  const states = { [running.sandboxId]: 'running', [paused.sandboxId]: 'paused' };
  await expect.poll(() => recordedState(paused)).toBe('paused');
  await expect.poll(async () => (await fleet.temporal.workflow.count("AenvState = 'paused'")).count).toBe(1);

  async function restartAfter(damage) {
    await second.stop();
    await database.run((db) => db.deleteFrom('sandboxes').execute());
    await database.run(damage);
    await second.start();
  }
  await restartAfter(async (db) => {
    await db.deleteFrom('meta').where('key', '=', 'sandbox-index').execute();
    await db.deleteFrom('hosts').execute();
  });
  expect((await second.api('GET', '/nodes')).body).toMatchObject([{ id: fleet.hosts[0].name, state: 'ready' }]);
  expect([await listed(), await listed('?metadata=kept%3Dyes')]).toEqual([states, { [running.sandboxId]: 'running' }]);
  const endOf = (db) => db.selectFrom('sandboxes').select('state').where('id', '=', ended.sandboxId).execute();
  await expect.poll(() => database.run(endOf)).toEqual([{ state: 'ended' }]);

  await restartAfter((db) => db.insertInto('sandboxes').values(backup).execute());
  await expect.poll(() => listed()).toEqual(states);
  await expectIntact();
  await database.close();
});
