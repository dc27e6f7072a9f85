// A worker with jailed Firecracker and ublk disks in the lab. The API server, Temporal, S3 and the SDK are outside it.
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, beforeEach, expect, test } from 'vitest';
import { FIRST_VMM_UID } from '../../domain/machine.ts';
import { openStore } from '../../store/open-store.ts';
import { addressOf, BRIDGE, TestFleet } from '../support/fleet.ts';
import { S3_LOGIN } from '../support/s3.ts';
import { output } from '../support/server.ts';
import { QUICK_GUEST, toolchain } from '../support/toolchain.ts';
import { publishBase } from './base.ts';
import { LabHost } from './host.ts';
import { LAB } from './payload.ts';

const PATIENT = { requestTimeoutMs: 600_000, timeoutMs: 3_600_000 };
const EVENTUALLY = { timeout: 300_000, interval: 2_000 };
const WORKER_SETTINGS = {
  AENV_KERNEL_ARGUMENTS: QUICK_GUEST.join(' '),
  AENV_DISK_EXPORT: 'ublk',
  AENV_CGROUP_PARENT: '/aenv/machines',
  AENV_POOL_MEMORY: '0',
  AENV_SPARE_VMMS: '1',
  AENV_DISK_BANDWIDTH: '1GiB',
  AENV_NETWORK_BANDWIDTH: '1GiB',
  AENV_DNS_SERVERS: '127.0.0.1',
};

const lab = new LabHost();
let fleet: TestFleet;
/** The tests go on with one sandbox, since each step takes long. */
let sandbox: Sandbox;
let sleeper: number;

beforeAll(async () => {
  const tools = await toolchain();
  const starts = [TestFleet.start({ apiServers: 1, hosts: 0 }).then((started) => (fleet = started)), lab.start(tools)];
  await Promise.allSettled(starts);
  await Promise.all(starts);
  const { AENV_STORE, AENV_S3_ENDPOINT } = fleet.settings;
  Object.assign(process.env, S3_LOGIN);
  const store = await openStore({ home: fleet.folder, store: AENV_STORE, s3Endpoint: AENV_S3_ENDPOINT });
  const { uploaded } = await publishBase(store, tools.base);
  await lab.startWorker(BRIDGE, addressOf(2), { ...fleet.settings, ...WORKER_SETTINGS });
  while (!(await lab.hasLogged('is ready at'))) await sleep(EVENTUALLY.interval);
  await uploaded;
});
beforeEach(({ task }) => void process.stdout.write(`${new Date().toISOString()} ${task.name}\n`));
afterAll(async () => {
  await lab.destroy();
  await fleet?.destroy();
});

const run = (where: Sandbox, command: string, user = 'user') => output(where, command, { ...PATIENT, user });

/** A sandbox's machine on the lab's host, if it has one. */
async function machineOf({ sandboxId }: Sandbox) {
  const label = await lab.shell.run(`grep -lsx ${sandboxId} ${lab.home}/host/machines/*/sandbox || true`);
  if (label === '') return undefined;
  const folder = label.replace(/\/sandbox$/, '');
  const { pid } = JSON.parse(await lab.shell.run(`cat ${folder}/vmm.json`)).process;
  return { folder, pid, cgroup: `/aenv/machines/aenv-${folder.split('/').at(-1)}` };
}

/** A process and a file that are only in memory, and a file as the disk itself has it. */
async function expectIntact(copy: Sandbox): Promise<void> {
  const script = `kill -0 ${sleeper} && cat /dev/shm/mark && dd if=kept iflag=direct status=none`;
  expect(await run(copy, script)).toBe('in memory\non disk');
}

/** Counts a process's writes until the result is called. `write_bytes` includes FUSE, so ext4 is traced instead. */
async function traceWrites(pid: number) {
  const tracing = `${LAB}/tracing`;
  const counters = async () =>
    Object.fromEntries((await lab.shell.run(`cat /proc/${pid}/io`)).split('\n').map((line) => line.split(': ')));
  const events = ['da_write_end', 'write_end', 'sync_file_enter'].map((name) => `ext4_${name}`).join(' ');
  await lab.shell.run(`mkdir ${tracing}; mount -t tracefs none ${tracing}`);
  await lab.shell.run(`ls /proc/${pid}/task > ${tracing}/set_event_pid; echo ${events} > ${tracing}/set_event`);
  const before = await counters();
  return async () => {
    const after = await counters();
    const trace = await lab.shell.run(`grep -v '^#' ${tracing}/trace || true; : > ${tracing}/set_event`);
    return {
      sent: after.wchar - before.wchar,
      calls: after.syscw - before.syscw,
      toDisk: [...trace.matchAll(/copied (\d+)/g)].reduce((sum, [, bytes]) => sum + Number(bytes), 0),
      syncs: trace.match(/sync_file_enter/g)?.length,
    };
  };
}

test('the SDK creates a sandbox, which runs commands and keeps files', async () => {
  const { body: nodes } = await fleet.apiServers[0].api('GET', '/nodes');
  expect(nodes).toMatchObject([{ state: 'ready', vmm: expect.stringMatching(/firecracker/i) }]);
  sandbox = await Sandbox.create(PATIENT);
  await sandbox.files.write('kept', 'on disk', PATIENT);
  const script = 'echo in memory > /dev/shm/mark; sync; sleep 9999 > /dev/null 2>&1 & echo $!';
  sleeper = Number(await run(sandbox, script));
  await expectIntact(sandbox);
});

test('its Firecracker is jailed, in a cgroup v2, on a ublk disk', async () => {
  const { pid, cgroup } = await machineOf(sandbox);
  const status = await lab.shell.run(`cat /proc/${pid}/status /proc/${pid}/cgroup`);
  for (const line of ['Name:\\tfirecracker', `Uid:(\\t${FIRST_VMM_UID + pid}){4}`, 'CapPrm:\\t0+', `0::${cgroup}`]) {
    expect.soft(status).toMatch(new RegExp(`^${line}$`, 'm'));
  }
  expect
    .soft(await lab.shell.run(`cd /sys/fs/cgroup${cgroup}; cat cpu.max memory.max pids.max`))
    .toBe(`200000 100000\n${768 * 2 ** 20}\n256`);
  expect
    .soft((await lab.shell.run(`ls -1 /proc/${pid}/root`)).split('\n'))
    .toEqual([
      'control.sock',
      'dev',
      'disk',
      'dump',
      'firecracker',
      'firecracker.pid',
      'initramfs',
      'kernel',
      'modules',
      'run',
    ]);
  const device = `test -b /proc/${pid}/root/disk; readlink /sys/dev/block/$(stat -c %Hr:%Lr /proc/${pid}/root/disk)`;
  expect(await lab.shell.run(device)).toMatch(/\/ublkb\d+$/);
});

test('a pause ends the machine and its cgroup, and a resume goes on from there', async () => {
  const { pid, folder, cgroup } = await machineOf(sandbox);
  await sandbox.pause(PATIENT);
  const remains = `ls -d /proc/${pid} ${folder} /sys/fs/cgroup${cgroup} 2> /dev/null || true`;
  await expect.poll(() => lab.shell.run(remains), EVENTUALLY).toBe('');
  await sandbox.connect(PATIENT);
  await expectIntact(sandbox);
  const mounts = await lab.shell.run(`cat /proc/${(await machineOf(sandbox)).pid}/mounts`);
  expect(mounts).toMatch(/ \/memory fuse\.aenv ro,/);
});

test('a snapshot goes straight into its layers, without deleted files, and starts a sandbox that goes its own way', async () => {
  const { pid } = await machineOf(sandbox);
  const write = (name, mib) => `yes ${name} | dd of=${name} bs=1M count=${mib} iflag=fullblock conv=fsync status=none`;
  const digest = await run(sandbox, `${write('stays', 1)}; ${write('goes', 16)}; rm goes; sync; cksum stays`);
  const endTrace = await traceWrites(pid);
  const { snapshotId } = await sandbox.createSnapshot(PATIENT);
  const { sent, calls, toDisk, syncs } = await endTrace();
  const { machine } = JSON.parse(await lab.shell.run(`cat ${lab.home}/host/ledger/open/${sandbox.sandboxId}.json`));
  const storedOf = async (chain) =>
    512 * Number(await lab.shell.run(`stat -c %b ${lab.home}/host/layers/${chain.at(-1).id}`));
  const [memory, disk] = [await storedOf(machine.captured), await storedOf(machine.disk)];
  process.stdout.write(`The VMM wrote ${sent} bytes in ${calls} calls: ${toDisk} to the disk, with ${syncs} syncs.\n`);
  process.stdout.write(`The memory layer has ${memory} bytes, and the disk layer ${disk}.\n`);
  expect.soft(Math.min(sent, memory)).toBeGreaterThan(2 ** 20);
  // Only the devices' state is a file on the disk.
  expect.soft(toDisk).toBeGreaterThan(0);
  expect.soft(toDisk).toBeLessThan(2 ** 18);
  expect.soft(syncs).toBe(1);
  expect.soft(disk).toBeGreaterThan(2 ** 20);
  expect.soft(disk).toBeLessThan(4 * 2 ** 20);

  const copy = await Sandbox.create(snapshotId, PATIENT);
  await expectIntact(copy);
  expect(`${await run(copy, 'dd if=stays bs=1M iflag=direct status=none | cksum')} stays`).toBe(digest);
  await run(copy, 'echo changed | tee kept > /dev/shm/mark; sync');
  await copy.kill(PATIENT);
  await expectIntact(sandbox);
});

test('forks have the process and the files, and each a user of its own', async () => {
  const forks = await sandbox.fork({ ...PATIENT, count: 2 });
  expect(forks).toEqual([expect.any(Sandbox), expect.any(Sandbox)]);
  const users = new Set();
  for (const fork of forks) {
    await expectIntact(fork);
    users.add(await lab.shell.run(`grep Uid /proc/${(await machineOf(fork)).pid}/status`));
    await fork.kill(PATIENT);
  }
  expect(users.size).toBe(2);
});

test('a restored guest loads modules, and its agent answers without eth0', async () => {
  const script = 'ip link add br0 type bridge && ip link set eth0 down && ls /sys/class/net';
  expect(await run(sandbox, script, 'root')).toBe('br0\neth0\nlo');
  await expectIntact(sandbox);
});

test('the balloon returns memory that the guest frees', async () => {
  const { pid } = await machineOf(sandbox);
  const heldMiB = async () => Number(/\d+/.exec(await lab.shell.run(`grep RssAnon /proc/${pid}/status`))) / 1024;
  // The guest reports only whole blocks of 2 MiB.
  const fill = 'mount -t tmpfs -o huge=always ram /mnt && dd if=/dev/zero of=/mnt/big bs=1M count=64 status=none';
  await run(sandbox, fill, 'root');
  const full = await heldMiB();
  expect(full).toBeGreaterThan(64);
  await run(sandbox, 'rm /mnt/big', 'root');
  await expect.poll(heldMiB, EVENTUALLY).toBeLessThan(full - 32);
  process.stdout.write(`The machine held ${Math.round(full)} MiB, and now holds ${Math.round(await heldMiB())}.\n`);
});

test('a kill leaves no process, folder or cgroup', async () => {
  const { pid, folder, cgroup } = await machineOf(sandbox);
  await sandbox.kill(PATIENT);
  const remains = `ls -d /proc/${pid} ${folder} /sys/fs/cgroup${cgroup} 2> /dev/null || true`;
  await expect.poll(() => lab.shell.run(remains), EVENTUALLY).toBe('');
});

test('drives are a ublk device and a shared read-only file, through a fork and a pause without memory', async () => {
  const first = await Sandbox.create('drives', PATIENT);
  await run(first, 'echo first > /work/note');
  const [fork] = await first.fork(PATIENT);
  await run(fork, 'echo fork > /work/note');
  const [{ pid }, { pid: forkPid }] = [await machineOf(first), await machineOf(fork)];
  const device = `readlink /sys/dev/block/$(stat -c %Hr:%Lr /proc/${pid}/root/drive1)`;
  expect(await lab.shell.run(device)).toMatch(/\/ublkb\d+$/);
  expect(await lab.shell.run(`cat /proc/${pid}/mounts`)).toMatch(/ \/drive0 fuse\.aenv ro,/);
  const inodes = await lab.shell.run(`stat -c %d:%i /proc/${pid}/root/drive0 /proc/${forkPid}/root/drive0`);
  expect(new Set(inodes.split('\n')).size).toBe(1);
  expect(await run(first, 'cat /work/note')).toBe('first');
  await first.kill(PATIENT);

  await fork.pause({ ...PATIENT, mode: 'filesystem' });
  await fork.connect(PATIENT);
  expect(await run(fork, 'cmp /shared/passwd /etc/passwd && cat /work/note')).toBe('fork');
  await fork.kill(PATIENT);
});
