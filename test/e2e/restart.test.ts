// Heavy use and restarts share this file so that they share a server, which must leave nothing behind after both.
import { execFileSync, spawnSync } from 'node:child_process';
import { globSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { AENV, eventually, marked, TestServer, WITH_POOL } from '../support/server.ts';
import { LONG_LIVED, sized, times } from '../support/size.ts';
import { commandTests } from './heavy-use/commands.ts';
import { lifecycleTests, MAX_SANDBOXES } from './heavy-use/lifecycles.ts';
import { longWaitTests } from './heavy-use/long-waits.ts';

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
  server = await TestServer.withBase({ ...WITH_POOL, AENV_MAX_SANDBOXES: MAX_SANDBOXES });
});
afterAll(() => server?.destroy());

const temporalPid = () => server.processes().find(({ command }) => command.includes('start-dev')).pid;

function expectNothingLeft() {
  expect(server.processes()).toEqual([]);
  expect(readFileSync('/proc/mounts', 'utf8')).not.toContain(server.home);
  expect(networkState()).toBe(untouched);
  expect(readdirSync(join(server.home, 'host/machines'))).toEqual([]);
}

/** Gives a function that lists what is left of the machine that the sandbox has now. */
function watchMachine({ sandboxId }) {
  const { name, slot } = JSON.parse(readFileSync(join(server.home, 'host/ledger/open', `${sandboxId}.json`))).machine;
  const vmm = server.vmmOf(sandboxId);
  const find = ['-xdev', '-ignore_readdir_race', '-path', `*${name}*`];
  const remains = () =>
    Object.entries({
      process: server.processes().some(({ pid }) => pid === vmm),
      // The kernel removes a link together with the namespace of its other end.
      namespace: networkState().includes(`${slot.toString(16).padStart(6, '0')}@`),
      files: spawnSync('find', [join(server.home, 'host'), ...find]).stdout.length > 0,
      mount: readFileSync('/proc/mounts', 'utf8').includes(name),
    }).flatMap(([what, isThere]) => (isThere ? what : []));
  expect(remains()).toEqual(expect.arrayContaining(['process', 'namespace', 'files']));
  return remains;
}

/** Starts a command that goes on once its stream has been cut. Gives a function that lets it, and checks its result. */
async function awaitingCut(sandbox) {
  const script = 'echo seen; read go; echo unseen; exit 5';
  const command = await sandbox.commands.run(script, { background: true, stdin: true, timeoutMs: 0 });
  await eventually(() => command.stdout === 'seen\n');
  return async () => {
    await expect(command.wait()).rejects.not.toHaveProperty('exitCode');
    await sandbox.commands.sendStdin(command.pid, '\n');
    await eventually(async () => (await sandbox.commands.list()).every(({ pid }) => pid !== command.pid));
    // The last output before a cut may arrive twice.
    const result = { exitCode: 5, stdout: expect.stringMatching(/^(seen\n)?unseen\n$/) };
    await expect((await sandbox.commands.connect(command.pid)).wait()).rejects.toMatchObject(result);
  };
}

describe('heavy use', { tags: ['full'], timeout: sized(240_000, 1_800_000) }, () => {
  describe('of commands and files', () => {
    const checkLongWaits = longWaitTests();
    commandTests(() => server);
    checkLongWaits();
  });
  describe('of lifecycles', () => lifecycleTests(() => server));
});

test('Ctrl-C leaves nothing behind, and the next start resumes what ran and only that', async () => {
  const [running, paused] = [await marked(), await marked()];
  await paused.sandbox.pause();
  const { endAt } = await running.sandbox.getInfo();
  const expectResultKept = await awaitingCut(running.sandbox);

  expect(await server.stop('SIGINT')).toBe(0);
  expectNothingLeft();
  await server.start();

  await running.expectIntact();
  await expectResultKept();
  expect(await running.sandbox.getInfo()).toMatchObject({ state: 'running', endAt });
  expect(await paused.sandbox.getInfo()).toMatchObject({ state: 'paused' });
  await paused.sandbox.connect();
  await paused.expectIntact();
  await Promise.all([running.sandbox.kill(), paused.sandbox.kill()]);
});

test(
  'after kill -9 the next start adopts what runs, and notices what died or expired meanwhile',
  { tags: ['again'], timeout: sized(240_000, 600_000) },
  async () => {
    const crowd = () => Promise.all(times(sized(1, 10), () => marked(LONG_LIVED)));
    const [running, paused] = [await crowd(), await crowd()];
    await Promise.all(paused.map(({ sandbox }) => sandbox.pause()));
    const [dying, expiring, forgotten] = [await marked(), await marked(), await Sandbox.create()];
    const [first] = running;
    const expectResultKept = await awaitingCut(first.sandbox);
    await first.sandbox.createSnapshot();
    const vmms = () => running.map(({ sandbox }) => server.vmmOf(sandbox.sandboxId));
    const before = vmms();
    const machines = running.map(({ sandbox }) => watchMachine(sandbox));
    await expiring.sandbox.setTimeout(2000);

    await server.stop('SIGKILL');
    process.kill(server.vmmOf(dying.sandbox.sandboxId), 'SIGKILL');
    // What a power cut leaves of a file that was never synced.
    writeFileSync(join(server.home, 'host/ledger/open', `${forgotten.sandboxId}.json`), '');
    await server.start();

    expect(vmms()).toEqual(before);
    await first.expectIntact();
    await expectResultKept();
    await first.sandbox.pause();
    for (const { sandbox, expectIntact } of [...running, ...paused]) {
      await sandbox.connect();
      await expectIntact();
      machines.push(watchMachine(sandbox));
      await sandbox.kill();
    }
    await expect.poll(() => machines.flatMap((remains) => remains()), { timeout: 60_000, interval: 200 }).toEqual([]);
    for (const { sandboxId } of [dying.sandbox, forgotten]) {
      await expect(server.workflow(sandboxId).result()).rejects.toMatchObject({ cause: { type: 'machine-failed' } });
    }
    expect(await server.workflow(expiring.sandbox.sandboxId).result()).toEqual({ reason: 'timeout' });
    const ofSandboxes = globSync(join(server.home, 'host/machines/*/sandbox')).map((path) =>
      readFileSync(path, 'utf8'),
    );
    expect(ofSandboxes.filter((name) => name !== 'standby')).toEqual([]);
  },
);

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

test('a second server on the same home, or on a port in use, stops with one sentence', { tags: ['full'] }, async () => {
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

test('after all that, a stop still leaves nothing', { tags: ['again'] }, async () => {
  expect(await server.stop('SIGTERM')).toBe(0);
  expectNothingLeft();
});
