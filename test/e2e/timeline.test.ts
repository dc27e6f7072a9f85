/**
 * Later tests build on earlier ones.
 * @module-tag again
 */
import { randomBytes } from 'node:crypto';
import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { eventually, output, TestServer, WITH_THREADS } from '../support/server.ts';
import { User } from './cli-user.ts';

const SECRET = randomBytes(12).toString('hex');
const HOUR = { timeoutMs: 3_600_000 };
/** A child takes the memory, and its shell lives to report that. */
const HOG = 'echo half > notes.txt; rm gone.txt; tail /dev/zero; exit $?';
const HOME = '/home/user';

let server;
const user = new User();
beforeAll(async () => {
  server = await TestServer.withBase(WITH_THREADS);
  await user.ok('auth', '--url', server.url, '--key', server.env.E2B_API_KEY);
});
afterAll(() => server?.destroy());

const get = async (path) => (await server.api('GET', path)).body;
const stepsOf = async ({ sandboxId }) => (await get(`/sandboxes/${sandboxId}/steps`)).steps;
const changesOf = async ({ sandboxId }, query = '') =>
  (await get(`/sandboxes/${sandboxId}/diff${query}`)).changes.map(
    ({ change, path, size }) => `${change} ${path} ${size}`,
  );
const fileAt = ({ sandboxId }, step, path) =>
  fetch(`${server.url}/sandboxes/${sandboxId}/steps/${step}/files?${new URLSearchParams({ path })}`, {
    headers: { 'x-api-key': server.env.E2B_API_KEY },
  });

test('from its metadata alone, after its end and a crash, aenv explains a trial and starts from before its failure', async () => {
  const metadata = { trial: '17', 'aenv.checkpoints': 'true', 'aenv.recordOutput': 'true' };
  const trial = await Sandbox.create({ metadata, envs: { KEY: SECRET }, ...HOUR });
  await trial.files.write([
    { path: 'notes.txt', data: 'whole\n' },
    { path: 'gone.txt', data: 'here\n' },
  ]);
  const { pid } = await trial.commands.run('sleep 9999', { background: true, timeoutMs: 0, envs: { OWN: SECRET } });
  await trial.files.write('/dev/shm/memory', 'kept');
  await expect(trial.commands.run(HOG, { timeoutMs: 0 })).rejects.toThrow('ran out of memory');
  expect(await trial.getMetrics()).not.toEqual([]);
  await trial.kill();
  await server.stop('SIGKILL');
  await server.start();

  expect(await user.json('ls')).toEqual([]);
  const [found, ...others] = await user.json('ls', '--state', 'ended', '--metadata', 'trial=17', '--since', '1h');
  const id = found.sandboxID;
  expect([found, others]).toMatchObject([{ sandboxID: trial.sandboxId, state: 'ended', endReason: 'killed' }, []]);
  const { steps } = await user.json('steps', id);
  expect(steps).toMatchObject([
    { number: 1, kind: 'write', paths: [`${HOME}/notes.txt`, `${HOME}/gone.txt`], user: 'user', checkpoint: `${id}@1` },
    { kind: 'command', command: 'sleep 9999', cause: 'interrupted', exitCode: null, checkpoint: null },
    { path: '/dev/shm/memory' },
    { command: HOG, exitCode: 137, cause: 'out-of-memory', stderr: expect.stringContaining('Killed') },
  ]);
  expect(await user.ok('steps', id, '-o', 'table')).toMatch(new RegExp(`^4 .* 137 +out-of-memory +${id}@3 `, 'm'));
  expect((await user.json('diff', id, '--step', '4')).changes).toEqual([
    { path: `${HOME}/gone.txt`, change: 'deleted', size: 0 },
    { path: `${HOME}/notes.txt`, change: 'modified', size: 5 },
  ]);
  expect(await user.ok('diff', id, '--step', '4', '--patch')).toContain(
    `+++ b${HOME}/notes.txt\n@@ -1,1 +1,1 @@\n-whole\n+half`,
  );
  expect(await user.ok('logs', id, '-o', 'table')).toMatch(/warn +4 +Command ended: .*ran out of memory/);
  expect((await user.json('metrics', id))[0].memTotal).toBeGreaterThan(0);
  expect(await get(`/unstable/sandboxes/${id}/record`)).toMatchObject({
    stoppedAt: found.endedAt,
    retentionExpired: false,
  });
  expect(await (await fileAt(trial, 3, `${HOME}/notes.txt`)).text()).toBe('whole\n');
  for (const path of globSync(join(server.home, 'store/records/**/*.json'))) {
    expect(readFileSync(path, 'utf8')).not.toContain(SECRET);
  }

  const again = await Sandbox.connect(await user.ok('start', '-d', steps[3].checkpointBefore));
  expect(await output(again, `kill -0 ${pid} && cat notes.txt gone.txt /dev/shm/memory; echo $KEY`)).toBe(
    `whole\nhere\nkept${SECRET}`,
  );
  const fresh = await Sandbox.create(`${id}@0`);
  expect(await fresh.files.exists('notes.txt')).toBe(false);
  await Promise.all([again.kill(), fresh.kill()]);
});

test('every kind of call is a step, also a command that nobody waits for, and no output is kept unasked', async () => {
  const sandbox = await Sandbox.create(HOUR);
  const { commands, files, pty } = sandbox;
  const unwatched = await commands.run('until [ -e go ]; do sleep 0.2; done; echo late; exit 7', {
    background: true,
    timeoutMs: 0,
  });
  await unwatched.disconnect();
  await files.makeDir('folder');
  await sandbox.pause();
  await sandbox.connect();
  await files.rename('folder', 'go');
  await eventually(async () => (await stepsOf(sandbox))[0].exitCode === 7);
  await files.remove('go');
  await (await pty.create({ cols: 80, rows: 24, onData() {} })).kill();
  await commands.run('sleep 99', { timeoutMs: 500 }).catch(() => undefined);
  await files.write('/proc/nothing', '').catch(() => undefined);
  await files.list('.');
  await expect
    .poll(() => stepsOf(sandbox))
    .toMatchObject([
      { kind: 'command', exitCode: 7, cause: null, durationMs: expect.any(Number), checkpoint: null },
      { kind: 'mkdir', path: 'folder' },
      { kind: 'move', paths: ['folder', 'go'] },
      { kind: 'remove', path: 'go' },
      { kind: 'terminal', cause: 'signal', exitCode: 137 },
      { command: 'sleep 99', cause: 'timeout' },
      { kind: 'write', error: expect.stringContaining('/proc/nothing') },
    ]);
  expect((await stepsOf(sandbox))[0]).not.toHaveProperty('stdout');
  // The record has taken nothing from the command's next reader.
  await expect((await commands.connect(unwatched.pid)).wait()).rejects.toMatchObject({ stdout: 'late\n' });

  const page = await server.api('GET', `/sandboxes/${sandbox.sandboxId}/steps?limit=2&nextToken=4`);
  expect([page.body.steps.map(({ number }) => number), page.headers.get('x-next-token')]).toEqual([[4, 5], '6']);
  await sandbox.kill();
});

test('a full disk and a fork bomb are named as causes', { tags: ['full'] }, async () => {
  const sandbox = await Sandbox.create(HOUR);
  const fill = 'n=0; for size in 1G 16M 64K; do while fallocate -l $size f$((n++)) 2>/dev/null; do :; done; done';
  for (const command of [`${fill}; exit 1`, 'rm f*', 'while :; do sleep 999 & done']) {
    await sandbox.commands.run(command, { timeoutMs: 0 }).catch(() => undefined);
  }
  await expect
    .poll(async () => (await stepsOf(sandbox)).map(({ cause }) => cause))
    .toEqual(['disk-full', null, 'too-many-processes']);
  await sandbox.kill();
});

test("a diff shows any sandbox's changes, also those in its cache, running, paused and in a fork", async () => {
  const sandbox = await Sandbox.create(HOUR);
  expect(await changesOf(sandbox)).toEqual([]);
  const script = [
    'mkdir -p tree/empty && echo one > tree/file && ln -s file tree/link && ln tree/file twin',
    // In place, and with neither its size nor its directory changed.
    'printf X | dd of=/etc/issue conv=notrunc status=none',
    'chmod 600 /etc/issue.net && touch /etc/passwd && rm /etc/debian_version && echo memory > /dev/shm/file',
  ];
  await sandbox.commands.run(script.join(' && '), { user: 'root', cwd: HOME });
  const [issue, net] = await Promise.all(['issue', 'issue.net'].map((name) => sandbox.files.getInfo(`/etc/${name}`)));
  const expected = [
    'deleted /etc/debian_version 0',
    `modified /etc/issue ${issue.size}`,
    `modified /etc/issue.net ${net.size}`,
    ...['tree 0', 'tree/empty 0', 'tree/file 4', 'tree/link 4', 'twin 4'].map((rest) => `added ${HOME}/${rest}`),
  ];
  const [fork] = await sandbox.fork();
  await sandbox.pause();
  expect(await changesOf(sandbox)).toEqual(expected);
  expect((await sandbox.getInfo()).state).toBe('paused');
  await sandbox.connect();
  expect(await changesOf(sandbox)).toEqual(expected);
  expect(await changesOf(sandbox, '?path=/etc/issue')).toEqual([expected[1]]);

  await fork.commands.run('echo two >> twin && mv tree/empty moved', { user: 'root', cwd: HOME });
  expect(await changesOf(fork)).toEqual(
    ['added moved 0', 'deleted tree/empty 0', 'modified tree/file 8', 'modified twin 8'].map((line) =>
      line.replace(' ', ` ${HOME}/`),
    ),
  );
  expect(await (await fileAt(fork, 0, `${HOME}/tree/link`)).text()).toBe('one\n');
  const statuses = [
    [0, '/nowhere'],
    [0, '/etc'],
    [0, 'relative'],
    [1, '/etc/issue'],
  ].map((call) => fileAt(fork, ...call));
  expect((await Promise.all(statuses)).map(({ status }) => status)).toEqual([404, 400, 400, 404]);
  await Promise.all([sandbox.kill(), fork.kill()]);
  expect((await get(`/sandboxes/${sandbox.sandboxId}/diff`)).message).toContain('aenv.checkpoints=true');
});

test('a dead VMM takes back only the step in flight, and a large file is read whole from a checkpoint', async () => {
  const sandbox = await Sandbox.create({ metadata: { 'aenv.checkpoints': 'true' }, ...HOUR });
  const content = randomBytes(5 * 2 ** 20);
  await sandbox.files.write('large', new Blob([content]));
  const begun = Promise.withResolvers();
  const inFlight = sandbox.commands.run('rm large; echo begun; sleep 999', { onStdout: begun.resolve });
  await begun.promise;
  process.kill(server.vmmOf(sandbox.sandboxId), 'SIGKILL');
  await expect(inFlight).rejects.toThrow('This step was interrupted');
  expect((await sandbox.files.getInfo('large')).size).toBe(content.length);
  expect(content.equals(await (await fileAt(sandbox, 1, `${HOME}/large`)).bytes())).toBe(true);
  await sandbox.kill();
});

test.for([
  ['tree-search.mjs', /^solved by: double, increment, double$/m],
  ['clean-grading.mjs', /^honest: passed\ncheating: passed in place, failed in a clean copy$/m],
])('the example %s runs', { tags: ['full'] }, async ([name, printed]) => {
  const example = join(import.meta.dirname, '../../examples', name);
  expect((await execa(process.execPath, [example], { env: server.env })).stdout).toMatch(printed);
  expect(await Sandbox.list().nextItems()).toEqual([]);
});
