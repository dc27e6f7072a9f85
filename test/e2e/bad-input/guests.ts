import { readlinkSync, statSync } from 'node:fs';
import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { eventually, output } from '../../support/server.ts';

/** Takes over the agent's own connection to the host, and writes there. */
const GARBLE = `
import ctypes, os, socket
libc, agent = ctypes.CDLL(None), os.pidfd_open(1)
for name in os.listdir('/proc/1/fd'):
    try:
        link = socket.socket(fileno=libc.syscall(438, agent, int(name), 0))
        if link.family == socket.AF_INET and link.getpeername():
            link.setblocking(True)
            link.sendall(bytes(range(255, 0, -1)) * 1000)
    except (OSError, ValueError):
        pass
`;

export function guestTests(world) {
  async function expectOthersUnharmed() {
    expect(await output(world.bystander, 'echo alive')).toBe('alive');
    await world.bystander.pause();
    await world.bystander.connect({ timeoutMs: 3_600_000 });
  }

  test('one that floods its console and its output fills neither the disk nor the server, and can be paused', async () => {
    const sandbox = await Sandbox.create();
    const log = readlinkSync(`/proc/${world.server.vmmOf(sandbox.sandboxId)}/fd/2`);
    const options = { user: 'root', background: true, timeoutMs: 0 };
    await sandbox.commands.run('yes > /dev/ttyS0', options);
    await (await sandbox.commands.run('yes', options)).disconnect();
    let largest = 0;
    await eventually(() => {
      const { size } = statSync(log);
      largest = Math.max(largest, size);
      return size < largest;
    }, 200_000);
    expect(largest).toBeLessThan(4 << 20);
    await expectOthersUnharmed();
    await sandbox.pause();
    await sandbox.kill();
  });

  test('one whose agent sends nonsense loses its own calls, and can be killed', async () => {
    const sandbox = await Sandbox.create();
    await sandbox.files.write('garble.py', GARBLE);
    await expect(sandbox.commands.run('python3 /home/user/garble.py; sleep 60', { user: 'root' })).rejects.toThrow(
      /a frame of kind 255/,
    );
    await expectOthersUnharmed();
    expect(await sandbox.kill()).toBe(true);
  });
}
