// What only a real guest can show of a lifecycle. The rest is in test/simulation.
import { randomUUID } from 'node:crypto';
import { existsSync, readFileSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox, TimeoutError } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { isId } from '../../domain/names.ts';
import { holdToDocument } from '../support/openapi.ts';
import { eventually, marked, output, TestServer, WITH_POOL } from '../support/server.ts';

const UNKNOWN = 'a'.repeat(20);

let server;
beforeAll(async () => {
  server = await TestServer.withBase(WITH_POOL);
  await holdToDocument(server);
});
afterAll(() => server?.destroy());

const stateOf = async ({ sandboxId }) => (await server.api('GET', `/sandboxes/${sandboxId}`)).body.state ?? 'gone';
const reaches = (sandbox, state) => eventually(async () => (await stateOf(sandbox)) === state);
const endAtOf = async (sandbox) => (await sandbox.getInfo()).endAt.getTime();
const statusOf = async ({ sandboxId }) => (await server.workflow(sandboxId).describe()).memo.status;
const endOf = async (sandbox) => (await statusOf(sandbox)).end;

/** The body of an answer that must be a success. */
async function ok(method, path, body) {
  const answer = await server.api(method, path, body);
  expect(answer.status, `${method} ${path}: ${answer.body?.message}`).toBeLessThan(300);
  return answer.body;
}

test('files written without sync survive ten pauses, also once the caches are dropped', async () => {
  const sbx = await Sandbox.create();
  const model = {};
  for (let round = 0; round < 10; round++) {
    model[`f${round % 4}`] = randomUUID();
    await sbx.files.write(`d/f${round % 4}`, model[`f${round % 4}`]);
    if (round % 3 === 2) {
      delete model.f0;
      await sbx.files.remove('d/f0');
    }
    await sbx.pause();
    await sbx.connect();
  }
  await sbx.commands.run('sync; echo 3 > /proc/sys/vm/drop_caches', { user: 'root' });
  const found = {};
  for (const { name, path } of await sbx.files.list('d')) found[name] = await sbx.files.read(path);
  expect(found).toEqual(model);
  await sbx.kill();
});

test('a disk-only pause keeps the last write, and the next start is a boot', { tags: ['full'] }, async () => {
  const sbx = await Sandbox.create();
  const bootId = () => output(sbx, 'cat /proc/sys/kernel/random/boot_id');
  const before = await bootId();
  await sbx.files.write('kept', 'yes');
  await server.api('POST', `/sandboxes/${sbx.sandboxId}/pause`, { memory: false });
  expect((await server.api('GET', `/sandboxes/${sbx.sandboxId}`)).body.pauseMode).toBe('filesystem');
  await sbx.connect();
  expect(await bootId()).not.toBe(before);
  expect(await sbx.files.read('kept')).toBe('yes');
  await sbx.kill();
});

test('a pause that fails leaves the sandbox running, and the next one loses nothing', async () => {
  const sbx = await Sandbox.create();
  await sbx.files.write('before', '1');
  await eventually(async () => {
    const { count } = await server.temporal.workflow.count(
      "WorkflowType = 'persistSnapshot' AND ExecutionStatus = 'Running'",
    );
    return count === 0;
  });
  const snapshots = join(server.home, 'host/snapshots');
  renameSync(snapshots, `${snapshots}.away`);
  const { status } = await server.api('POST', `/sandboxes/${sbx.sandboxId}/pause`);
  renameSync(`${snapshots}.away`, snapshots);
  expect(status).toBe(500);
  expect(await stateOf(sbx)).toBe('running');
  await sbx.files.write('after', '2');
  await sbx.pause();
  await sbx.connect();
  expect(await output(sbx, 'sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >&2; cat before after')).toBe('12');
  await sbx.kill();
});

test('a machine that dies fails its command and ends its sandbox with the cause', async () => {
  const sbx = await Sandbox.create();
  const command = await sbx.commands.run('sleep 999', { background: true });
  process.kill(server.vmmOf(sbx.sandboxId), 'SIGKILL');
  await expect(command.wait()).rejects.toThrow();
  await reaches(sbx, 'gone');
  expect(await endOf(sbx)).toMatchObject({ reason: 'machine-failed', detail: expect.stringContaining('SIGKILL') });
  expect(await sbx.isRunning()).toBe(false);
});

test('a kill gets through while a pause hangs', async () => {
  const sbx = await Sandbox.create();
  process.kill(server.vmmOf(sbx.sandboxId), 'SIGSTOP');
  const pause = await server.workflow(sbx.sandboxId).startUpdate('pause', { args: [{}], waitForStage: 'ACCEPTED' });
  expect(await sbx.kill()).toBe(true);
  await expect(pause.result()).rejects.toMatchObject({ cause: { type: 'not-found' } });
  expect(server.vmmOf(sbx.sandboxId)).toBeUndefined();
});

test('a rollback brings back files and processes under the same id and token, and the events tell the life', async () => {
  const { sandbox: sbx, expectIntact } = await marked();
  const path = `/sandboxes/${sbx.sandboxId}`;
  const { snapshotId: snapshotID } = await sbx.createSnapshot();
  await sbx.setTimeout(600_000);
  const endAt = await endAtOf(sbx);
  await sbx.commands.run('pkill sleep; rm /dev/shm/mark; touch later');

  expect((await server.api('POST', `${path}/rollback`, { snapshotID: 'no-such' })).status).toBe(404);
  expect((await server.api('POST', `${path}/rollback`, { snapshotID })).body.sandboxID).toBe(sbx.sandboxId);
  await expectIntact();
  expect([await sbx.files.exists('later'), await endAtOf(sbx)]).toEqual([false, endAt]);
  await sbx.pause();
  await server.api('POST', `${path}/rollback`, { snapshotID });
  await expectIntact();
  await sbx.kill();

  const { events, endReason, temporalUrl } = (await server.api('GET', `${path}/events`)).body;
  const story = ['start', 'snapshot', 'timeout-set', 'suspend', 'rollback', 'pause', 'rollback', 'end'];
  expect([events.map(({ type }) => type), endReason]).toEqual([story, 'killed']);
  expect(events[0]).toMatchObject({ summary: 'Start from base', node: expect.any(String) });
  expect(events[0].durationMs).toBeGreaterThan(0);
  expect((await fetch(temporalUrl)).status).toBe(200);
});

test('a guest whose kernel gives up for lack of memory ends as out-of-memory', { tags: ['full'] }, async () => {
  const sbx = await Sandbox.create();
  const panic = 'echo 2 > /proc/sys/vm/panic_on_oom; mount -t tmpfs -o size=2G big /mnt; fallocate -l 1G /mnt/big';
  await expect(sbx.commands.run(panic, { user: 'root' })).rejects.toThrow();
  await reaches(sbx, 'gone');
  expect((await server.api('GET', `/sandboxes/${sbx.sandboxId}/events`)).body.endReason).toBe('out-of-memory');
});

test('a warm machine is used once, and gets its clock, entropy and name when it is handed out', async () => {
  await Promise.all(Array.from({ length: 2 }, async () => (await Sandbox.create()).kill()));
  await eventually(async () => (await server.node()).load.warmCount >= 2);
  const waiting = server.processes().map(({ pid }) => pid);
  const pair = [await Sandbox.create(), await Sandbox.create()];
  const vmms = pair.map(({ sandboxId }) => server.vmmOf(sandboxId));
  expect(waiting).toEqual(expect.arrayContaining(vmms));

  const random = new Set();
  for (const sbx of pair) {
    const before = Date.now();
    const [bytes, time, name] = (
      await output(sbx, 'head -c 16 /dev/urandom | base64; date +%s%3N; cat /etc/hostname')
    ).split('\n');
    random.add(bytes);
    expect(Number(time)).toBeGreaterThan(before - 500);
    expect(name).toBe(sbx.sandboxId);
    await sbx.kill();
  }
  expect(random.size).toBe(2);
  expect(server.processes().filter(({ pid }) => vmms.includes(pid))).toEqual([]);
});

test('a machine that ends before its guest has answered is restored once more', async () => {
  await eventually(async () => (await server.node()).load.warmCount > 0);
  const vmms = server.processes().filter(({ command }) => /^\S*(qemu-system|firecracker)/.test(command));
  for (const { pid } of vmms) process.kill(pid, 'SIGSTOP');
  const creating = Sandbox.create();
  const ownerOf = ({ cwd }) => existsSync(join(cwd, 'sandbox')) && readFileSync(join(cwd, 'sandbox'), 'utf8');
  await eventually(() => vmms.some((vmm) => isId(ownerOf(vmm) || '')));
  for (const { pid } of vmms) process.kill(pid, 'SIGKILL');
  const sbx = await creating;
  expect(await output(sbx, 'echo up')).toBe('up');
  await sbx.kill();
});

test('an idle sandbox gives up its machine, stays listed as running, wakes at a call, and still expires', async () => {
  const metadata = { 'aenv.idleSeconds': '1' };
  const [idle, waiting] = [await Sandbox.create({ metadata }), await Sandbox.create({ metadata })];
  await idle.files.write('/dev/shm/mark', 'kept');
  await (await waiting.commands.run('sleep 999', { background: true })).disconnect();
  const endAt = await endAtOf(idle);
  const asleep = () => eventually(() => server.vmmOf(idle.sandboxId) === undefined);

  await asleep();
  expect([await stateOf(idle), await endAtOf(idle)]).toEqual(['running', endAt]);
  expect(await Sandbox.list({ query: { metadata, state: ['running'] } }).nextItems()).toHaveLength(2);
  await Promise.all(['a', 'b', 'c'].map((name) => idle.files.write(`/dev/shm/${name}`, name)));
  expect(await output(idle, 'cd /dev/shm; cat mark a b c')).toBe('keptabc');

  await asleep();
  expect(await (await fetch(await idle.downloadUrl('/dev/shm/mark'))).text()).toBe('kept');
  await asleep();
  await idle.setTimeout(1000);
  expect(await server.workflow(idle.sandboxId).result()).toEqual({ reason: 'timeout' });
  const { events } = (await server.api('GET', `/sandboxes/${waiting.sandboxId}/events`)).body;
  expect(events.map(({ type }) => type)).toEqual(['start']);
  await waiting.kill();
});

test.each(['pause', 'suspension'])('a command and a terminal give each byte once across a %s', async (kind) => {
  const sbx = await Sandbox.create();
  const options = { background: true, timeoutMs: 0 };
  const printed = { command: '', terminal: '' };
  // A slow reader has output on its way to it whenever the sandbox stops.
  let isSlow = true;
  const onStdout = (piece) => ((printed.command += piece), isSlow ? sleep(50) : undefined);
  const onData = (bytes) => void (printed.terminal += Buffer.from(bytes).toString());
  const count = 'for ((i = 0; ; i++)); do echo $i; done';
  let terminal = await sbx.pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData });
  await sbx.pty.sendInput(terminal.pid, Buffer.from(`echo; ${count}\n`));
  let command = await sbx.commands.run(count, { ...options, onStdout });
  async function printsMore() {
    const before = Object.values(printed).map(({ length }) => length);
    await eventually(() => Object.values(printed).every(({ length }, index) => length > before[index] + 2000));
  }

  for (let round = 0; round < 2; round++) {
    isSlow = true;
    await printsMore();
    if (kind === 'pause') await sbx.pause();
    else await server.workflow(sbx.sandboxId).executeUpdate('suspend', { args: [{ reason: 'a test' }] });
    isSlow = false;
    for (const handle of [command, terminal]) await expect(handle.wait()).rejects.toThrow(TimeoutError);
    await sbx.connect();
    command = await sbx.commands.connect(command.pid, { ...options, onStdout });
    terminal = await sbx.pty.connect(terminal.pid, { timeoutMs: 0, onData });
  }
  await printsMore();
  await sbx.kill();
  for (const output of Object.values(printed)) {
    const lines = output.split(/\r?\n/).slice(0, -1);
    const numbers = lines.slice(lines.indexOf('0'));
    expect(numbers.length).toBeGreaterThan(500);
    expect(numbers.findIndex((line, index) => line !== String(index))).toBe(-1);
  }
});

test('metrics show what a guest uses, and outlast a pause', async () => {
  const sbx = await Sandbox.create();
  const id = sbx.sandboxId;
  const { cpuCount, memoryMB } = await sbx.getInfo();
  const first = await eventually(async () => (await sbx.getMetrics())[0]);
  expect(first.cpuCount).toBe(cpuCount);
  expect(first.memTotal / 2 ** 20 / memoryMB).toBeCloseTo(0.9, 0);
  expect(first.diskUsed).toBeGreaterThan(0);

  await sbx.commands.run('head -c 32M /dev/zero > /dev/shm/held');
  await sbx.commands.run('while :; do :; done', { background: true, timeoutMs: 0 });
  const isBusy = ({ cpuUsedPct, memUsed }) => cpuUsedPct > 0 && memUsed > first.memUsed + 2 ** 24;
  await eventually(async () => (await sbx.getMetrics()).some(isBusy));
  const latest = await ok('GET', `/sandboxes/metrics?sandbox_ids=${id},${UNKNOWN}`);
  expect(Object.keys(latest.sandboxes)).toEqual([id]);

  await sbx.pause();
  const all = await ok('GET', `/sandboxes/${id}/metrics`);
  const [{ timestampUnix: start }] = all;
  expect(await ok('GET', `/sandboxes/${id}/metrics?start=${start}&end=${start}`)).toEqual(all.slice(0, 1));
  expect((await ok('GET', `/sandboxes/${id}/metrics?start=${start + 1}`))[0]).toEqual(all[1]);
  expect(await ok('GET', `/sandboxes/metrics?sandbox_ids=${id}`)).toEqual({ sandboxes: {} });
  expect(await ok('GET', `/sandboxes/${id}`)).toMatchObject({ state: 'paused' });
  await ok('POST', `/snapshots/${id}/retry`);

  const [{ teamID }] = await ok('GET', '/teams');
  const steps = await ok('GET', `/teams/${teamID}/metrics`);
  const peak = await ok('GET', `/teams/${teamID}/metrics/max?metric=concurrent_sandboxes&start=${start - 5}`);
  expect(steps).toContainEqual(expect.objectContaining({ timestamp: peak.timestamp, concurrentSandboxes: peak.value }));
  expect(peak.value).toBeGreaterThan(0);
  expect((await ok('GET', `/teams/${teamID}/metrics/max?metric=sandbox_start_rate`)).value).toBeGreaterThan(0);
  expect((await server.api('GET', '/teams/other/metrics')).status).toBe(404);
  await sbx.kill();
});

test('a disk-only snapshot leaves its sandbox running, and starts others by a boot', { tags: ['full'] }, async () => {
  const sbx = await Sandbox.create();
  await Promise.all(['kept', '/dev/shm/lost'].map((path) => sbx.files.write(path, 'x')));
  const { snapshotId } = await sbx.createSnapshot({ mode: 'filesystem' });
  const clone = await Sandbox.create(snapshotId, { requestTimeoutMs: 110_000 });
  const holds = (sandbox) => Promise.all(['kept', '/dev/shm/lost'].map((path) => sandbox.files.exists(path)));
  expect([await holds(sbx), await holds(clone)]).toEqual([
    [true, true],
    [true, false],
  ]);
  await sbx.files.write('kept', 'and thawed');
  await Promise.all([sbx.kill(), clone.kill(), Sandbox.deleteSnapshot(snapshotId)]);
});
