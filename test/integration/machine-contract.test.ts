// What every driver promises. QEMU runs it by default; AENV_VMM=firecracker and AENV_FIRECRACKER run it on Firecracker.
import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { existsSync, globSync, statSync } from 'node:fs';
import { mkdir, readdir, readFile, rm, stat, writeFile } from 'node:fs/promises';
import { connect } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { execa } from 'execa';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { MAX_LOG_BYTES } from '../../host/vmm/console-log.ts';
import type { DriverOptions } from '../../host/vmm/driver.ts';
import type { RestoreOptions } from '../../host/vmm/machine.ts';
import { waitsForStorage } from '../../host/vmm/timeout.ts';
import { folderOf } from '../support/machine-processes.ts';
import { type MachineSlot, type Guest, MachineRig, MIB, type Snapshot } from '../support/machines.ts';
import { cgroupsOf, confinementTests } from './machine-confinement.ts';
import { driveTests } from './machine-drives.ts';

const MEMORY_MIB = 256;
const SHORT_TIMEOUT_MS = 2000;
const EVENTUALLY = { timeout: 60_000, interval: 100 };

let rig: MachineRig;
let template: Snapshot;
/** The second capture of the machine that `template` was booted in. */
let laterTemplate: Snapshot;

beforeAll(async () => {
  rig = await MachineRig.start();
  const booted = await rig.boot({ memoryMiB: MEMORY_MIB });
  await booted.sh('mkdir /ram; mount -t tmpfs -o size=200M ram /ram');
  template = await rig.snapshot(booted);
  await booted.sh('echo later > /ram/note');
  laterTemplate = await rig.snapshot(booted);
  await rig.end(booted);
});
afterEach(() => rig.endAll());
afterAll(() => rig.stop());

const fill = (path: string, mebibytes: number): string => `yes ${randomUUID()} | head -c ${mebibytes}M > ${path}`;

async function topLayerMiB({ memory }: Snapshot): Promise<number> {
  return ((await stat(rig.blocks.layerPath(memory.at(-1)?.id ?? ''))).blocks * 512) / MIB;
}

async function privateMiB({ machine }: Guest): Promise<number> {
  return Number(/RssAnon:\s+(\d+)/.exec(await readFile(`/proc/${machine.pid}/status`, 'utf8'))?.[1]) / 1024;
}

/** Waits until the balloon has given the host most of the memory that `script` frees. */
async function freeAndReport(guest: Guest, script: string, mebibytes: number): Promise<void> {
  const before = await privateMiB(guest);
  await guest.sh(script);
  await expect.poll(() => privateMiB(guest), EVENTUALLY).toBeLessThan(before - mebibytes / 2);
}

async function processesIn({ options }: MachineSlot): Promise<string[]> {
  return (await readdir('/proc')).filter((name) => /^\d+$/.test(name) && folderOf(name) === options.directory);
}

/** Processes and cgroups. */
const remainsOf = async (machineSlot: MachineSlot): Promise<string[]> => [
  ...(await processesIn(machineSlot)),
  ...cgroupsOf(rig, machineSlot).filter(existsSync),
];

async function handOver(guest: Guest, changes?: Partial<DriverOptions>): Promise<void> {
  guest.machine.detach();
  const adopted = await (await rig.newDriver(changes)).adopt(guest.options.directory);
  expect(adopted?.pid).toBe(guest.machine.pid);
  if (adopted) guest.machine = adopted;
}

const restoreOptions = async ({ options }: MachineSlot): Promise<RestoreOptions> => ({
  ...options,
  statePath: template.statePath,
  memoryPath: await rig.openMemory(template),
});

describe('running', () => {
  test('a machine boots with two CPUs, its memory and its disk, and a clone uses both CPUs', async () => {
    const guest = await rig.boot({ cpuCount: 2, memoryMiB: 320 });
    const [cpus, memoryKiB, root] = (
      await guest.sh('nproc; grep MemTotal /proc/meminfo; grep " / " /proc/mounts')
    ).split('\n');
    expect(cpus).toBe('2');
    expect(Number(/\d+/.exec(memoryKiB ?? '')) / 1024).toSatisfy(
      (mebibytes: number) => mebibytes > 256 && mebibytes <= 320,
    );
    expect(root).toMatch(/^\/dev\/vda \/ ext4 rw/);

    const clone = await rig.restore(await rig.snapshot(guest, { stayPaused: true }));
    expect(await clone.sh('for cpu in 0 1; do taskset -c $cpu cut -d" " -f39 /proc/self/stat; done')).toBe('0\n1');
  });

  test('a machine boots from a block device, as on a host with ublk', { tags: ['full'] }, async ({ skip }) => {
    if (!existsSync('/dev/loop-control')) skip('This kernel has no loop devices.');
    let device;
    async function through(path) {
      device = (await execa('losetup', ['--find', '--show', path])).stdout;
      onTestFinished(() => execa('losetup', ['--detach', device]));
      await mkdir(join(rig.directory, 'ublk'));
      await execa('cp', ['--archive', device, join(rig.directory, 'ublk/1')]);
      return join(rig.directory, 'ublk/1');
    }
    const guest = await rig.boot({ memoryMiB: MEMORY_MIB }, { through });
    await guest.sh('echo written > /note; sync');
    const open = globSync(`/proc/${guest.machine.pid}/fd/*`).map((fd) => statSync(fd, { throwIfNoEntry: false })?.rdev);
    expect(open).toContain(statSync(device).rdev);
    expect(await (await rig.restore(await rig.snapshot(guest))).sh('dd if=/note iflag=direct status=none')).toBe(
      'written',
    );
  });

  test('the CPU is x86-64-v3', async ({ skip }) => {
    const guest = await rig.restore(template);
    if (process.env.AENV_LAB_TOOLCHAIN && (await guest.sh('dmesg')).includes('XSAVE consistency problem')) {
      skip("The lab's QEMU cannot give AVX to a nested guest; that needs QEMU 8.2.");
    }
    expect(await guest.sh('/lib64/ld-linux-x86-64.so.2 --help')).toContain('x86-64-v3 (supported');
  });

  test('a paused machine does nothing until it is resumed, and both calls can be repeated', async () => {
    const guest = await rig.restore(template);
    await guest.machine.pause();
    await guest.machine.pause();
    const answer = guest.agent.setClock().then(() => 'answered');
    expect(await Promise.race([answer, sleep(1000, 'silent')])).toBe('silent');
    await guest.machine.resume();
    await guest.machine.resume();
    expect(await answer).toBe('answered');
  });

  test('a guest that floods its console leaves a bounded log, watched or not', async () => {
    const guest = await rig.restore(template);
    const logBytes = async (): Promise<number> => (await stat(join(guest.options.directory, 'console.log'))).size;
    await guest.sh('echo hello > /dev/console');
    await expect.poll(logBytes, EVENTUALLY).toBeGreaterThan(0);
    guest.machine.detach();
    await guest.sh(`head -c ${MAX_LOG_BYTES + 1} /dev/zero > /dev/console`);
    expect(await logBytes()).toBeLessThanOrEqual(MAX_LOG_BYTES);

    // Nothing limits what a VMM prints for itself.
    await writeFile(join(guest.options.directory, 'console.log'), Buffer.alloc(2 * MAX_LOG_BYTES), { flag: 'a' });
    await handOver(guest);
    await expect.poll(logBytes, EVENTUALLY).toBeLessThan(MAX_LOG_BYTES);
  });
});

describe('confinement', () => confinementTests(() => ({ rig, template })));

describe('drives', () => driveTests(() => rig));

describe('snapshots', () => {
  test('a booted machine gives a capture that stands alone, and a right one after it', async () => {
    expect(template.basis).toBe('nothing');
    expect(await topLayerMiB(template)).toBeLessThan(MEMORY_MIB);
    expect(await (await rig.restore(laterTemplate)).sh('cat /ram/note')).toBe('later');
  });

  test('three generations keep processes, tmpfs and disk', async () => {
    let guest = await rig.restore(template);
    // The counter lives only in this process's memory.
    const counter = 'n=0; while read -r line <&3; do n=$((n + 1)); echo $n > /ram/reply; done 3<> /ram/request';
    await guest.sh(`mkfifo /ram/request /ram/reply; (${counter}) > /dev/null 2>&1 &`);
    const count = 'echo > /ram/request; cat /ram/reply';
    for (const generation of ['1', '2', '3']) {
      const write = `echo ${generation} >> /ram/log; echo ${generation} >> /synced; sync; echo ${generation} >> /unsynced`;
      expect(await guest.sh(`${write}; ${count}`)).toBe(generation);
      const snapshot = await rig.snapshot(guest, { stayPaused: true });
      await rig.end(guest);
      guest = await rig.restore(snapshot);
    }
    const fromDisk = 'dd if=/synced iflag=direct status=none; dd if=/unsynced iflag=direct status=none';
    expect(await guest.sh(`${count}; cat /ram/log; ${fromDisk}`)).toBe('4\n1\n2\n3\n1\n2\n3\n1\n2\n3');
  });

  test('captures hold only what has changed, and each of them restores', { tags: ['full'] }, async () => {
    const guest = await rig.restore(template);
    const first = await guest.sh(`${fill('/ram/first', 16)}; cksum /ram/*`);
    const one = await rig.snapshot(guest);
    expect(one.basis).toBe('restored-image');
    expect(await topLayerMiB(one)).toSatisfy((size: number) => size >= 16 && size < 40);

    const both = await guest.sh(`${fill('/ram/second', 2)}; cksum /ram/*`);
    const two = await rig.snapshot(guest, { stayPaused: true });
    expect(two.basis).toBe('previous-capture');
    expect(await topLayerMiB(two)).toBeLessThan(16);

    expect(await (await rig.restore(one)).sh('cksum /ram/*')).toBe(first);
    expect(await (await rig.restore(two)).sh('cksum /ram/*')).toBe(both);
  });

  test('a trim drops a deleted file from the next layer, and harms no file that is written meanwhile', async () => {
    const guest = await rig.restore(template);
    // As under Firecracker, the disk hears of no deletion.
    await guest.sh(`mount -o remount,nodiscard /; ${fill('/kept', 1)}; ${fill('/deleted', 12)}; sync; rm /deleted`);
    let sums;
    await rig.blocks.trimDisk(guest.name, async () => {
      const free = await guest.agent.freeSpace();
      sums = await guest.sh(`${fill('/late', 1)}; sync; cksum /kept /late`);
      return free;
    });
    const snapshot = await rig.snapshot(guest, { stayPaused: true });
    const { blocks } = await stat(rig.blocks.layerPath(snapshot.disk.layers.at(-1).id));
    expect((blocks * 512) / 2 ** 20).toSatisfy((size: number) => size > 2 && size < 5);
    expect(await (await rig.restore(snapshot)).sh('echo 3 > /proc/sys/vm/drop_caches; cksum /kept /late')).toBe(sums);
  });

  test('a paused machine can be captured twice in a row, and then goes on', { tags: ['full'] }, async () => {
    const guest = await rig.restore(template);
    await guest.sh('echo kept > /ram/note');
    const snapshots = [await rig.snapshot(guest, { stayPaused: true }), await rig.snapshot(guest)];
    expect(await guest.sh('echo more >> /ram/note; cp /ram/note /note; sync; cat /note')).toBe('kept\nmore');
    for (const snapshot of snapshots) {
      expect(await (await rig.restore(snapshot)).sh('cp /ram/note /note; sync; cat /note')).toBe('kept');
    }
  });

  test('pages that only the disk or the network device wrote are captured', { tags: ['full'] }, async () => {
    const guest = await rig.restore(template);
    const sent = randomBytes(48 * 1024);
    const listener = [
      'import hashlib, socket',
      'server = socket.create_server(("", 5000))',
      'open("/ram/ready", "w").close()',
      'peer = server.accept()[0]',
      'open("/ram/go").read()',
      `print(hashlib.sha256(peer.recv(${sent.length}, socket.MSG_WAITALL)).hexdigest())`,
    ];
    await guest.sh(
      `mkfifo /ram/ready /ram/go /ram/sum; python3 -Sc '${listener.join('\n')}' 1<> /ram/sum 2>&1 & cat /ram/ready`,
    );
    await rig.snapshot(guest);

    // The guest's CPU reads this file and never writes its pages; the packets wait unread in their buffers.
    const sum = await guest.sh('cksum /usr/bin/git');
    connect(5000, guest.slot.address)
      .on('error', () => undefined)
      .end(sent)
      .unref();
    const queued = `ss -Htn state all sport = 5000`;
    await expect.poll(() => guest.sh(queued), EVENTUALLY).toContain('CLOSE-WAIT');

    const clone = await rig.restore(await rig.snapshot(guest, { stayPaused: true }));
    expect(await clone.sh('cksum /usr/bin/git')).toBe(sum);
    expect(await clone.sh('exec 3<> /ram/sum; : > /ram/go; head -1 <&3')).toBe(
      createHash('sha256').update(sent).digest('hex'),
    );
  });

  test('clones go their own ways, with the right time and different random bytes', async () => {
    const earliest = Math.floor(Date.now() / 1000);
    const clones = [await rig.restore(template), await rig.restore(template, { spare: true })];
    const random = new Set<string>();
    for (const clone of clones) {
      const script = `od -An -N16 -tx8 /dev/urandom; date +%s; echo ${clone.name} | tee -a /ram/name >> /name; sync`;
      const [bytes = '', seconds] = (await clone.sh(script)).split('\n');
      random.add(bytes);
      expect(Number(seconds)).toSatisfy((time: number) => time >= earliest && time <= Date.now() / 1000 + 1);
    }
    expect(random.size).toBe(2);
    for (const clone of clones) {
      expect(await clone.sh('cat /ram/name; dd if=/name iflag=direct status=none')).toBe(
        `${clone.name}\n${clone.name}`,
      );
    }
  });

  test(
    'memory that one clone frees goes back to the host, and harms neither a sibling nor a later capture',
    { tags: ['full'] },
    async () => {
      const parent = await rig.restore(template);
      // The guest reports only whole blocks of 2 MiB, and keeps about 12 MiB of what it frees in a list for its CPU.
      await parent.sh('mount -o remount,huge=always /ram');
      const sums = await parent.sh(`${fill('/ram/shared', 48)}; ${fill('/ram/kept', 2)}; cksum /ram/*`);
      const snapshot = await rig.snapshot(parent, { stayPaused: true });
      await rig.end(parent);
      const [freeing, sibling] = [await rig.restore(snapshot), await rig.restore(snapshot)];

      // Written over in place, so that the very pages that the sibling shares become private and then free.
      await freeing.sh('dd if=/dev/zero of=/ram/shared bs=1M count=48 conv=notrunc status=none');
      await freeAndReport(freeing, 'rm /ram/shared', 48);
      expect(await sibling.sh('cksum /ram/*')).toBe(sums);

      const reused = await freeing.sh(`${fill('/ram/reused', 8)}; cksum /ram/*`);
      const clone = await rig.restore(await rig.snapshot(freeing, { stayPaused: true }));
      expect(await clone.sh('cksum /ram/*')).toBe(reused);
    },
  );

  test('after a capture that may be lost, the next does not need it', { tags: ['full'] }, async () => {
    const guest = await rig.restore(template);
    await guest.sh('echo before > /ram/one');
    const lost = await rig.snapshot(guest);
    await rm(rig.blocks.layerPath(lost.memory.at(-1)?.id ?? ''));
    await guest.sh('echo after > /ram/two');
    const next = await rig.snapshot(guest, { previousUncertain: true });
    expect(next.basis).not.toBe('previous-capture');
    await guest.sh('echo last > /ram/z');
    const last = await rig.snapshot(guest, { stayPaused: true });
    expect(await (await rig.restore(next)).sh('cat /ram/*')).toBe('before\nafter');
    expect(await (await rig.restore(last)).sh('cat /ram/*')).toBe('before\nafter\nlast');
  });

  test('a capture that fails half way loses nothing, even if the next owner knows nothing of it', async () => {
    const guest = await rig.restore(template);
    await guest.sh('echo kept > /ram/note');
    await guest.machine.pause();
    const statePath = join(rig.directory, 'missing', 'state');
    await expect(guest.machine.capture({ statePath, layerId: randomUUID(), previousUncertain: false })).rejects.toThrow(
      'ENOENT',
    );
    expect(
      (await readdir(guest.options.directory, { recursive: true })).filter((name) => name.includes('capture')),
    ).toEqual([]);
    await handOver(guest);
    expect(await (await rig.restore(await rig.snapshot(guest))).sh('cat /ram/note')).toBe('kept');
  });

  test('a capture is refused while the machine runs, or under the id of an earlier layer', async () => {
    const { machine } = await rig.restore(template);
    const options = { statePath: join(rig.directory, 'refused'), previousUncertain: false };
    await expect(machine.capture({ ...options, layerId: randomUUID() })).rejects.toThrow('Pause the machine');
    await machine.pause();
    await expect(machine.capture({ ...options, layerId: template.memory[0]?.id ?? '' })).rejects.toThrow('new id');
  });

  test('a snapshot that cannot run here is named with the reason', () => {
    const { driver } = rig;
    const { vmm } = driver;
    expect(driver.incompatibility(vmm)).toBeUndefined();
    expect(driver.incompatibility({ ...vmm, version: vmm.version.replace(/[^.]+$/, '99') })).toBeUndefined();
    expect(driver.incompatibility({ ...vmm, version: '0.9.0' })).toMatch(new RegExp(`0.9.0.*${vmm.version}`));
    expect(driver.incompatibility({ ...vmm, name: vmm.name === 'qemu' ? 'firecracker' : 'qemu' })).toMatch(
      /QEMU.*Firecracker|Firecracker.*QEMU/,
    );
    expect(driver.incompatibility({ ...vmm, cpu: 'Pentium' })).toContain('Pentium');
  });
});

describe('adoption', () => {
  test('a new driver takes over a running machine, and its captures go on from the earlier ones', async () => {
    const guest = await rig.restore(template);
    await guest.sh('echo before > /ram/a');
    await rig.snapshot(guest);
    await handOver(guest);
    await guest.sh('echo after > /ram/b');
    const snapshot = await rig.snapshot(guest);
    expect(snapshot.basis).not.toBe('nothing');
    expect(guest.machine.vmm).toEqual(rig.driver.vmm);
    expect(await (await rig.restore(snapshot)).sh('cat /ram/*')).toBe('before\nafter');
  });

  test('a new driver takes over a paused machine, captures it and resumes it', async () => {
    const guest = await rig.restore(template);
    await guest.sh('echo kept > /ram/note');
    await guest.machine.pause();
    await handOver(guest);
    const snapshot = await rig.snapshot(guest);
    expect(snapshot.basis).toBe('restored-image');
    for (const one of [guest, await rig.restore(snapshot)]) expect(await one.sh('cat /ram/note')).toBe('kept');
  });

  test('there is nothing to adopt where the machine has ended or never started', async () => {
    const guest = await rig.restore(template);
    await guest.machine.kill();
    await guest.machine.kill();
    expect(await remainsOf(guest)).toEqual([]);
    expect(await rig.driver.adopt(guest.options.directory)).toBeUndefined();
    expect(await rig.driver.adopt(join(rig.directory, 'nowhere'))).toBeUndefined();
  });

  test('reclaim ends a VMM whose starter died before recording it, and no other', async () => {
    const [guest, neighbour] = [await rig.restore(template), await rig.restore(template)];
    guest.machine.detach();
    await rm(join(guest.options.directory, 'vmm.json'));
    await (await rig.newDriver()).reclaim(guest.options.directory);
    expect(await remainsOf(guest)).toEqual([]);
    expect(await processesIn(neighbour)).toEqual([String(neighbour.machine.pid)]);
  });
});

describe('failure', () => {
  const endFromInside = (guest: Guest, key: 'b' | 'c'): void =>
    void guest.sh(`echo ${key} > /proc/sysrq-trigger`).catch(() => undefined);

  test('the death of a VMM is noticed, and later calls fail', async () => {
    const { machine } = await rig.restore(template);
    process.kill(machine.pid, 'SIGKILL');
    expect((await machine.exited).detail).toContain('SIGKILL');
    await expect(machine.pause()).rejects.toThrow('has ended');
  });

  test('a guest that reboots ends its VMM', async () => {
    const guest = await rig.restore(template);
    endFromInside(guest, 'b');
    expect((await guest.machine.exited).detail).toContain('status 0');
  });

  test('a panic ends an adopted machine too, and is reported', async () => {
    const guest = await rig.restore(template);
    await handOver(guest);
    await guest.machine.resume();
    endFromInside(guest, 'c');
    expect((await guest.machine.exited).detail).toContain('Kernel panic - not syncing: sysrq');
    expect(await processesIn(guest)).toEqual([]);
    expect(await rig.driver.adopt(guest.options.directory)).toBeUndefined();
    expect(await remainsOf(guest)).toEqual([]);
  });

  test(
    'a VMM that stops answering gives an error, keeps the order of calls, and can be killed',
    { tags: ['full'] },
    async () => {
      const guest = await rig.restore(template);
      await handOver(guest, { timeoutMs: SHORT_TIMEOUT_MS });
      const { machine } = guest;
      process.kill(machine.pid, 'SIGSTOP');
      await expect(machine.pause()).rejects.toThrow('has not answered');
      await expect(machine.resume()).rejects.toThrow('has not answered');
      process.kill(machine.pid, 'SIGCONT');
      expect(await guest.sh('echo running')).toBe('running');

      process.kill(machine.pid, 'SIGSTOP');
      const pausing = expect(machine.pause()).rejects.toThrow();
      await machine.kill();
      await pausing;
      expect(await remainsOf(guest)).toEqual([]);
    },
  );

  test('a VMM that waits for its storage is not taken for dead', { tags: ['full'] }, async () => {
    const guest = await rig.restore(template);
    await handOver(guest, { timeoutMs: SHORT_TIMEOUT_MS });
    await guest.sh(
      'dd if=/dev/zero of=/busy bs=64k count=1 status=none; (while dd if=/dev/zero of=/busy bs=64k count=16 oflag=direct conv=notrunc; do :; done) > /dev/null 2>&1 &',
    );
    const { server } = await rig.blocks.processes();
    process.kill(server.pid, 'SIGSTOP');
    let pausing: Promise<string>;
    try {
      await expect.poll(() => waitsForStorage(guest.machine.pid), EVENTUALLY).toBe(true);
      pausing = guest.machine.pause().then(() => 'paused', String);
      expect(await Promise.race([pausing, sleep(2 * SHORT_TIMEOUT_MS, 'waiting')])).toBe('waiting');
    } finally {
      process.kill(server.pid, 'SIGCONT');
    }
    expect(await pausing).toBe('paused');
  });

  test.each<[string, (garbage: string) => Partial<RestoreOptions>]>([
    ['a damaged state', (garbage) => ({ statePath: garbage })],
    ['a missing state', (garbage) => ({ statePath: `${garbage}.missing` })],
    ['a missing disk', (garbage) => ({ diskPath: `${garbage}.missing` })],
    ['a missing memory image', (garbage) => ({ memoryPath: `${garbage}.missing` })],
    ['a missing network namespace', (garbage) => ({ namespacePath: `${garbage}.missing` })],
  ])('a restore with %s fails and leaves no process', async (_, change) => {
    const machineSlot = await rig.machineSlot(template);
    const garbage = join(machineSlot.options.directory, 'garbage');
    await writeFile(garbage, Buffer.alloc(4096, 7));
    const restoring = rig.driver.restore({ ...(await restoreOptions(machineSlot)), ...change(garbage) });
    await expect(restoring).rejects.toThrow('The machine did not start');
    expect(await remainsOf(machineSlot)).toEqual([]);
  });

  test('a boot without a kernel fails with what the VMM said, and leaves no process', async () => {
    const machineSlot = await rig.machineSlot();
    const driver = await rig.newDriver({ kernel: join(rig.directory, 'missing') });
    await expect(driver.boot(machineSlot.options)).rejects.toThrow(/did not start.*kernel/i);
    expect(await remainsOf(machineSlot)).toEqual([]);
  });

  test('a start that is given up leaves no process', async () => {
    const machineSlot = await rig.machineSlot(template);
    const abort = new AbortController();
    const restoring = rig.driver.restore({ ...(await restoreOptions(machineSlot)), signal: abort.signal });
    abort.abort(new Error('changed my mind'));
    await expect(restoring).rejects.toThrow('changed my mind');
    expect(await remainsOf(machineSlot)).toEqual([]);
  });
});
