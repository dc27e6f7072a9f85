// One tour of the API for each SDK. Other suites test each feature in depth, with the newest.
import { join } from 'node:path';
import * as newest from 'e2b';
import * as beforeV2 from 'e2b-before-v2';
import { expect, test } from 'vitest';
import { eventually, output } from '../../support/server.ts';
import { PYTHON_FLAVOURS } from './world.ts';

async function useCommands({ CommandExitError }, sandbox) {
  const options = { envs: { B: 'command' }, user: 'root', cwd: '/tmp' };
  const failure = await sandbox.commands.run('echo $A $B $USER $PWD; echo no >&2; exit 3', options).catch((e) => e);
  expect(failure).toBeInstanceOf(CommandExitError);
  expect(failure).toMatchObject({ stdout: 'sandbox command root /tmp\n', stderr: 'no\n', exitCode: 3 });

  let screen = '';
  const terminal = await sandbox.pty.create({ cols: 91, rows: 17, onData: (bytes) => (screen += Buffer.from(bytes)) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'));
  await terminal.wait();
  expect(screen).toContain('17 91');
}

async function useFiles({ FileNotFoundError }, sandbox) {
  const seen = [];
  await sandbox.files.makeDir('work');
  const watch = await sandbox.files.watchDir('work', ({ name }) => seen.push(name));
  await sandbox.files.write([
    { path: 'work/ü.txt', data: 'text' },
    { path: 'work/bytes', data: new Uint8Array([0, 255]).buffer },
  ]);
  await eventually(() => seen.includes('ü.txt'));
  await watch.stop();
  await sandbox.files.rename('work/ü.txt', 'work/a.txt');
  expect(await sandbox.files.read('work/bytes', { format: 'bytes' })).toEqual(new Uint8Array([0, 255]));
  await sandbox.files.remove('work/bytes');
  expect(await sandbox.files.list('work')).toMatchObject([{ name: 'a.txt', type: 'file', size: 4, owner: 'user' }]);
  await expect(sandbox.files.read('work/bytes')).rejects.toBeInstanceOf(FileNotFoundError);
  expect(await (await fetch(await sandbox.downloadUrl('work/a.txt'))).text()).toBe('text');
}

export function sdks(world) {
  test.for([
    ['the newest JS SDK', newest],
    ['a JS SDK from before the /v2 routes', beforeV2],
  ])('%s', async ([name, sdk]) => {
    const { Sandbox } = sdk;
    const metadata = { client: name };
    const sandbox = await Sandbox.create({ metadata, envs: { A: 'sandbox' } });
    const { sandboxId } = sandbox;
    await useCommands(sdk, sandbox);
    await useFiles(sdk, sandbox);

    await sandbox.setTimeout(3_600_000);
    const info = await sandbox.getInfo();
    expect(info).toMatchObject({ sandboxId, name: 'base', state: 'running', metadata, memoryMB: 512 });
    expect(info.endAt - info.startedAt).toBeGreaterThanOrEqual(3_600_000);
    await sandbox.updateNetwork({ denyOut: ['0.0.0.0/0'] });
    expect((await sandbox.getInfo()).network.denyOut).toEqual(['0.0.0.0/0']);

    const { pid } = await sandbox.commands.run('cat', { background: true, stdin: true, timeoutMs: 0 });
    expect(await sandbox.pause()).toBe(true);
    expect(await Sandbox.list({ query: { metadata } }).nextItems()).toMatchObject([{ sandboxId, state: 'paused' }]);
    const resumed = await Sandbox.connect(sandboxId);
    const cat = await resumed.commands.connect(pid);
    await resumed.commands.sendStdin(pid, 'still here');
    await resumed.commands.closeStdin(pid);
    expect((await cat.wait()).stdout).toBe('still here');

    const { snapshotId } = await resumed.createSnapshot();
    expect(await resumed.listSnapshots().nextItems()).toMatchObject([{ snapshotId }]);
    const [fork] = await resumed.fork();
    expect(await output(fork, 'echo $A $(<work/a.txt)')).toBe('sandbox text');
    expect(await Promise.all([fork.kill(), resumed.kill(), Sandbox.deleteSnapshot(snapshotId)])).not.toContain(false);

    expect([await sandbox.isRunning(), await sandbox.kill()]).toEqual([false, false]);
    await expect(Sandbox.connect(sandboxId)).rejects.toBeInstanceOf(sdk.SandboxNotFoundError);
    await expect(Sandbox.create({ apiKey: 'e2b_00' })).rejects.toBeInstanceOf(sdk.AuthenticationError);
  });

  for (const [flavour, tags] of PYTHON_FLAVOURS) {
    test(`the newest Python SDK's ${flavour}`, { tags }, async () => {
      expect((await world.python([join(import.meta.dirname, 'tour.py'), flavour])).stdout).toBe('done');
    });
  }
}
