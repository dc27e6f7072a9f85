// Backpressure, and output that outlives its reader.
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { type IncomingMessage, request } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { TimeoutError } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { MIB } from '../../support/machines.ts';
import { collect, type EnvdRig, envelope, EVENTUALLY, MEMORY_MIB, TOKEN } from './rig.ts';

/** The sockets' buffers in the kernel, with room to spare. */
const IN_FLIGHT_BYTES = 16 * MIB;
const UPLOAD_MIB = 4;

/** The value of a counter once it has stopped growing. */
async function plateau(count: () => Promise<number> | number): Promise<number> {
  for (let before = 0; ;) {
    await sleep(300);
    const now = await count();
    if (now > 0 && now === before) return now;
    before = now;
  }
}

export function streamTests(rig: EnvdRig): void {
  const procField = async (path: string, name: string) =>
    Number(new RegExp(`^${name}:\\s+(\\d+)`, 'm').exec(await rig.sdk.files.read(`/proc/${path}`))?.[1]);
  const agentBytes = async () => (await procField('1/status', 'RssAnon')) * 1024;
  const ended = (pid: number) =>
    expect.poll(async () => (await rig.sdk.commands.list()).some((one) => one.pid === pid), EVENTUALLY).toBe(false);

  function open(path: string, method = 'POST', type = 'application/connect+json') {
    const headers = { 'X-Access-Token': TOKEN, 'Content-Type': type };
    const sending = request(rig.url + path, { method, headers, agent: false }).on('error', () => undefined);
    onTestFinished(() => void sending.destroy());
    return sending;
  }

  async function neverRead(path: string, message?: object): Promise<IncomingMessage> {
    const sending = open(path, message ? 'POST' : 'GET').end(message && envelope(message));
    const [response] = (await once(sending, 'response')) as [IncomingMessage];
    return response.on('error', () => undefined);
  }

  /** Starts a script that goes on only once its client has left. */
  async function runUnwatched(script: string): Promise<number> {
    const options = { background: true, stdin: true } as const;
    const command = await rig.sdk.commands.run(`echo seen; read go; ${script}`, options);
    await expect.poll(() => command.stdout, EVENTUALLY).toBe('seen\n');
    await command.disconnect();
    await rig.restartHost();
    await rig.sdk.commands.sendStdin(command.pid, '\n');
    await ended(command.pid);
    return command.pid;
  }

  test('a reader that never reads holds its command, but neither a second reader nor other calls', async () => {
    await neverRead('/process.Process/Start', { process: { cmd: 'yes' }, tag: 'flood' });
    const pid = (await rig.sdk.commands.list()).find(({ tag }) => tag === 'flood')?.pid ?? 0;
    expect(await plateau(() => procField(`${pid}/io`, 'wchar'))).toBeLessThan(IN_FLIGHT_BYTES);

    let received = 0;
    const second = await rig.sdk.commands.connect(pid, { onStdout: (text) => void (received += text.length) });
    await expect.poll(() => received, EVENTUALLY).toBeGreaterThan(12 * MIB);
    expect(await agentBytes()).toBeLessThan(10 * MIB);
    await second.kill();
    await expect(second.wait()).rejects.toThrow('killed');
  });

  test('a download that is not read stops reading its file, and closes it when the client leaves', async () => {
    await rig.sh('truncate -s 4G /sparse');
    const before = await procField('1/io', 'rchar');
    const response = await neverRead('/files?path=/sparse');
    expect(response.headers['content-length']).toBe(String(2 ** 32));
    const readMiB = async () => Math.floor(((await procField('1/io', 'rchar')) - before) / MIB);
    expect(await plateau(readMiB)).toBeLessThan(IN_FLIGHT_BYTES / MIB);
    response.destroy();
    await expect.poll(() => rig.sh('ls -l /proc/1/fd'), EVENTUALLY).not.toContain('/sparse');
  });

  test('input for a command that does not read is not taken from the client', async () => {
    const command = await rig.sdk.commands.run('sleep 906', { background: true, stdin: true });
    const sending = open('/process.Process/StreamInput');
    sending.write(envelope({ start: { process: { pid: command.pid } } }));
    const piece = envelope({ data: { input: { stdin: Buffer.alloc(60_000).toString('base64') } } });
    let sent = 0;
    const send = (error?: Error | null): void => {
      if (!error && (sent += piece.length) < 2 * IN_FLIGHT_BYTES) sending.write(piece, send);
    };
    send();
    expect(await plateau(() => sent)).toBeLessThan(IN_FLIGHT_BYTES);
    await command.kill();
  });

  test.each(['multipart/form-data; boundary=cut-here', 'application/octet-stream'])(
    'an upload as %s reaches the disk before its end has been sent',
    async (type) => {
      const [block, hash] = [randomBytes(MIB), createHash('sha256')];
      const isForm = type.startsWith('multipart');
      await rig.sdk.files.write('/large', '');
      const sending = open('/files?path=/large', 'POST', type);
      const answer = once(sending, 'response') as Promise<[IncomingMessage]>;
      if (isForm) sending.write('--cut-here\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n');
      for (let count = 0; count < UPLOAD_MIB; count++) {
        block.writeUInt32BE(count);
        hash.update(block);
        await new Promise((resolve) => sending.write(block, resolve));
      }
      const size = async () => (await rig.sdk.files.getInfo('/large')).size;
      await expect.poll(size, EVENTUALLY).toBeGreaterThan((UPLOAD_MIB - 1) * MIB);
      sending.end(isForm ? '\r\n--cut-here--\r\n' : '');
      expect((await answer)[0].statusCode).toBe(200);

      const back = createHash('sha256');
      for await (const bytes of await rig.sdk.files.read('/large', { format: 'stream' })) back.update(bytes);
      expect(back.digest('hex')).toBe(hash.digest('hex'));
    },
  );

  test('a slow reader loses nothing, not even what a helper writes after the shell has ended', async () => {
    let received = 0;
    const start = { command: '/bin/bash', args: ['-c', 'exec > >(cat | cat); head -c 1500000 /dev/zero'] };
    const process = await rig.guest.agent.processes.start(start);
    const exit = await process.wait(async (data) => {
      received += data.length;
      if (received > 1_000_000) await sleep(150);
    });
    expect([exit.code, received]).toEqual([0, 1_500_000]);
  });

  test('a busy program in the background does not hold up the end for ever', async () => {
    expect(await rig.run('(while :; do :; done) & echo $! >/tmp/busy; echo done')).toBe('done');
    await rig.sh('kill $(cat /tmp/busy)');
  });

  test('a new host delivers the exit code, and once the output that nobody received', async () => {
    const pid = await runUnwatched('echo unseen; echo problem >&2; exit 5');
    const result = async () => (await rig.sdk.commands.connect(pid)).wait();
    await expect(result()).rejects.toMatchObject({ exitCode: 5, stdout: 'unseen\n', stderr: 'problem\n' });
    await expect(result()).rejects.toMatchObject({ exitCode: 5, stdout: '', stderr: '' });
  });

  test('with no reader a command runs on, and its last 4 MiB are kept', async () => {
    const pid = await runUnwatched('head -c 12M /dev/zero; echo -n last');
    const [first, ...rest] = (await collect(await rig.stream('process.Process/Connect', [{ process: { pid } }]))) as {
      event?: { start?: { droppedBytes: number }; data?: { stdout: string } };
    }[];
    const kept = Buffer.concat(rest.map(({ event }) => Buffer.from(event?.data?.stdout ?? '', 'base64')));
    expect(kept.subarray(-4).toString()).toBe('last');
    expect(kept.length).toBeGreaterThan(3.8 * MIB);
    expect(kept.length).toBeLessThanOrEqual(4 * MIB);
    expect(kept.length + (first?.event?.start?.droppedBytes ?? 0)).toBe(12 * MIB + 4);
  });

  test(
    "floods together keep a bounded amount, and do not push out a quiet command's line",
    { tags: ['full'] },
    async () => {
      const quiet = await runUnwatched('echo precious');
      for (let count = 0; count < 8; count++) {
        const flood = await rig.guest.agent.processes.start({ command: 'head', args: ['-c', '5M', '/dev/zero'] });
        flood.detach();
        await ended(flood.pid);
      }
      expect(await agentBytes()).toBeLessThan((MEMORY_MIB / 16 + 8) * MIB);
      expect((await (await rig.sdk.commands.connect(quiet)).wait()).stdout).toBe('precious\n');
    },
  );

  test('output that is held for a pause that then fails goes on in the same stream', async () => {
    const { agent } = rig.guest;
    const command = await rig.sdk.commands.run('read line; echo $line', { background: true, stdin: true });
    await agent.holdOutput();
    await command.sendStdin('held\n');
    await ended(command.pid);
    expect(command.stdout).toBe('');
    agent.processes.setOutputHeld(false);
    expect((await command.wait()).stdout).toBe('held\n');
  });

  test('a pause cuts the stream; afterwards output flows on without a gap or a repeat, beside a reader that never reads', async () => {
    const script = 'for ((i = 0; ; i++)); do echo $i; read -t 0.01; done';
    const before = await rig.sdk.commands.run(script, { background: true, stdin: true });
    await expect.poll(() => before.stdout, EVENTUALLY).toContain('\n5\n');
    await rig.pauseAndResume();
    await expect(before.wait()).rejects.toThrow(TimeoutError);

    const after = await rig.sdk.commands.connect(before.pid);
    await expect.poll(() => after.stdout.length, EVENTUALLY).toBeGreaterThan(0);
    await neverRead('/process.Process/Connect', { process: { pid: before.pid } });
    const length = after.stdout.length;
    await expect.poll(() => after.stdout.length, EVENTUALLY).toBeGreaterThan(length + 50);
    await after.kill();
    const numbers = (before.stdout + after.stdout).trim().split('\n');
    expect(numbers).toEqual(numbers.map((_, index) => String(index)));
  });
}
