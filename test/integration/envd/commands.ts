import { createHash, randomBytes } from 'node:crypto';
import { AuthenticationError, CommandExitError, InvalidArgumentError, NotFoundError, TimeoutError } from 'e2b';
import { expect, test } from 'vitest';
import { collect, type EnvdRig, EVENTUALLY } from './rig.ts';

const base64 = (text: string) => Buffer.from(text).toString('base64');

export function commandTests(rig: EnvdRig): void {
  const alive = async (name: string) => Number(await rig.sh(`pgrep -cxf '${name}' || true`));

  test('stdout, stderr and the exit code arrive apart', async () => {
    expect(await rig.sdk.commands.run('echo "héllo 😀"; echo oops >/dev/stderr')).toMatchObject({
      exitCode: 0,
      stdout: 'héllo 😀\n',
      stderr: 'oops\n',
    });
    const failure = await rig.run('echo before; exit 3').catch((error: unknown) => error);
    expect(failure).toBeInstanceOf(CommandExitError);
    expect(failure).toMatchObject({ exitCode: 3, message: 'exit status 3', stdout: 'before\n' });
    await expect(rig.run('kill -TERM $$')).rejects.toMatchObject({ exitCode: -1, error: 'signal: terminated' });
  });

  test("the command's variables beat the sandbox's, which beat the user's", async () => {
    rig.sandbox.env = { ...rig.sandbox.env, LOGNAME: 'other' };
    const shown = await rig.run('echo $HOME $USER $LOGNAME $FROM_SANDBOX $BOTH', { envs: { BOTH: 'command' } });
    expect(shown).toBe('/home/user user other sandbox command');
  });

  test("the directory is the request's, else the workdir, else the home", async () => {
    expect(await rig.run('pwd')).toBe('/home/user');
    rig.sandbox.workdir = '/code';
    expect(await rig.run('pwd')).toBe('/code');
    expect(await rig.run('pwd', { cwd: '~/..' })).toBe('/home');
    await expect(rig.run('pwd', { cwd: '/missing' })).rejects.toThrow(InvalidArgumentError);
  });

  test('a user is a name, a uid or uid:gid, and works as soon as it is added', async () => {
    await expect(rig.run('id', { user: 'ann' })).rejects.toThrow(AuthenticationError);
    await expect(rig.run('id', { user: 'ann' })).rejects.toThrow("invalid username: 'ann'");
    await rig.run('sudo useradd -m -u 1500 -G sudo ann');
    const who = (user: string) => rig.run('echo $UID $(id -G) $HOME $PWD', { user });
    expect(await who('ann')).toBe('1500 1500 27 /home/ann /home/ann');
    expect(await who('1500')).toBe('1500 1500 27 /home/ann /home/ann');
    expect(await who('1500:100')).toBe('1500 100 /home/ann /home/ann');
    expect(await who('4242:4343')).toBe('4242 4343 / /');
    expect(await who('root')).toBe('0 0 /root /root');
    expect(await who('nobody')).toBe('65534 65534 /nonexistent /');
  });

  test('stdin carries any bytes, more than a pipe holds, until it is closed', async () => {
    const bytes = randomBytes(600_000);
    const command = await rig.sdk.commands.run('sha256sum', { background: true, stdin: true });
    await command.sendStdin('');
    await command.sendStdin(bytes);
    await command.closeStdin();
    expect((await command.wait()).stdout).toContain(createHash('sha256').update(bytes).digest('hex'));
    expect(await rig.run('cat; echo no stdin')).toBe('no stdin');
  });

  test('streamed input arrives while its stream is open', async () => {
    const command = await rig.sdk.commands.run('cat', { background: true, stdin: true });
    const input = rig.sdk.commands.streamInput(command.pid);
    await input.send('first');
    await expect.poll(() => command.stdout, EVENTUALLY).toBe('first');
    await input.close();
    await command.closeStdin();
    await command.wait();
    await expect(rig.sdk.commands.streamInput(command.pid).close()).rejects.toThrow(NotFoundError);
  });

  test('a running command is listed, has a second reader, and is killed with its children', async () => {
    const script = 'sleep 901; true';
    const command = await rig.sdk.commands.run(script, { background: true, cwd: '/tmp', envs: { A: 'b' } });
    expect(await rig.sdk.commands.list()).toEqual([
      { pid: command.pid, cmd: '/bin/bash', args: ['-l', '-c', script], envs: { A: 'b' }, cwd: '/tmp' },
    ]);
    await expect(command.sendStdin('x')).rejects.toThrow(InvalidArgumentError);
    await expect(rig.sdk.pty.resize(command.pid, { cols: 1, rows: 1 })).rejects.toThrow(InvalidArgumentError);
    const second = await rig.sdk.commands.connect(command.pid);
    await expect.poll(() => alive('sleep 901'), EVENTUALLY).toBe(1);

    expect(await command.kill()).toBe(true);
    for (const reader of [command, second]) {
      await expect(reader.wait()).rejects.toMatchObject({ exitCode: -1, error: 'signal: killed' });
    }
    expect(await alive('sleep 901')).toBe(0);
    expect(await rig.sdk.commands.list()).toEqual([]);
    expect(await command.kill()).toBe(false);
  });

  test('an unknown process is not found', async () => {
    expect(await rig.sdk.commands.kill(999_999)).toBe(false);
    await expect(rig.sdk.commands.connect(999_999)).rejects.toThrow(NotFoundError);
    await expect(rig.sdk.commands.sendStdin(999_999, 'x')).rejects.toThrow(NotFoundError);
    await expect(rig.sdk.commands.closeStdin(999_999)).rejects.toThrow(NotFoundError);
  });

  test('a timeout kills all that the command started, and a later reader is told why', async () => {
    const script = 'sleep 902 & setsid sleep 902 & echo started; wait';
    const command = await rig.sdk.commands.run(script, { background: true, timeoutMs: 2000 });
    await expect(command.wait()).rejects.toThrow(TimeoutError);
    await expect((await rig.sdk.commands.connect(command.pid)).wait()).rejects.toThrow('its timeout passed');
    expect(await alive('sleep 902')).toBe(0);
  });

  test("a reader's timeout leaves the command running", async () => {
    const command = await rig.sdk.commands.run('cat', { background: true, stdin: true });
    const reader = await rig.sdk.commands.connect(command.pid, { timeoutMs: 3000 });
    await expect(reader.wait()).rejects.toThrow(TimeoutError);
    await command.closeStdin();
    expect((await command.wait()).exitCode).toBe(0);
  });

  test('what a command leaves in the background does not hold up its end, and can still write', async () => {
    await rig.sh('mkfifo -m 666 /tmp/go');
    expect(await rig.run('setsid sh -c "read x </tmp/go; echo late && exec sleep 903" & echo done')).toBe('done');
    await rig.sh('echo >/tmp/go');
    await expect.poll(() => alive('sleep 903'), EVENTUALLY).toBe(1);
    await rig.sh("kill $(pgrep -xf 'sleep 903')");
  });

  test('a terminal has a size, takes Ctrl-C, and can be left and joined again', async () => {
    let screen = '';
    const onData = (data: Uint8Array) => void (screen += Buffer.from(data).toString());
    const terminal = await rig.sdk.pty.create({ cols: 80, rows: 24, onData, envs: { ABC: '123' } });
    const type = (text: string) => rig.sdk.pty.sendInput(terminal.pid, Buffer.from(text));
    await type('echo $ABC $(stty size) $(tty); sleep 904\n');
    await expect.poll(() => screen, EVENTUALLY).toMatch(/123 24 80 \/dev\/pts\/\d/);
    await expect.poll(() => alive('sleep 904'), EVENTUALLY).toBe(1);
    await expect(rig.sdk.commands.closeStdin(terminal.pid)).rejects.toThrow('Ctrl-D');

    await terminal.disconnect();
    await rig.sdk.pty.resize(terminal.pid, { cols: 100, rows: 30 });
    const again = await rig.sdk.pty.connect(terminal.pid, { onData });
    await type('\x03');
    await expect.poll(() => alive('sleep 904'), EVENTUALLY).toBe(0);
    await type('stty size; exit 7\n');
    await expect(again.wait()).rejects.toMatchObject({ exitCode: 7 });
    expect(screen).toContain('30 100');
  });

  test('killing a terminal ends the program in its foreground', async () => {
    const terminal = await rig.sdk.pty.create({ cols: 80, rows: 24, onData: () => undefined });
    await rig.sdk.pty.sendInput(terminal.pid, Buffer.from('sleep 905\n'));
    await expect.poll(() => alive('sleep 905'), EVENTUALLY).toBe(1);
    expect(await rig.sdk.pty.kill(terminal.pid)).toBe(true);
    await expect.poll(() => alive('sleep 905'), EVENTUALLY).toBe(0);
  });

  test('a tag selects a process for StreamInput and SIGTERM, and silence brings keepalives', async () => {
    const process = { tag: 'tagged' };
    const start = { process: { cmd: 'cat' }, ...process };
    const events = await rig.stream('process.Process/Start', [start], { 'Keepalive-Ping-Interval': '1' });
    expect((await events.next()).value).toEqual({ event: { start: { pid: expect.any(Number) as number } } });
    expect((await events.next()).value).toEqual({ event: { keepalive: {} } });
    expect(await rig.sdk.commands.list()).toMatchObject([{ tag: 'tagged', cmd: 'cat' }]);

    const input = [{ start: { process } }, { keepalive: {} }, { data: { input: { stdin: base64('typed') } } }];
    expect(await collect(await rig.stream('process.Process/StreamInput', input))).toEqual([{}, { closing: {} }]);
    let echoed;
    do echoed = (await events.next()).value;
    while (JSON.stringify(echoed).includes('keepalive'));
    expect(echoed).toEqual({ event: { data: { stdout: base64('typed') } } });

    const signalled = await rig.unary('process.Process/SendSignal', { process, signal: 'SIGNAL_SIGTERM' });
    expect(signalled).toEqual({ status: 200, body: {} });
    const status = 'signal: terminated';
    expect((await collect(events)).slice(-2)).toEqual([
      { event: { end: { exitCode: -1, exited: false, status, error: status } } },
      { closing: {} },
    ]);
  });

  test('a file that is no program cannot be run', async () => {
    expect(await collect(await rig.stream('process.Process/Start', [{ process: { cmd: '/etc/passwd' } }]))).toEqual([
      { closing: { error: { code: 'permission_denied', message: "cannot run '/etc/passwd': Permission denied" } } },
    ]);
  });

  test.each([
    ['a missing program', { cmd: 'no-such-program' }, 'no-such-program'],
    ['a NUL byte', { cmd: 'echo', args: ['a\0b'] }, 'process.args.0'],
    ['a bad variable name', { cmd: 'true', envs: { 'A=B': 'c' } }, 'process.envs'],
    ['an argument that the kernel refuses', { cmd: 'echo', args: ['x'.repeat(200_000)] }, 'too long'],
  ])('%s is an invalid argument', async (_name, process, message) => {
    expect(await collect(await rig.stream('process.Process/Start', [{ process }]))).toEqual([
      { closing: { error: { code: 'invalid_argument', message: expect.stringContaining(message) as string } } },
    ]);
  });
}
