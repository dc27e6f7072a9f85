import { realpath } from 'node:fs/promises';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import type { Vmm } from '../../domain/machine.ts';
import { createDriver, type DriverOptions, type Spawning, type SpawnMode } from './driver.ts';
import { driveFile, FILES } from './folder.ts';
import { isOlder, readHostCpu, readVersion } from './identity.ts';
import { Jails } from './jail.ts';
import { KERNEL_ARGUMENTS } from './kernel-arguments.ts';
import { BARE } from './launch.ts';
import type { MachineDriver, MachineOptions, SpawnOptions } from './machine.ts';
import { blankMemory, blockNodes, INCOMING, mappedMemory } from './qemu-files.ts';

/** x86-64-v3, without the features that emulation lacks. */
const CPU_MODEL = 'Haswell-v4,-pcid,-x2apic,-tsc-deadline,-invpcid,-spec-ctrl';

/** `microvm` has 24 virtio-mmio transports. Every machine takes four, and a guest hangs on a disk in the last. */
const MAX_MMIO_DRIVES = 19;

/** A saved state fits only this set of devices, in this order. Changing them breaks every stored snapshot. */
function hardware({ cpuCount, memoryMiB, drives = [] }: SpawnOptions): string[] {
  // The guest finds PCI devices first, so the disks keep their order only if all are of one kind.
  const hasPci = drives.length > MAX_MMIO_DRIVES;
  const disk = hasPci ? 'virtio-blk-pci,disable-legacy=on,num-queues=1' : 'virtio-blk-device';
  return [
    ['-nodefaults', '-no-user-config', '-no-reboot', '-S'],
    ['-display', 'none'],
    ['-machine', `microvm,acpi=on,rtc=on,pit=off,pic=off,suppress-vmdesc=on${hasPci ? ',pcie=on' : ''}`],
    ['-cpu', CPU_MODEL],
    ['-smp', String(cpuCount)],
    ['-m', `${memoryMiB}M`],
    ['-global', 'virtio-mmio.force-legacy=false'],
    // A state that was saved without memory has no configuration section.
    ['-global', 'migration.send-configuration=off'],
    ['-global', 'migration.announce-rounds=0'],
    ['-qmp', `unix:${FILES.controlSocket},server=on,wait=off`],
    ['-serial', `unix:${FILES.consoleSocket},server=on,wait=off`],
    // By default a full disk would pause the machine, and nobody would know.
    ['-device', `${disk},drive=${FILES.disk},werror=report`],
    ['-device', `virtio-net-device,netdev=net,mac=${GUEST_NETWORK.mac}`],
    ['-device', 'virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on'],
    // After those, so that a state that was saved without it still fits.
    ['-device', `${disk},drive=${FILES.modules}`],
    ...drives.map((_drive, index) => ['-device', `${disk},drive=${driveFile(index)},werror=report`]),
  ].flat();
}

/** Room for translated code. Once it is full all is translated again, which large programs such as Docker's cause often. */
const codeCacheMiB = (memoryMiB: number): number => Math.min(Math.max(Math.floor(memoryMiB / 8), 32), 256);

/** Before 8.1, a CPU on a thread of its own can keep kernel code that another was patching, and the guest panics. */
const emulation = (version: string, { cpuCount, memoryMiB }: SpawnOptions): string[] => [
  '-accel',
  `tcg,tb-size=${codeCacheMiB(memoryMiB)},thread=${cpuCount > 1 && isOlder(version, '8.1') ? 'single' : 'multi'}`,
];

const JAILED = [
  ['-sandbox', 'on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny'],
  // `aenv-jail` has opened it.
  ['-netdev', 'tap,id=net,fd=32'],
].flat();
const UNJAILED = ['-netdev', `tap,id=net,ifname=${GUEST_NETWORK.tap},script=no,downscript=no`];

const withFiles = (machine: MachineOptions, memory: object[]): string[] =>
  [
    ['-machine', 'memory-backend=ram'],
    ...blockNodes(machine).map((node) => ['-blockdev', JSON.stringify(node)]),
    ...memory.map((object) => ['-object', JSON.stringify(object)]),
  ].flat();

/**
 * Before 8.0, `cmpxchg16b` can leave stray bits in the flags, and an interrupt just then ends in a double fault. The
 * kernel's allocator uses it all the time, and does without if it is told that the CPU lacks it.
 */
const workarounds = (version: string): string[] => (isOlder(version, '8.0') ? ['clearcpuid=cx16'] : []);

function bootArguments(machine: MachineOptions, version: string, tscKHz: number): string[] {
  const { memoryMiB, kernelArguments = [] } = machine;
  // The guest reads the host's counter, and cannot measure it on a busy host. A triple fault needs no firmware.
  const append = [...KERNEL_ARGUMENTS, 'tsc=reliable', `tsc_early_khz=${tscKHz}`, 'no_timer_check', 'reboot=t'];
  return [
    withFiles(machine, [blankMemory(memoryMiB)]),
    ['-kernel', FILES.kernel],
    ['-initrd', FILES.initramfs],
    ['-append', [...append, ...workarounds(version), ...kernelArguments].join(' ')],
  ].flat();
}

function startArguments(machine: Spawning, mode: SpawnMode, version: string, tscKHz: number): string[] {
  if (!('diskPath' in machine)) return ['-preconfig', '-incoming', 'defer'];
  if (mode === 'boot') return bootArguments(machine, version, tscKHz);
  return [...withFiles(machine, mappedMemory(machine.memoryMiB)), '-incoming', INCOMING];
}

/** QEMU's `microvm` under software emulation, which runs anywhere. */
export async function createQemuDriver(options: DriverOptions): Promise<MachineDriver> {
  const [version, { tscKHz }] = await Promise.all([readVersion('qemu', options.program), readHostCpu()]);
  const vmm: Vmm = { name: 'qemu', version, cpu: `${CPU_MODEL}@${tscKHz}` };
  return createDriver(
    {
      vmm,
      program: await realpath(options.program),
      launching: options.jail ? new Jails(options.jail) : BARE,
      opensState: false,
      dumpsMemory: false,
      commandLine: (machine, mode) => [
        ...hardware(machine),
        ...(options.jail ? JAILED : UNJAILED),
        ...emulation(version, machine),
        ...startArguments(machine, mode, version, tscKHz),
      ],
    },
    options,
  );
}
