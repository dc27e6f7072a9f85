/**
 * Volumes in real guests on two hosts. Later tests build on earlier ones.
 * @module-tag again
 */
import { globSync, mkdtempSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Sandbox, Volume } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { TestFleet } from '../support/fleet.ts';
import { output } from '../support/server.ts';
import { LONG_LIVED } from '../support/size.ts';
import { pythonWithSdk } from '../support/toolchain.ts';

const FULL = { tags: ['full'] };
const SLOW = { timeoutMs: 200_000 };

const folder = mkdtempSync(join(tmpdir(), 'aenv-shared-'));
let fleet, api, volume, first, second;

beforeAll(async () => {
  const settings = { AENV_STORE: join(folder, 'store'), AENV_VOLUMES_DIR: join(folder, 'volumes') };
  fleet = await TestFleet.start({ apiServers: 1, hosts: 2, settings });
  api = (...call) => fleet.apiServers[0].api(...call);
  process.env.E2B_VOLUME_API_URL = fleet.apiServers[0].url;
});

afterAll(async () => {
  await fleet?.destroy();
  rmSync(folder, { recursive: true, force: true });
});

const create = (volumeMounts, template = 'base') => Sandbox.create(template, { ...LONG_LIVED, volumeMounts });

/** The SDKs have no option for a read-only mount. */
async function createWith(volumeMounts) {
  const { status, body } = await api('POST', '/v2/sandboxes', { templateID: 'base', timeout: 900, volumeMounts });
  expect(status, body.message).toBe(201);
  return Sandbox.connect(body.sandboxID, LONG_LIVED);
}

async function createAwayFrom(host, volumeMounts) {
  const spare = [];
  for (;;) {
    const sandbox = await create(volumeMounts);
    if (fleet.hostOf(sandbox) !== host) return Promise.all(spare.map((each) => each.kill())).then(() => sandbox);
    spare.push(sandbox);
  }
}

let serial = 0;

/** Each side writes, and the other reads at once. */
async function expectShared(sandbox) {
  const [out, back] = [`from-guest-${++serial}`, `from-api-${serial}`];
  await volume.writeFile('/note', back, { force: true });
  expect(await output(sandbox, `cat /data/note && printf ${out} > /data/note`, SLOW)).toBe(back);
  expect(await volume.readFile('/note')).toBe(out);
}

/** Each of these calls fails if it is done twice, and the counter if one is lost. */
const CHURN = `import os, sys
n = 0
while not os.path.exists("/tmp/stop"):
    at = f"/data/churn/{n}"
    os.makedirs(at)
    with open(f"{at}/a", "x") as file: file.write("x" * 100000)
    os.rename(f"{at}/a", f"{at}/b")
    assert os.path.getsize(f"{at}/b") == 100000
    os.remove(f"{at}/b")
    os.rmdir(at)
    n += 1
    with open("/tmp/rounds", "a") as file: file.write(".")
print("done")`;

test('the SDK fills a volume, and sandboxes on two hosts see what the others write', async () => {
  volume = await Volume.create('shared');
  await volume.writeFile('/set/a.txt', 'first', { force: true });
  first = await create({ '/data': volume });
  second = await createAwayFrom(fleet.hostOf(first), { '/data': 'shared' });
  expect((await first.getInfo()).volumeMounts).toEqual([{ name: 'shared', path: '/data' }]);

  expect(await output(first, 'cat /data/set/a.txt; test ! -e /data/b')).toBe('first');
  await second.files.write('/data/b', 'second');
  await output(second, 'echo -n " and more" >> /data/set/a.txt && mv /data/set /data/moved');
  expect(await output(first, 'cat /data/b /data/moved/a.txt; ls /data')).toBe('secondfirst and moreb\nmoved');
  await output(first, 'rm /data/b');
  expect(await second.files.exists('/data/b')).toBe(false);
  await expectShared(second);
});

test("it is still mounted after a pause, in a fork, and behind the guest's own firewall", async () => {
  await first.pause();
  await first.connect();
  await expectShared(first);
  const [fork] = await first.fork(LONG_LIVED);
  await fork.updateNetwork({ allowInternetAccess: false });
  await output(
    fork,
    `sudo python3 -c "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'eth0', 0))"`,
  );
  await expectShared(fork);
  await fork.kill();
});

test('root in a guest cannot write a read-only mount, nor leave a setuid file or a device', async () => {
  const reader = await createWith([{ name: 'shared', path: '/ro', readOnly: true }]);
  expect(await output(reader, 'cat /ro/moved/a.txt')).toBe('first and more');
  const attempt = 'sudo mount -i -o remount,rw /ro; sudo touch /ro/new /ro/note 2>&1 || true';
  expect((await output(reader, attempt)).match(/Read-only file system/g)).toHaveLength(2);
  await reader.kill();

  await output(first, 'sudo sh -c "cp /bin/true /data/suid; chmod 6755 /data/suid; ! mknod /data/null c 1 3"');
  const [path] = globSync(join(folder, 'volumes/**/suid'));
  expect([statSync(path).mode & 0o7777, await volume.exists('/null')]).toEqual([0o755, false]);
});

test('a sandbox from a snapshot has only the volumes of its own create', async () => {
  await output(first, 'nohup sleep 900 < /data/note > /dev/null 2>&1 & echo $! > /tmp/holder');
  const { snapshotId } = await first.createSnapshot();
  await Volume.create('other');
  const [without, withOther] = [await create(undefined, snapshotId), await create({ '/data': 'other' }, snapshotId)];
  for (const sandbox of [without, withOther]) {
    expect(await output(sandbox, 'ls /data; cat /proc/$(cat /tmp/holder)/fd/0 2>&1 || true')).toMatch(
      /^cat: .*(Stale|denied)/,
    );
    await sandbox.kill();
  }
});

test('a snapshot with one volume inside another starts without either', async () => {
  const nested = await create({ '/outer': 'other', '/outer/inner': 'shared' });
  expect(await output(nested, 'cat /outer/inner/moved/a.txt')).toBe('first and more');
  const without = await create(undefined, (await nested.createSnapshot()).snapshotId);
  expect(await output(without, 'ls /outer; grep -c outer /proc/mounts || true')).toBe('0');
  await Promise.all([nested.kill(), without.kill()]);
});

test('a full volume fails its own writers, and an upload that does not fit leaves the old file', async () => {
  await api('POST', '/volumes', { name: 'small', sizeMB: 4 });
  const sandbox = await create({ '/small': 'small', '/data': 'shared' });
  await sandbox.files.write('/small/kept', 'old');
  for (const path of ['/small/kept', '/small/new']) {
    await expect(
      sandbox.files.write(path, new Blob([Buffer.alloc(12 << 20)]), { requestTimeoutMs: 200_000 }),
    ).rejects.toThrow(/space/i);
  }
  expect(await output(sandbox, 'ls /small; cat /small/kept')).toBe('kept\nold');
  expect(await output(sandbox, 'dd if=/dev/zero of=/small/big bs=1M count=12 2>&1 || true')).toContain('No space left');
  await expectShared(sandbox);
  await sandbox.kill();
});

test("Python's SDK makes, fills and mounts one", FULL, async () => {
  const script = `from e2b import Sandbox, Volume
volume = Volume.create("python")
volume.write_file("/in", "given")
sandbox = Sandbox.create(volume_mounts={"/mnt/v": volume})
sandbox.commands.run("cp /mnt/v/in /mnt/v/out")
sandbox.kill()
print(volume.read_file("/out"), Volume.destroy(volume.volume_id))`;
  expect((await execa(await pythonWithSdk(), ['-c', script])).stdout).toBe('given True');
});

test('a program that is busy in a volume notices no pause, snapshot, move or restart of its worker', FULL, async () => {
  await first.files.write('/tmp/churn.py', CHURN);
  await output(first, 'nohup python3 /tmp/churn.py > /tmp/result 2>&1 &');
  const goesOn = async () => {
    const waited = 'until [ -s /tmp/rounds -o -s /tmp/result ]; do sleep .1; done; cat /tmp/result';
    expect(await output(first, `rm -f /tmp/rounds; ${waited}`, { timeoutMs: 45_000 })).toBe('');
  };
  await goesOn();
  for (let round = 0; round < 8; round++) {
    await first.pause();
    await first.connect();
    await goesOn();
  }
  await first.createSnapshot();
  await goesOn();

  const left = fleet.hostOf(first);
  await fleet.aenv(['node', 'drain', left.name]);
  await goesOn();
  const host = fleet.hostOf(first);
  expect(host).not.toBe(left);
  await fleet.aenv(['node', 'undrain', left.name]);

  await host.stop('SIGTERM');
  await host.start();
  await goesOn();
  expect(await output(first, 'touch /tmp/stop; until [ -s /tmp/result ]; do sleep .1; done; cat /tmp/result')).toBe(
    'done',
  );
  await expectShared(first);
});

test('a synced write and an open file outlive the death of the worker', FULL, async () => {
  const writer = `exec 3> /data/open; echo before >&3; sync /data/open; touch /tmp/synced
until [ -e /tmp/go ]; do sleep .1; done; echo after >&3; exec 3>&-; touch /tmp/closed`;
  await first.files.write('/tmp/writer', writer);
  await output(first, 'nohup bash /tmp/writer > /dev/null 2>&1 & until [ -e /tmp/synced ]; do sleep .1; done');
  const host = fleet.hostOf(first);
  await host.stop('SIGKILL');
  await host.start();
  expect(await volume.readFile('/open')).toBe('before\n');
  await output(first, 'touch /tmp/go; until [ -e /tmp/closed ]; do sleep .1; done', SLOW);
  expect(await volume.readFile('/open')).toBe('before\nafter\n');
});

test('a pause without memory sends what was not synced, and the boot mounts it again', FULL, async () => {
  await output(
    first,
    'nohup bash -c "exec 3> /data/unsynced; echo kept >&3; touch /tmp/written; sleep 900" > /dev/null 2>&1 &',
  );
  await output(first, 'until [ -e /tmp/written ]; do sleep .1; done');
  await first.pause({ mode: 'filesystem' });
  expect(await volume.readFile('/unsynced')).toBe('kept\n');
  await first.connect({ requestTimeoutMs: 200_000 });
  await expectShared(first);
});

test('a mount that cannot be made fails the create, and says why', async () => {
  await expect(create({ '/etc/passwd': 'shared' })).rejects.toThrow(/shared was not mounted at \/etc\/passwd/);
});
