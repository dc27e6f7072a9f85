import { globSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { eventually, output, recordedStatus } from '../support/server.ts';
import { times } from '../support/size.ts';
import { simulatedFleet } from './harness/index.ts';

const CHECKPOINTS = { metadata: { 'aenv.checkpoints': 'true' }, timeoutMs: 600_000 };
const KEEP_SECONDS = 6;

let fleet;
beforeAll(async () => {
  const gc = { AENV_GC_INTERVAL_SECONDS: 2, AENV_GC_GRACE_SECONDS: 3 };
  const keep = { AENV_CHECKPOINT_KEEP_SECONDS: KEEP_SECONDS, AENV_RECORD_KEEP_SECONDS: 2 * KEEP_SECONDS };
  fleet = await simulatedFleet({ apiServers: 1, hosts: 2, settings: { AENV_HOST_LOST_SECONDS: 21, ...gc, ...keep } });
});
afterEach(async () => {
  fleet.steps.reset();
  for (const { sandboxId } of await Sandbox.list().nextItems()) await Sandbox.kill(sandboxId);
});
afterAll(() => fleet?.destroy());

const api = (...call) => fleet.apiServers[0].api(...call);
const stepsOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}/steps`)).body.steps;
const eventsOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}/events`)).body;
const recoveriesOf = async (sandbox) =>
  (await eventsOf(sandbox)).events.filter(({ type }) => type === 'recover').length;
const stored = (folder, { sandboxId }) => globSync(join(fleet.settings.AENV_STORE, folder, '*', `${sandboxId}*`));
const machineOf = ({ sandboxId }) => eventually(() => fleet.simulation.machines(sandboxId)[0]);

async function withState(options) {
  const sandbox = await Sandbox.create({ ...CHECKPOINTS, envs: { GIVEN: 'at create' }, ...options });
  await sandbox.commands.run('echo disk > /kept && echo memory > /dev/shm/kept');
  return sandbox;
}

async function expectState(sandbox) {
  const { stdout } = await sandbox.commands.run('cat /kept && cat /dev/shm/kept && echo $GIVEN');
  expect(stdout).toBe('disk\nmemory\nat create\n');
}

/** Its disk goes with it, and another takes its place. */
async function destroy(host) {
  await fleet.simulation.powerOff(host);
  await host.destroy();
  await Promise.all([fleet.aenv(['node', 'remove', host.name]), fleet.addHost()]);
}

test('a step is answered only with its checkpoint, steps that end together share one, and reads make none', async () => {
  const sandbox = await withState();
  const checkpoints = () => stored('snapshots', sandbox).filter((path) => path.endsWith('.json')).length;
  await sandbox.files.read('/kept');
  await sandbox.commands.list();
  expect(checkpoints()).toBe(2);

  const upload = fleet.steps.hold('blocks.compress', { every: true });
  let answered = 0;
  const write = (name) => sandbox.files.write(name, 'text').then(() => answered++);
  const writes = [write('first')];
  await upload.reached;
  writes.push(...times(5, (at) => write(`later-${at}`)));
  await eventually(async () => (await machineOf(sandbox)).guest.disk.length >= 7);
  expect(answered).toBe(0);
  expect((await stepsOf(sandbox)).slice(1).map(({ checkpoint }) => checkpoint)).not.toContainEqual(expect.any(String));
  upload.release();
  await Promise.all(writes);
  expect(checkpoints()).toBeLessThanOrEqual(5);
  expect((await stepsOf(sandbox)).map(({ checkpoint }) => checkpoint)).toEqual(
    times(7, (at) => `${sandbox.sandboxId}@${at + 1}`),
  );

  const history = () => fleet.temporal.workflow.getHandle(`sandbox/${sandbox.sandboxId}`).describe();
  const { historyLength } = await history();
  await expectState(sandbox);
  expect((await history()).historyLength).toBe(historyLength);
});

test('a dead VMM fails the step in flight, which leaves no trace, and the sandbox goes on', async () => {
  const sandbox = await withState();
  const inFlight = sandbox.commands.run('echo lost > /kept && sleep 600');
  const machine = await machineOf(sandbox);
  await eventually(() => machine.guest.read('/kept') === 'lost\n');
  await machine.kill();
  await expect(inFlight).rejects.toThrow('This step was interrupted');
  await expectState(sandbox);
  expect(await recoveriesOf(sandbox)).toBe(1);
  await expect
    .poll(() => stepsOf(sandbox))
    .toMatchObject([{ exitCode: 0 }, { cause: 'interrupted', checkpoint: null }, { exitCode: 0 }]);
  const { status, body } = await api('POST', '/sandboxes', { templateID: `${sandbox.sandboxId}@2` });
  expect([status, body.message]).toEqual([404, expect.stringContaining(`before it is ${sandbox.sandboxId}@1`)]);
});

test('a pause whose VMM dies under it is made again on the next machine', async () => {
  const sandbox = await withState();
  const capture = fleet.steps.hold('machine.capture', { sandbox: sandbox.sandboxId });
  const pause = sandbox.pause();
  await capture.reached;
  await (await machineOf(sandbox)).kill();
  capture.release();
  expect(await pause).toBe(true);
  await expectState(await sandbox.connect());
  expect(await recoveriesOf(sandbox)).toBe(1);
});

test('a move lets a step that is under way have its checkpoint and its answer', async () => {
  const sandbox = await withState();
  const { name } = fleet.hostOf(sandbox);
  const write = fleet.steps.hold('agent.write', { sandbox: sandbox.sandboxId });
  const written = sandbox.files.write('/late', 'text');
  await write.reached;
  await api('POST', `/nodes/${name}/drain`);
  await eventually(async () => (await api('GET', `/nodes/${name}`)).body.sandboxIDs.length === 0);
  write.release();
  await written;
  expect(await sandbox.files.read('/late')).toBe('text');
  expect(fleet.hostOf(sandbox).name).not.toBe(name);
  await api('DELETE', `/nodes/${name}/drain`);
});

test('a guest that keeps dying ends, but not one that takes steps in between', async () => {
  const sandbox = await withState();
  async function die() {
    const [machine, before] = [await machineOf(sandbox), await recoveriesOf(sandbox)];
    await machine.kill();
    await eventually(async () => (await recoveriesOf(sandbox)) > before);
  }
  for (let round = 0; round < 4; round++) await die().then(() => expectState(sandbox));
  for (let round = 0; round < 3; round++) await die().then(() => sandbox.files.read('/kept'));
  await die();
  await expect
    .poll(() => eventsOf(sandbox))
    .toMatchObject({ endReason: 'machine-failed', endDetail: expect.stringContaining('after 3 recoveries') });
});

test('a rollback to a step is a step, and holds through a death', async () => {
  const sandbox = await withState();
  const { sandboxId: id } = sandbox;
  await sandbox.files.write('/kept', 'changed');
  expect((await api('POST', `/sandboxes/${id}/rollback`, { snapshotID: `${id}@1` })).status).toBe(200);
  await (await machineOf(sandbox)).kill();
  await expectState(sandbox);
  expect((await stepsOf(sandbox)).slice(2)).toMatchObject([
    { kind: 'rollback', command: `${id}@1`, checkpoint: `${id}@3` },
    { checkpointBefore: `${id}@3` },
  ]);
  expect(await output(await Sandbox.create(`${id}@2`), 'cat /kept')).toBe('changed');
});

test('a worker that dies during a checkpoint answers no step, and its next process completes the record', async () => {
  const sandbox = await withState();
  const host = fleet.hostOf(sandbox);
  const upload = fleet.steps.hold('blocks.compress');
  const inFlight = sandbox.commands.run('exit 3').catch(String);
  await upload.reached;
  await host.stop('SIGKILL');
  expect(await inFlight).toContain('This step was interrupted');
  upload.release();
  await host.start();
  await expect
    .poll(async () => (await stepsOf(sandbox))[1])
    .toMatchObject({ exitCode: 3, checkpoint: expect.any(String) });
  await expect.poll(async () => (await api('GET', `/nodes/${host.name}`)).body.load.localSnapshotCount).toBe(0);
  expect(await recoveriesOf(sandbox)).toBe(0);
});

test('after a power cut it goes on, and one without checkpoints ends', async () => {
  const sandbox = await withState();
  const host = fleet.hostOf(sandbox);
  const plain = await eventually(() => Sandbox.create().then((made) => fleet.hostOf(made) === host && made));
  await fleet.simulation.powerOff(host);
  await host.start();
  await expectState(sandbox);
  await expect.poll(async () => (await eventsOf(plain)).endReason).toBe('machine-failed');
});

test('a lost host takes neither a running sandbox, nor a pause that is not durable, nor one under way', async () => {
  const running = await withState();
  const host = fleet.hostOf(running);
  const onHost = () => eventually(() => withState().then((made) => fleet.hostOf(made) === host && made));
  const [paused, pausing] = [await onHost(), await onHost()];
  const refusal = await fleet.aenv(['node', 'remove', host.name], { reject: false });
  expect(refusal.stderr).toContain('answers, and has machines');

  fleet.steps.hold('blocks.compress', { host, every: true });
  await paused.pause();
  await recordedStatus(fleet.temporal, paused.sandboxId);
  const capture = fleet.steps.hold('machine.capture', { host, sandbox: pausing.sandboxId });
  const pause = pausing.pause();
  await capture.reached;
  await destroy(host);

  await eventually(() => running.isRunning().catch(() => false));
  await expectState(running);
  expect(await pause).toBe(true);
  await expect.poll(() => recoveriesOf(paused)).toBe(1);
  for (const sandbox of [paused, pausing]) {
    expect((await sandbox.getInfo()).state).toBe('paused');
    await expectState(await sandbox.connect());
  }
});

test('a create whose host is lost before its first checkpoint starts elsewhere', { tags: ['full'] }, async () => {
  const upload = fleet.steps.hold('blocks.compress', { every: true });
  const creating = withState();
  await upload.reached;
  const host = fleet.hosts.find((each) => fleet.simulation.hardwareOf(each).machines.size > 0);
  await fleet.simulation.powerOff(host);
  upload.release();
  await destroy(host);
  await expectState(await creating);
});

test(
  'a store outage holds a step back and then fails it, and the checkpoint follows once it is over',
  { tags: ['full'] },
  async () => {
    const sandbox = await withState();
    const store = fleet.settings.AENV_STORE;
    renameSync(store, `${store}.away`);
    const failure = await sandbox.files.write('/late', 'text').then(() => 'answered', String);
    renameSync(`${store}.away`, store);
    expect(failure).toMatch(/a lost host could undo it.*store/);
    await expect.poll(async () => (await stepsOf(sandbox))[1].checkpoint).toBe(`${sandbox.sandboxId}@2`);
  },
);

test(
  'checkpoints outlast their sandbox, and then the record, and the collector takes each in its time',
  { tags: ['full'] },
  async () => {
    const [ended, open] = [await withState(), await withState()];
    const name = `${ended.sandboxId}@1`;
    await ended.kill();
    const copy = await Sandbox.create(name, { timeoutMs: 600_000 });

    await eventually(async () => (await stepsOf(ended))[0].checkpoint === null);
    await expect(Sandbox.create(name)).rejects.toThrow('have expired');
    await eventually(() => stored('records', ended).flatMap((folder) => globSync(`${folder}/*`)).length === 0);
    expect((await api('GET', `/sandboxes/${ended.sandboxId}/steps`)).status).toBe(404);
    expect((await api('GET', `/unstable/sandboxes/${ended.sandboxId}/record`)).body.retentionExpired).toBe(true);
    expect((await api('GET', '/v2/sandboxes?state=ended')).body.map(({ sandboxID }) => sandboxID)).not.toContain(
      ended.sandboxId,
    );
    // The copy started from one of the two.
    await eventually(() => stored('snapshots', ended).length === 2);
    await expectState(copy);
    await expectState(await Sandbox.create(`${open.sandboxId}@1`));
    await copy.kill();
    await eventually(() => stored('snapshots', ended).length === 0);
  },
);
