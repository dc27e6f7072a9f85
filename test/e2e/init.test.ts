// Guests whose init is systemd. Later tests build on earlier ones.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox, Template, Volume } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { DOCKER_PATH } from '../support/image-systems.ts';
import { directory, file, image, layer, whiteout } from '../support/images.ts';
import { eventually, output } from '../support/server.ts';
import { systemdFiles, systemdLayer } from '../support/systemd-image.ts';
import { User } from './cli-user.ts';
import { World } from './templates/world.ts';

const ROOT = { user: 'root' };
const HOUR = { timeoutMs: 3_600_000 };
const EXECUTABLE = { mode: 0o755 };

const SERVER = `#!/usr/bin/perl
use IO::Socket::INET;
$server = IO::Socket::INET->new(LocalPort => 8000, Listen => 5, ReuseAddr => 1) or die;
while ($client = $server->accept) { while (<$client>) { last if /^\\r$/ } print $client "HTTP/1.0 200 OK\\r\\n\\r\\n$$"; close $client }
`;
const unit = (command) => `[Service]\n${command}\n[Install]\nWantedBy=multi-user.target\n`;

const world = new World();
const user = new User();
let sandbox;

beforeAll(async () => {
  await world.start();
  const services = layer([
    file('usr/local/bin/web', SERVER, EXECUTABLE),
    file('etc/systemd/system/web.service', unit('ExecStart=/usr/local/bin/web')),
    file('etc/systemd/system/broken.service', unit('Type=oneshot\nExecStart=/bin/false')),
    directory('run/app', { mode: 0o750, uid: 7 }),
    file('tmp/from-image', 'kept'),
  ]);
  const settings = { Env: [DOCKER_PATH], Cmd: ['/sbin/init'] };
  await world.registry.push('library/systemd:1', image([await systemdLayer(), services], settings));
  await user.ok('auth', '--url', world.server.url, '--key', world.server.env.E2B_API_KEY);
});
afterAll(() => world.stop());

const initOf = (guest) => output(guest, 'cat /proc/1/comm');
async function webPid({ sandboxId }) {
  const headers = { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': '8000' };
  const response = await fetch(world.server.url, { headers });
  return response.ok ? response.text() : undefined;
}

test("an SDK build runs the image's enabled services, in its later steps and in each sandbox", async () => {
  const template = Template()
    .fromImage('systemd:1')
    .runCmd('systemctl enable web broken', ROOT)
    .runCmd('systemctl is-active web >/seen', ROOT);
  const { log } = await world.build(template, 'services');
  expect(log).toContain('Warning: These units failed: broken.service.');

  sandbox = await Sandbox.create('services', HOUR);
  expect(await initOf(sandbox)).toBe('systemd');
  expect(await output(sandbox, 'cat /seen /tmp/from-image; echo; stat -c %a:%u /run/app')).toBe('active\nkept\n750:7');
  expect(await output(sandbox, 'hostname; cat /etc/hostname')).toBe(`${sandbox.sandboxId}\n${sandbox.sandboxId}`);
  const before = await eventually(() => webPid(sandbox));
  expect(await output(sandbox, 'systemctl show --value -p MainPID web', ROOT)).toBe(before);
  await output(sandbox, 'systemctl daemon-reload; systemctl restart web', ROOT);
  await expect.poll(() => webPid(sandbox)).toBe(await output(sandbox, 'systemctl show --value -p MainPID web', ROOT));
  expect(await webPid(sandbox)).not.toBe(before);
});

test('commands, files and limits are as they are without systemd', async () => {
  const plain = await Sandbox.create();
  const facts =
    'umask; ulimit -Sn; ulimit -Hn; ulimit -u; cat /proc/self/oom_score_adj; ls /proc/self/fd; grep -E "^Sig(Blk|Ign)" /proc/self/status';
  expect(await output(sandbox, facts)).toBe(await output(plain, facts));
  await plain.kill();

  await sandbox.files.write('note', 'text');
  expect(await output(sandbox, 'cat note')).toBe('text');
  await expect(sandbox.commands.run('setsid sleep 901 & sleep 901', { timeoutMs: 3_000 })).rejects.toThrow();
  await expect.poll(() => output(sandbox, 'pgrep -c sleep || true')).toBe('0');
  const endless = { timeoutMs: 0 };
  await expect(sandbox.commands.run('tail /dev/zero; exit $?', endless)).rejects.toThrow('ran out of memory');
  await expect(sandbox.commands.run("perl -e 'fork while 1'", endless)).rejects.toThrow('too many processes');
});

test('neither systemctl, a signal nor a firewall cuts the agent off', async () => {
  const running = await sandbox.commands.run('sleep 902', { background: true, timeoutMs: 0 });
  await expect(sandbox.commands.run('systemctl stop aenv-agent', ROOT)).rejects.toMatchObject({ exitCode: 4 });
  await output(
    sandbox,
    'for signal in TERM INT HUP ABRT; do systemctl kill --kill-whom=main -s $signal aenv-agent; done',
    ROOT,
  );
  const rules = `for tool in iptables-nft iptables-legacy; do
      $tool -A INPUT -i lo -j ACCEPT; $tool -A OUTPUT -o lo -j ACCEPT; $tool -P INPUT DROP; $tool -P OUTPUT DROP
    done`;
  await output(sandbox, `set -e; ${rules}`, ROOT);
  expect(await webPid(sandbox)).toMatch(/^\d+$/);
  await output(
    sandbox,
    'set -e; iptables-nft -F; iptables-legacy -F; nft add table inet t; nft "add chain inet t c { type filter hook prerouting priority 0; policy drop; }"',
    ROOT,
  );
  expect((await sandbox.commands.list()).map(({ pid }) => pid)).toContain(running.pid);
  await output(sandbox, 'nft flush ruleset; iptables-legacy -P INPUT ACCEPT; iptables-legacy -P OUTPUT ACCEPT', ROOT);
  await running.kill();
});

test('services outlast a pause, the clock is right after it, and a boot from the disk starts them again', async () => {
  const pid = await webPid(sandbox);
  await output(sandbox, 'date -s 2030-01-01; echo mine >/tmp/mine', ROOT);
  await sandbox.pause();
  const before = Math.floor(Date.now() / 1000);
  await sandbox.connect(HOUR);
  expect(await webPid(sandbox)).toBe(pid);
  const clock = Number(await output(sandbox, 'date +%s'));
  expect(clock).toBeGreaterThanOrEqual(before - 1);
  expect(clock).toBeLessThanOrEqual(Date.now() / 1000 + 1);

  expect((await world.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, { memory: false })).status).toBe(204);
  await sandbox.connect({ ...HOUR, requestTimeoutMs: 180_000 });
  expect(await initOf(sandbox)).toBe('systemd');
  await expect.poll(() => webPid(sandbox)).toMatch(/^\d+$/);
  expect(await output(sandbox, 'cat /tmp/mine')).toBe('mine');
});

test("a volume is mounted for systemd's services too, and again after a boot", async () => {
  process.env.E2B_VOLUME_API_URL = world.server.url;
  const volume = await Volume.create('served');
  const guest = await Sandbox.create('services', { ...HOUR, volumeMounts: { '/data': volume } });
  const writeAsService = (name) =>
    output(guest, `systemd-run --service-type=oneshot sh -c 'echo x >/data/${name}'`, ROOT);
  await writeAsService('first');
  await guest.pause({ mode: 'filesystem' });
  await guest.connect({ ...HOUR, requestTimeoutMs: 180_000 });
  await writeAsService('second');
  expect([await volume.readFile('/first'), await volume.readFile('/second')]).toEqual(['x\n', 'x\n']);
  await guest.kill();
});

test('an agent that is killed comes back', async () => {
  await expect(
    sandbox.commands.run('systemctl kill --kill-whom=main -s KILL aenv-agent; sleep 60', ROOT),
  ).rejects.toThrow();
  await expect.poll(() => output(sandbox, 'echo alive')).toBe('alive');
});

test('a sandbox whose systemd is broken still boots, without it', async () => {
  const broken = '#!/bin/sh\necho systemd 252\n';
  await output(sandbox, 'rm /lib/systemd/systemd', ROOT);
  await sandbox.files.write('/lib/systemd/systemd', broken, ROOT);
  await output(sandbox, 'chmod +x /lib/systemd/systemd', ROOT);
  expect((await world.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, { memory: false })).status).toBe(204);
  await sandbox.connect({ ...HOUR, requestTimeoutMs: 180_000 });
  expect(await output(sandbox, 'cat /proc/1/comm /tmp/mine')).toBe('init\nmine');
  await sandbox.kill();
});

test('aenv pull and aenv build run systemd only with --init', async () => {
  const size = ['--cpu', '1', '--memory', '256'];
  writeFileSync(
    join(world.folder, 'Dockerfile'),
    'FROM systemd:1\nRUN systemctl enable web\nCMD ["/lib/systemd/systemd"]\n',
  );
  await user.ok('pull', 'systemd:1', '--name', 'as-docker', ...size);
  await user.ok('build', world.folder, '--name', 'with-init', '--init', ...size);
  const [asDocker, withInit] = [await Sandbox.create('as-docker'), await Sandbox.create('with-init')];
  expect(await initOf(asDocker)).not.toBe('systemd');
  expect(await initOf(withInit)).toBe('systemd');
  await expect.poll(() => webPid(withInit)).toMatch(/^\d+$/);
  expect(await withInit.commands.list()).toEqual([]);

  const refused = await user.run(['pull', 'busybox:1', '--init', ...size]);
  expect(refused).toMatchObject({ exitCode: 1, stderr: expect.stringContaining('the image has no systemd') });
});

test('an SDK build installs systemd when a step enables a service, and warns if it cannot', async () => {
  const program = 'usr/lib/systemd/systemd';
  const { stdout } = await execa('tar', ['-xOf', await systemdFiles(), `./${program}`], {
    encoding: 'buffer',
    stripFinalNewline: false,
  });
  // No archive is in reach, so this apt-get has the one file that the image lacks.
  const apt = `#!/bin/sh\necho "$*" >>/calls\n[ -z "$OFFLINE" ] || exit 100\n[ "$1" = update ] || cp /systemd /${program}\n`;
  const without = layer([
    whiteout(program),
    file('systemd', Buffer.from(stdout), EXECUTABLE),
    file('usr/bin/apt-get', apt, EXECUTABLE),
    file('usr/local/bin/web', SERVER, EXECUTABLE),
    file('etc/systemd/system/web.service', unit('ExecStart=/usr/local/bin/web')),
  ]);
  await world.registry.push('library/no-systemd:1', image([await systemdLayer(), without], { Env: [DOCKER_PATH] }));
  const start = () => Template().fromImage('no-systemd:1').runCmd('true');
  const enable = 'test ! -e /calls && ln -s ../web.service /etc/systemd/system/multi-user.target.wants/';

  await world.build(start().runCmd(enable, ROOT), 'installed');
  const guest = await Sandbox.create('installed');
  expect(await output(guest, 'cat /calls')).toBe('update\ninstall --yes --no-install-recommends systemd');
  expect(await initOf(guest)).toBe('systemd');
  await expect.poll(() => webPid(guest)).toMatch(/^\d+$/);
  await guest.kill();

  const { log } = await world.build(start().setEnvs({ OFFLINE: '1' }).runCmd(enable, ROOT), 'offline');
  expect(log).toContain(
    'Warning: web.service will not run, because the image has no systemd and apt-get failed with exit status 100.',
  );
});
