import { randomUUID } from 'node:crypto';
import { renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { RUN_IS_FULL } from '../../domain/names.ts';
import { keys } from '../../store/keys.ts';
import { acrossRuns } from '../../temporal/updates.ts';
import { startGateway } from '../support/gateway.ts';
import { eventually, marked, output, recordedPause, recordedStatus } from '../support/server.ts';
import { times } from '../support/size.ts';
import { simulatedServer } from './harness/index.ts';

const DAY_MS = 86_400_000;

let server;
beforeAll(async () => void (server = await simulatedServer()));
afterEach(async () => {
  server.steps.reset();
  await Promise.all((await listed()).map((id) => Sandbox.kill(id)));
});
afterAll(() => server?.destroy());

const idsOf = (sandboxes) => sandboxes.map(({ sandboxId }) => sandboxId);
const listed = async () => idsOf(await Sandbox.list().nextItems());
const stateOf = async ({ sandboxId }) => (await server.api('GET', `/sandboxes/${sandboxId}`)).body.state ?? 'gone';
const reaches = (sandbox, state) => eventually(async () => (await stateOf(sandbox)) === state);
const endAtOf = async (sandbox) => (await sandbox.getInfo()).endAt.getTime();
const statusOf = async ({ sandboxId }) => (await server.workflow(sandboxId).describe()).memo.status;

test('the TTL kills a sandbox, and not before its time', async () => {
  const sbx = await Sandbox.create();
  await sbx.setTimeout(2000);
  const endAt = await endAtOf(sbx);
  expect(await server.workflow(sbx.sandboxId).result()).toEqual({ reason: 'timeout' });
  expect(Date.now()).toBeGreaterThanOrEqual(endAt);
  expect(await sbx.isRunning()).toBe(false);
  expect(await stateOf(sbx)).toBe('gone');
  expect(server.vmmOf(sbx.sandboxId)).toBeUndefined();
});

test('a sandbox that pauses at its TTL does so each time, and keeps its files', async () => {
  const sbx = await Sandbox.create({ lifecycle: { onTimeout: 'pause' } });
  await sbx.files.write('kept', 'yes');
  await sbx.setTimeout(1000);
  for (let round = 0; round < 3; round++) {
    await reaches(sbx, 'paused');
    await sbx.connect({ timeoutMs: round < 2 ? 1000 : 60_000 });
  }
  expect(await sbx.files.read('kept')).toBe('yes');
  await sbx.kill();
});

test('connect and refreshes only extend the deadline, and setTimeout also shortens it', async () => {
  const sbx = await Sandbox.create({ timeoutMs: 600_000 });
  const first = await endAtOf(sbx);
  await sbx.connect({ timeoutMs: 10_000 });
  await server.api('POST', `/sandboxes/${sbx.sandboxId}/refreshes`, { duration: 10 });
  expect(await endAtOf(sbx)).toBe(first);
  await server.api('POST', `/sandboxes/${sbx.sandboxId}/refreshes`, { duration: 1200 });
  expect(await endAtOf(sbx)).toBeGreaterThan(first + 500_000);
  await sbx.setTimeout(100_000);
  expect(await endAtOf(sbx)).toBeLessThan(first);
  await sbx.kill();
});

test('twenty different connects during a pause all reach one machine', async () => {
  const sbx = await Sandbox.create();
  await sbx.files.write('kept', 'yes');
  const pause = await server.workflow(sbx.sandboxId).startUpdate('pause', { args: [{}], waitForStage: 'ACCEPTED' });
  const connect = (_, index) => server.api('POST', `/v2/sandboxes/${sbx.sandboxId}/connect`, { timeout: 100 + index });
  const answers = await Promise.all(Array.from({ length: 20 }, connect));
  expect(answers.filter(({ status }) => status >= 400).map(({ body }) => body)).toEqual([]);
  const statuses = answers.map(({ status }) => status);
  await pause.result();
  expect(statuses.sort()).toEqual([...Array(19).fill(200), 201]);
  expect(await sbx.files.read('kept')).toBe('yes');
  await sbx.kill();
});

test('a paused sandbox can be forked, snapshotted and killed without waking it', async () => {
  const sbx = await Sandbox.create();
  await sbx.files.write('kept', 'yes');
  await sbx.pause();
  const [fork] = await sbx.fork();
  const { snapshotId } = await sbx.createSnapshot();
  expect(await stateOf(sbx)).toBe('paused');
  expect(await sbx.kill()).toBe(true);
  for (const copy of [fork, await Sandbox.create(snapshotId)]) {
    expect(await copy.files.read('kept')).toBe('yes');
    await copy.kill();
  }
});

test('an operator can pause, resume and set the timeout by signal, and a wrong input does no harm', async () => {
  const sbx = await Sandbox.create();
  const workflow = server.workflow(sbx.sandboxId);
  await workflow.signal('setTimeout', 'soon');
  await workflow.signal('pause');
  await reaches(sbx, 'paused');
  await workflow.signal('resume');
  await reaches(sbx, 'running');
  await workflow.signal('setTimeout', 7200);
  await eventually(async () => (await endAtOf(sbx)) > Date.now() + 3_600_000);
  await workflow.cancel();
  expect(await workflow.result()).toEqual({ reason: 'killed' });
  expect(server.vmmOf(sbx.sandboxId)).toBeUndefined();
});

test('a workflow that is reset fails without calling the host, which then reclaims the machine', async () => {
  const sbx = await Sandbox.create();
  // A call is answered before its activity is recorded, and Temporal repeats one that is open at the reset point.
  const recorded = (state) => eventually(async () => (await statusOf(sbx)).state === state);
  await recorded('running');
  await sbx.pause();
  await recorded('paused');
  await sbx.connect();
  const { events } = await server.workflow(sbx.sandboxId).fetchHistory();
  const resetPoint = events.filter((event) => event.workflowTaskCompletedEventAttributes)[2].eventId;
  await server.temporal.workflowService.resetWorkflowExecution({
    namespace: 'default',
    workflowExecution: { workflowId: `sandbox/${sbx.sandboxId}` },
    workflowTaskFinishEventId: resetPoint,
    requestId: randomUUID(),
  });
  await expect(server.workflow(sbx.sandboxId).result()).rejects.toMatchObject({ cause: { type: 'reset' } });
  const after = (await server.workflow(sbx.sandboxId).fetchHistory()).events.slice(Number(resetPoint));
  expect(after.filter((event) => event.activityTaskStartedEventAttributes)).toEqual([]);
  await eventually(() => server.vmmOf(sbx.sandboxId) === undefined);
});

test(
  'a workflow that continues as new keeps its sandbox, its listing and its answered requests',
  { tags: ['full'] },
  async () => {
    const sbx = await Sandbox.create({ metadata: { long: 'lived' } });
    const workflow = server.workflow(sbx.sandboxId);
    const { runId } = await workflow.describe();
    let sent = 0;
    const send = (number) =>
      acrossRuns(() =>
        workflow.executeUpdate('setTimeout', { args: [{ timeoutSeconds: 900 }], updateId: `u${number}` }),
      );
    while ((await workflow.describe()).runId === runId) await Promise.all(times(8, () => send(sent++)));
    // The index is always behind meanwhile, which must not keep the run going.
    const first = await server.temporal.workflow.getHandle(workflow.workflowId, runId).describe();
    expect(first.historyLength).toBeLessThan(2_200);

    // These updates pass no API server, so the index gets them a moment after their answers.
    const { endAt } = await recordedStatus(server.temporal, sbx.sandboxId);
    await send(sent - 12);
    expect(await recordedStatus(server.temporal, sbx.sandboxId)).toMatchObject({ endAt });
    await expect.poll(() => endAtOf(sbx)).toBe(Date.parse(endAt));
    await sbx.pause();
    await sbx.connect();
    expect(await output(sbx, 'echo alive')).toBe('alive');
    const listed = await Sandbox.list({ query: { metadata: { long: 'lived' } } }).nextItems();
    expect(listed.map(({ sandboxId }) => sandboxId)).toEqual([sbx.sandboxId]);
    await sbx.kill();
  },
);

test('a run that fills during an operation takes only new deadlines, and the next run answers what waited', async () => {
  const sbx = await Sandbox.create();
  const workflow = server.workflow(sbx.sandboxId);
  const { runId } = await workflow.describe();
  const capture = server.steps.hold('machine.capture', { sandbox: sbx.sandboxId });
  const snapshot = sbx.createSnapshot();
  await capture.reached;
  // Temporal also suggests a new run by the size of the history, which is the quickest way to fill one.
  for (let count = 0; count < 11; count++) {
    await workflow.signal('ballast', 'x'.repeat(2 ** 20));
    // Temporal fails a task behind which too much has queued up.
    await eventually(async () => !(await workflow.describe()).raw.pendingWorkflowTask);
  }
  const rejected = workflow.executeUpdate('pause', { args: [{}] });
  await expect(rejected).rejects.toMatchObject({ cause: { type: RUN_IS_FULL } });

  await workflow.startUpdate('setTimeout', { args: [{ timeoutSeconds: 900 }], waitForStage: 'ACCEPTED' });

  const paused = sbx.pause();
  capture.release();
  expect(await paused).toBe(true);
  expect((await workflow.describe()).runId).not.toBe(runId);
  await Sandbox.deleteSnapshot((await snapshot).snapshotId);
});

test('a rollback to a snapshot that does not start leaves the sandbox as it was', async () => {
  const sbx = await Sandbox.create();
  const { snapshotId: snapshotID } = await sbx.createSnapshot();
  await server.temporal.workflow.getHandle(`snapshot/${sbx.sandboxId}-1`).result();
  const { expectIntact } = await marked(sbx);
  for (const path of [`host/snapshots/${sbx.sandboxId}-1.state`, `store/${keys.vmmState(`${sbx.sandboxId}-1`)}`]) {
    writeFileSync(join(server.home, path), 'damaged');
  }
  expect((await server.api('POST', `/sandboxes/${sbx.sandboxId}/rollback`, { snapshotID })).status).toBe(500);
  await expectIntact();
  await sbx.kill();
});

test('twenty connects that meet a pause in flight succeed without a retry, and reach one machine', async () => {
  const sandbox = await Sandbox.create();
  const capture = server.steps.hold('machine.capture', { sandbox: sandbox.sandboxId });
  const { apiUrl } = await startGateway(server, { onSent: (count) => count === 20 && capture.release() });
  const pausing = sandbox.pause();
  await Promise.all([capture.reached, recordedPause(server.temporal, sandbox.sandboxId)]);

  const connectAndWrite = async (index) =>
    (await Sandbox.connect(sandbox.sandboxId, { apiUrl, retries: 0 })).files.write(`/dev/shm/${index}`, 'x');
  await Promise.all(times(20, connectAndWrite));
  expect(await pausing).toBe(true);
  expect(await Promise.all(times(20, (index) => sandbox.files.read(`/dev/shm/${index}`)))).toEqual(
    times(20, () => 'x'),
  );
});

test("a day's deadline stays through a connect for ten seconds, and setTimeout shortens it", async () => {
  const before = Date.now();
  const sandbox = await Sandbox.create({ timeoutMs: DAY_MS });
  const { endAt } = await sandbox.getInfo();
  expect(endAt.getTime()).toBeGreaterThanOrEqual(before + DAY_MS);
  await sandbox.connect({ timeoutMs: 10_000 });
  expect((await sandbox.getInfo()).endAt).toEqual(endAt);
  await sandbox.setTimeout(600_000);
  expect((await sandbox.getInfo()).endAt.getTime()).toBeLessThanOrEqual(Date.now() + 600_000);
});

test('twenty creates with one idempotency key, of which the first is aborted, make one sandbox', async () => {
  const first = new AbortController();
  const { apiUrl } = await startGateway(server, { onSent: () => first.abort() });
  const options = { idempotencyKey: randomUUID(), retries: 0 };
  await expect(Sandbox.create({ ...options, apiUrl, signal: first.signal })).rejects.toThrow(/abort/i);
  const rest = await Promise.all(times(19, () => Sandbox.create(options)));
  expect(await listed()).toEqual([...new Set(idsOf(rest))]);
  expect(await listed()).toHaveLength(1);
  expect(await output(rest[0], 'echo up')).toBe('up');
});

test('the SDK does not repeat a create or a fork that failed after work had begun', async () => {
  const sandbox = await Sandbox.create();
  const { snapshotId } = await sandbox.createSnapshot();
  const stored = `${sandbox.sandboxId}-1`;
  await server.temporal.workflow.getHandle(`snapshot/${stored}`).result();
  // The SDK repeats a 503 unless it is told not to, and never a 500.
  const { apiUrl, answers } = await startGateway(server, { status: 503 });

  for (const path of [`host/snapshots/${stored}.state`, `store/${keys.vmmState(stored)}`]) {
    writeFileSync(join(server.home, path), 'damaged');
  }
  await expect(Sandbox.create(snapshotId, { apiUrl })).rejects.toThrow('did not start');

  const persisting = "WorkflowType = 'persistSnapshot' AND ExecutionStatus = 'Running'";
  await eventually(async () => (await server.temporal.workflow.count(persisting)).count === 0);
  const snapshots = join(server.home, 'host/snapshots');
  renameSync(snapshots, `${snapshots}.away`);
  const forking = Sandbox.fork(sandbox.sandboxId, { apiUrl }).finally(() => renameSync(`${snapshots}.away`, snapshots));
  await expect(forking).rejects.toThrow('Could not take the snapshot');

  expect(answers).toMatchObject(times(2, () => ({ status: 500, 'should-retry': 'false' })));
  expect(await listed()).toEqual([sandbox.sandboxId]);
});

test(
  'a machine stands still for its pause, and is adopted after kill -9 of the server',
  { tags: ['full'] },
  async () => {
    const { sandbox, expectIntact } = await marked();
    const { sandboxId } = sandbox;
    expect(await output(sandbox, 'hostname')).toBe(sandboxId);
    const headers = { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': '8000' };
    expect(await (await fetch(server.url, { headers })).text()).toBe(sandboxId);

    const capture = server.steps.hold('machine.capture', { sandbox: sandboxId });
    const pausing = sandbox.pause();
    await capture.reached;
    expect(server.simulation.machines(sandboxId)).toMatchObject([{ state: 'paused' }]);
    capture.release();
    await pausing;
    await expectIntact(await Sandbox.connect(sandboxId));

    await server.stop('SIGKILL');
    await server.start();
    await expectIntact();
    await sandbox.kill();
    await expect.poll(() => server.simulation.machines()).toEqual([]);
  },
);

test('a machine is saved while its pause waits for Temporal, and goes on whole if that does not come', async () => {
  const { sandbox, expectIntact } = await marked();
  const { sandboxId } = sandbox;
  await sandbox.files.write('kept', 'before');
  const [saved, resumed] = ['machine.capture', 'machine.resume'].map((step) =>
    server.steps.hold(step, { sandbox: sandboxId, after: true }),
  );
  for (const hold of [saved, resumed]) hold.release();
  const { pid } = server
    .processes()
    .find(({ command }) => / server start-dev /.test(command) && !/setpriv|unshare/.test(command));
  process.kill(pid, 'SIGSTOP');
  const pausing = sandbox.pause();
  try {
    await Promise.all([saved.reached, resumed.reached]);
    await sandbox.files.write('later', 'after');
  } finally {
    process.kill(pid, 'SIGCONT');
  }
  expect(await pausing).toBe(true);
  await expectIntact(await sandbox.connect());
  expect([await sandbox.files.read('kept'), await sandbox.files.read('later')]).toEqual(['before', 'after']);
  await sandbox.kill();
});
