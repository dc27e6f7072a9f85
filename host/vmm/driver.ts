import { writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import type { Logger } from 'pino';
import { incompatibility } from '../../domain/compatibility.ts';
import type { Vmm } from '../../domain/machine.ts';
import { MIB } from '../../domain/manifest.ts';
import { type DetachedProcess, endProcess, isAlive } from '../../util/process.ts';
import { type Blocks, dumpOf } from '../layers/blocks.ts';
import { DumpRoom } from './dump-room.ts';
import { driveFile, FILES, type VmmRecord, readVmmRecord, writeVmmRecord } from './folder.ts';
import { type JailOptions, removeCgroups } from './jail.ts';
import type { Grant, Launching } from './launch.ts';
import type { Machine, MachineDriver, MachineOptions, RestoreOptions, SpawnOptions } from './machine.ts';
import type { RateLimits } from './rate-limits.ts';
import { endVmmIn } from './reclaim.ts';
import { DEFAULT_TIMEOUT_MS } from './timeout.ts';
import { VmmMachine } from './vmm-machine.ts';

export interface DriverOptions {
  /** The VMM's executable. */
  program: string;
  kernel: string;
  initramfs: string;
  /** Without it VMMs run bare, which only a benchmark's baseline may do. */
  jail?: JailOptions;
  rateLimits?: RateLimits;
  blocks: Blocks;
  logger: Logger;
  /** How long a VMM may stay silent, apart from time spent on storage. @default 30_000 */
  timeoutMs?: number;
}

export type SpawnMode = VmmRecord['origin'];

/** A spare has no disk yet. */
export type Spawning = SpawnOptions | MachineOptions;

/** What differs between VMMs before their process exists. */
export interface VmmKind {
  vmm: Vmm;
  /** With no link in its path. */
  program: string;
  launching: Launching;
  /** Whether it reads a saved state from a file. */
  opensState: boolean;
  /** Whether it saves its guest's memory by writing it to a file. */
  dumpsMemory: boolean;
  commandLine: (machine: Spawning, mode: SpawnMode) => string[];
}

const readOnly = (name: string, path: string): Grant => ({ name, path, writable: false });

function emptyFileIn(directory: string): string {
  const path = join(directory, 'empty');
  writeFileSync(path, '', { mode: 0o400 });
  return path;
}

function disks({ directory, diskPath, modulesPath, drives = [] }: MachineOptions): Grant[] {
  // The guest knows a disk by its place, so the drives' stay the same without modules.
  const modules = modulesPath ?? (drives.length > 0 && emptyFileIn(directory));
  return [
    { name: FILES.disk, path: diskPath, writable: true },
    ...(modules ? [readOnly(FILES.modules, modules)] : []),
    ...drives.map(({ path, readOnly }, index) => ({ name: driveFile(index), path, writable: !readOnly })),
  ];
}

export function createDriver(kind: VmmKind, options: DriverOptions): MachineDriver {
  const { kernel, initramfs, blocks, logger, rateLimits = {}, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  const { vmm, program, launching } = kind;
  const tools = { blocks, dumpRoom: new DumpRoom(), logger, rateLimits, timeoutMs };

  const snapshotFiles = (wanted: RestoreOptions): Grant[] => [
    ...disks(wanted),
    readOnly(FILES.memory, wanted.memoryPath),
    ...(kind.opensState ? [readOnly(FILES.state, wanted.statePath)] : []),
  ];

  const closeDump = (directory: string): Promise<void> => blocks.closeDisk(dumpOf(basename(directory)));
  const reclaim = (directory: string): Promise<void> => endVmmIn(directory).then(() => closeDump(directory));

  async function spawn(wanted: Spawning, mode: SpawnMode, files: Grant[]): Promise<[VmmMachine, DetachedProcess]> {
    const { directory, memoryMiB } = wanted;
    const { jailed } = launching;
    // A bare VMM is a benchmark's baseline, which saves nothing through us.
    const hasDump = kind.dumpsMemory && jailed;
    let spawned: DetachedProcess | undefined;
    let record: VmmRecord;
    try {
      const path = hasDump && (await blocks.openDump(basename(directory), memoryMiB * MIB));
      const granted = path ? [...files, { name: FILES.dump, path, writable: true }] : files;
      spawned = await launching.start({ ...wanted, program, args: kind.commandLine(wanted, mode), files: granted });
      record = { format: 1, vmm, process: spawned.id, jailed, hasDump, memoryMiB, origin: mode, started: false };
      writeVmmRecord(directory, record);
    } catch (error) {
      if (spawned) await endProcess(spawned.id);
      await removeCgroups(directory);
      if (hasDump) await closeDump(directory);
      throw error;
    }
    return [new VmmMachine({ directory, record, exit: spawned.exit, ...tools }), spawned];
  }

  return {
    vmm,
    incompatibility: (saved) => incompatibility(saved, vmm),
    async boot(wanted) {
      wanted.signal?.throwIfAborted();
      const files = [...disks(wanted), readOnly(FILES.kernel, kernel), readOnly(FILES.initramfs, initramfs)];
      const [machine] = await spawn(wanted, 'boot', files);
      await machine.start((control) => control.boot(wanted), wanted.signal);
      return machine;
    },
    async restore(wanted) {
      wanted.signal?.throwIfAborted();
      const [machine] = await spawn(wanted, 'restore', snapshotFiles(wanted));
      await machine.start((control) => control.restore(wanted), wanted.signal);
      return machine;
    },
    async spawnSpare({ cpuCount, memoryMiB, drives, directory, namespacePath }) {
      const [machine, spawned] = await spawn({ cpuCount, memoryMiB, drives, directory, namespacePath }, 'restore', []);
      const restore = async (wanted: RestoreOptions): Promise<Machine> => {
        await machine.start(async (control) => {
          await control.isPaused(); // Once it answers, its jail is whole.
          await launching.give(directory, spawned, snapshotFiles(wanted));
          await control.restore(wanted, true);
        }, wanted.signal);
        return machine;
      };
      return { machine, restore };
    },
    async adopt(directory) {
      const record = readVmmRecord(directory);
      if (record?.started && isAlive(record.process)) {
        return new VmmMachine({ directory, record, ...tools });
      }
      await reclaim(directory);
      return undefined;
    },
    reclaim,
  };
}
