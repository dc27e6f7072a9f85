import { execFileSync } from 'node:child_process';
import { globSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { AENV, eventually, marked, TestServer, WITH_POOL } from '../support/server.ts';

const networkState = () =>
  [
    ['ip', '-brief', 'address'],
    ['ip', 'route'],
    ['nft', 'list', 'ruleset'],
  ]
    .map(([file, ...args]) => String(execFileSync(file, args)))
    .join('');

let server;
let untouched;
beforeAll(async () => {
  untouched = networkState();
  server = await TestServer.start(WITH_POOL);
});
afterAll(() => server?.destroy());

const temporalPid = () => server.processes().find(({ command }) => command.includes('start-dev')).pid;

function expectNothingLeft() {
  expect(server.processes()).toEqual([]);
  expect(readFileSync('/proc/mounts', 'utf8')).not.toContain(server.home);
  expect(networkState()).toBe(untouched);
  expect(readdirSync(join(server.home, 'host/machines'))).toEqual([]);
}

test('Ctrl-C leaves nothing behind, and the next start resumes what ran and only that', async () => {
  const [running, paused] = [await marked(), await marked()];
  await paused.sandbox.pause();
  const { endAt } = await running.sandbox.getInfo();

  expect(await server.stop('SIGINT')).toBe(0);
  expectNothingLeft();
  await server.start();

  await running.expectIntact();
  expect(await running.sandbox.getInfo()).toMatchObject({ state: 'running', endAt });
  expect(await paused.sandbox.getInfo()).toMatchObject({ state: 'paused' });
  await paused.sandbox.connect();
  await paused.expectIntact();
  await Promise.all([running.sandbox.kill(), paused.sandbox.kill()]);
});

test('after kill -9 the next start adopts what runs, and notices what died or expired meanwhile', async () => {
  const [running, paused, dying, expiring] = [await marked(), await marked(), await marked(), await marked()];
  const forgotten = await Sandbox.create();
  await paused.sandbox.pause();
  await running.sandbox.createSnapshot();
  await expiring.sandbox.setTimeout(2000);
  const vmm = server.vmmOf(running.sandbox.sandboxId);

  await server.stop('SIGKILL');
  process.kill(server.vmmOf(dying.sandbox.sandboxId), 'SIGKILL');
  // What a power cut leaves of a file that was never synced.
  writeFileSync(join(server.home, 'host/ledger/open', `${forgotten.sandboxId}.json`), '');
  await server.start();

  expect(server.vmmOf(running.sandbox.sandboxId)).toBe(vmm);
  await running.expectIntact();
  await running.sandbox.pause();
  for (const { sandbox, expectIntact } of [running, paused]) {
    await sandbox.connect();
    await expectIntact();
    await sandbox.kill();
  }
  for (const { sandboxId } of [dying.sandbox, forgotten]) {
    await expect(server.workflow(sandboxId).result()).rejects.toMatchObject({ cause: { type: 'machine-failed' } });
  }
  expect(await server.workflow(expiring.sandbox.sandboxId).result()).toEqual({ reason: 'timeout' });
  const ofSandboxes = globSync(join(server.home, 'host/machines/*/sandbox')).map((path) => readFileSync(path, 'utf8'));
  expect(ofSandboxes.filter((name) => name !== 'standby')).toEqual([]);
});

test('after kill -9, a pause that was under way is finished, and one that was just answered stands', async () => {
  const [interrupted, answered] = [await marked(), await marked()];
  const ids = [interrupted, answered].map(({ sandbox }) => sandbox.sandboxId);
  const vmms = ids.map((id) => server.vmmOf(id));
  const stateOf = async (id) => (await server.api('GET', `/sandboxes/${id}`)).body.state;
  for (const vmm of vmms) process.kill(vmm, 'SIGSTOP');
  await server.workflow(ids[0]).signal('pause');
  const pause = answered.sandbox.pause();
  for (const id of ids) {
    await eventually(() =>
      readFileSync(join(server.home, `host/ledger/open/${id}.json`), 'utf8').includes('capturing'),
    );
    expect(await stateOf(id)).toBe('running');
  }
  // So the workflow cannot hear of what the host does next.
  process.kill(temporalPid(), 'SIGSTOP');
  process.kill(vmms[1], 'SIGCONT');
  expect(await pause).toBe(true);

  await server.stop('SIGKILL');
  process.kill(vmms[0], 'SIGCONT');
  await server.start();

  expect(await eventually(() => stateOf(ids[1]))).toBe('paused');
  await eventually(async () => (await stateOf(ids[0])) === 'paused');
  for (const { sandbox, expectIntact } of [interrupted, answered]) {
    await sandbox.connect();
    await expectIntact();
    await sandbox.kill();
  }
});

test('commands work while Temporal hangs, and it is restarted when it dies', async () => {
  const { sandbox, expectIntact } = await marked();
  const pid = temporalPid();
  process.kill(pid, 'SIGSTOP');
  await expectIntact();
  expect((await fetch(`${server.url}/health`)).status).toBe(503);
  process.kill(pid, 'SIGKILL');
  await eventually(async () => (await fetch(`${server.url}/health`)).status === 204);
  await sandbox.pause();
  await sandbox.connect();
  await expectIntact();
  await sandbox.kill();
});

test('a second server on the same home, or on a port in use, stops with one sentence', async () => {
  const serve = (settings) =>
    execa(process.execPath, [AENV, 'serve'], { env: { ...server.settings, ...settings }, reject: false });
  expect(await serve({})).toMatchObject({
    exitCode: 1,
    stderr: expect.stringMatching(/^aenv: Another aenv is using .*$/),
  });
  expect(await serve({ AENV_HOME: join(server.home, 'second') })).toMatchObject({
    exitCode: 1,
    stderr: expect.stringMatching(/^aenv: Port \d+ is in use.*AENV_PORT\.$/),
  });
});

test('after all that, a stop still leaves nothing', async () => {
  expect(await server.stop('SIGTERM')).toBe(0);
  expectNothingLeft();
});
