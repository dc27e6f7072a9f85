// What must outlast a long wait. It all begins before the suite's other tests, so that their time counts.
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox, TimeoutError } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { eventually, output } from '../../support/server.ts';
import { LONG_LIVED, sized } from '../../support/size.ts';

/** Long enough for a command to end within it on a busy machine. */
const TIMEOUT_MS = 15_000;
/** At full size it is past the five minutes of Node's server and of undici, and the half minute until Node checks. */
const WAIT_MS = sized(TIMEOUT_MS, 335_000);

/** Adds the hooks to the suite, and gives the function that adds the tests. */
export function longWaitTests() {
  const waiting = { background: true, stdin: true, timeoutMs: 0 };
  let sandbox, abandoned, silent, upload, rest, waitIsOver;

  beforeAll(async () => {
    sandbox = await Sandbox.create(LONG_LIVED);
    abandoned = await sandbox.commands.run('echo seen; read go; echo unseen; echo problem >&2; exit 5', waiting);
    await eventually(() => abandoned.stdout === 'seen\n');
    await abandoned.disconnect();

    silent = await sandbox.commands.run('read line; echo $line', waiting);
    const content = new TransformStream();
    rest = content.writable.getWriter();
    upload = sandbox.files.write('slow', content.readable).catch((error) => error);
    await rest.write(Buffer.from('begun, '));
    await eventually(() => sandbox.files.exists('slow'));

    await sandbox.commands.run('setsid sleep 9991 &', { timeoutMs: TIMEOUT_MS });
    await sandbox.commands.sendStdin(abandoned.pid, '\n');
    await eventually(async () => (await sandbox.commands.list()).every(({ pid }) => pid !== abandoned.pid));
    waitIsOver = sleep(WAIT_MS, undefined, { ref: false });
  });
  afterAll(() => sandbox?.kill());

  return () => {
    test('a timeout leaves no process of its command, and spares what an earlier one left in the background', async () => {
      await expect(sandbox.commands.run('sleep 9992 & wait', { timeoutMs: 2000 })).rejects.toThrow(TimeoutError);
      await waitIsOver;
      const sleepers = () => output(sandbox, 'ps -C sleep -o args=');
      await expect.poll(sleepers, { timeout: 60_000 }).toBe('sleep 9991');
    });

    test('a command that ended long ago gives its exit code, and the output that no client has received', async () => {
      await waitIsOver;
      const result = { exitCode: 5, stdout: 'unseen\n', stderr: 'problem\n' };
      await expect((await sandbox.commands.connect(abandoned.pid)).wait()).rejects.toMatchObject(result);
    });

    test('the stream of a silent command and an upload that stalled go on', async () => {
      await waitIsOver;
      await silent.sendStdin('heard\n');
      expect((await silent.wait()).stdout).toBe('heard\n');
      await rest.write(Buffer.from('and ended'));
      await rest.close();
      expect(await upload).toMatchObject({ name: 'slow' });
      expect(await sandbox.files.read('slow')).toBe('begun, and ended');
    });
  };
}
