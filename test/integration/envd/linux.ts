// What a guest can do that a container cannot, and where it must be no worse than one.
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { GUEST_NETWORK } from '../../../domain/guest.ts';
import { collect, type EnvdRig, EVENTUALLY } from './rig.ts';

export function linuxTests(rig: EnvdRig): void {
  const loaded = async () => (await rig.sh('cut -d" " -f1 /proc/modules')).split('\n');

  test('modules load when they are first needed, in an image that has no kmod', async () => {
    expect(await rig.sdk.files.exists('/bin/kmod')).toBe(false);
    expect(await loaded()).not.toEqual(expect.arrayContaining([expect.stringMatching(/bridge|dummy|netem|binfmt/)]));
    await rig.sh(`ip link add br9 type bridge; ip link add v9 type veth peer w9; ip link add d9 type dummy
      tc qdisc add dev d9 root netem delay 1ms; mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
      umount /proc/sys/fs/binfmt_misc; for device in br9 v9 d9; do ip link del $device; done`);
    expect(await loaded()).toEqual(expect.arrayContaining(['bridge', 'stp', 'dummy', 'sch_netem', 'binfmt_misc']));
  });

  test('tun, socket diagnostics and loop devices load by themselves, the first two also without root', async () => {
    await rig.run('exec 3<>/dev/net/tun; ss -tuxa');
    await rig.sh('truncate -s 1M /tmp/disk; losetup -d $(losetup --find --show /tmp/disk); rm /tmp/disk');
    expect(await loaded()).toEqual(expect.arrayContaining(['tun', 'tcp_diag', 'udp_diag', 'unix_diag', 'loop']));
  });

  test('modprobe loads with parameters, removes, and names what it cannot find', async () => {
    expect(await rig.sh('modprobe nbd nbds_max=3; cat /sys/module/nbd/parameters/nbds_max')).toBe('3');
    await rig.sh('modprobe -r nbd; modprobe -va fuse overlay; test -s /lib/modules/$(uname -r)/modules.dep.bin');
    expect(await loaded()).not.toContain('nbd');
    // As the package of the kernel's headers does.
    await rig.sh('ln -s /usr/src/headers /lib/modules/$(uname -r)/build');
    await expect(rig.sh('modprobe absent')).rejects.toThrow("this kernel has no module 'absent'");
    await expect(rig.run('/sbin/modprobe nbd')).rejects.toMatchObject({ stderr: expect.stringContaining('permitted') });
  });

  test('a module that no snapshot has read loads after a resume', { tags: ['full'] }, async () => {
    await rig.pauseAndResume();
    await rig.sh('ip link add link eth0 m9 type macvlan; ip link del m9');
  });

  test('the agent answers whatever the guest does to its network', { tags: ['full'] }, async () => {
    const { address, gateway } = GUEST_NETWORK;
    await rig.sh(`tc qdisc add dev eth0 root netem loss 100%; ip link add br9 type bridge; ip link set eth0 master br9
      ip address flush dev eth0; ip link set eth0 down`);
    await rig.pauseAndResume();
    expect(await rig.run('echo alive')).toBe('alive');
    await rig.sh(`tc qdisc del dev eth0 root; ip link del br9; ip link set eth0 up
      ip address add ${address}/30 dev eth0; ip route add default via ${gateway}`);
  });

  test('devices and files have the modes that they have in a container', async () => {
    const modes = {
      666: '/dev/fuse /dev/net/tun /dev/null /dev/tty /dev/ptmx',
      644: '/etc/hosts /etc/hostname /etc/resolv.conf /etc/profile.d/00-aenv-path.sh',
      755: '/dev /dev/net /dev/pts /lib/modules /sbin/modprobe',
      1777: '/dev/shm /dev/mqueue /tmp',
    };
    for (const [mode, paths] of Object.entries(modes)) {
      expect(await rig.sh(`stat -Lc %a ${paths} | sort -u`), paths).toBe(mode);
    }
    await rig.run('exec 3<>/dev/fuse');
  });

  test.each(['$HOSTNAME', '10.9.8.7'])('a server that is bound to %s is reached', async (address) => {
    await rig.sh('ip address replace 10.9.8.7/32 dev lo');
    const server = `use Socket; socket(S, PF_INET, SOCK_STREAM, 0); bind(S, sockaddr_in(3000, inet_aton(shift))) or die;
      listen(S, 1); accept(C, S); print C "here"`;
    const serving = rig.run(`perl -e '${server}' ${address}`);
    await expect.poll(() => rig.guest.agent.connectPort(3000).then(text), EVENTUALLY).toBe('here');
    await serving;
  });

  test("a command runs when the image's working directory is gone, unless it asks for that folder", async () => {
    rig.sandbox.workdir = '/tmp/deleted';
    await expect(rig.run('true', { cwd: '/tmp/deleted' })).rejects.toThrow("cwd '/tmp/deleted' does not exist");
    expect(await rig.run('pwd; mkdir /tmp/deleted')).toBe('/home/user');
    expect(await rig.run('pwd')).toBe('/tmp/deleted');
  });

  test('a terminal speaks UTF-8, unless the image has a language of its own', async () => {
    const charmap = async () => {
      const request = { process: { cmd: 'locale', args: ['charmap'] }, pty: { size: { cols: 80, rows: 24 } } };
      const events = await collect(await rig.stream('process.Process/Start', [request]));
      return events
        .map(({ event }) => atob(event?.data?.pty ?? ''))
        .join('')
        .trim();
    };
    expect(await charmap()).toBe('UTF-8');
    rig.sandbox.env = { LANG: 'C' };
    expect(await charmap()).toBe('ANSI_X3.4-1968');
  });
}
