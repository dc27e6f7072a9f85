// An image that holds one static program and little else.
import { randomUUID } from 'node:crypto';
import { copyFile, mkdir, symlink, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { InvalidArgumentError } from 'e2b';
import { execa } from 'execa';
import { beforeAll, beforeEach, expect, test } from 'vitest';
import { GUEST_NETWORK } from '../../../domain/guest.ts';
import { searchPath } from '../../../host/setup/programs.ts';
import { busyboxProgram } from '../../support/image-systems.ts';
import { MIB } from '../../support/machines.ts';
import { type EnvdRig, MEMORY_MIB } from './rig.ts';

export function bareImageTests(rig: EnvdRig): void {
  beforeAll(async () => {
    const { directory, tools, blocks } = rig.machines;
    const [root, image, id] = [join(directory, 'bare'), join(directory, 'bare.ext4'), randomUUID()];
    await mkdir(join(root, 'etc'), { recursive: true });
    await copyFile(await busyboxProgram(), join(root, 'busybox'));
    await symlink('/run/systemd/resolve/stub-resolv.conf', join(root, 'etc/resolv.conf'));
    await writeFile(join(root, 'etc/profile'), 'export PATH=/bin\n');
    await execa('mke2fs', ['-t', 'ext4', '-b', '4096', '-d', root, image, '32M'], { env: { PATH: searchPath() } });
    await execa(join(tools.nativeDir, 'aenv-blockd'), ['import', image, blocks.layerPath(id), id]);
    rig.serve(await rig.machines.boot({ memoryMiB: MEMORY_MIB, disk: { layers: [{ id }], bytes: 32 * MIB } }));
  });
  beforeEach(() => {
    rig.sandbox.user = 'root';
  });

  test('without a shell, files and programs work, and a command says what is missing', async () => {
    await expect(rig.run('true')).rejects.toThrow(InvalidArgumentError);
    await expect(rig.run('true')).rejects.toThrow('has no shell');
    expect(await rig.guest.agent.run({ command: '/busybox', args: ['true'] })).toEqual({ exitCode: 0 });
    expect((await rig.sdk.files.write('x', 'x')).path).toBe('/root/x');
    expect(await rig.sdk.files.read('/etc/resolv.conf')).toBe(`nameserver ${GUEST_NETWORK.gateway}\n`);
    expect(await rig.sdk.files.read('/etc/hosts')).toContain(rig.guest.name);
    expect(await rig.sdk.files.getInfo('/tmp')).toMatchObject({ mode: 0o777 });
  });

  test("without bash, commands and terminals use sh, with the image's PATH", async () => {
    await rig.sdk.files.makeDir('/bin');
    await rig.guest.agent.run({ command: '/busybox', args: ['--install', '-s', '/bin'] });
    rig.sandbox.env = { PATH: '/opt/x/bin:/bin' };
    expect(await rig.run('echo $0 $PATH $(id -u)', { user: '1234' })).toBe('/bin/sh /opt/x/bin:/bin 1234');
    const terminal = await rig.sdk.pty.create({ cols: 80, rows: 24, onData: () => undefined });
    await rig.sdk.pty.sendInput(terminal.pid, Buffer.from('exit 4\n'));
    await expect(terminal.wait()).rejects.toMatchObject({ exitCode: 4 });
  });
}
