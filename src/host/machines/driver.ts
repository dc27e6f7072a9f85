import { symlinkSync } from 'node:fs';
import { join, resolve } from 'node:path';
import type { Logger } from 'pino';
import type { Vmm } from '../../domain/machine.ts';
import type { Blocks } from '../layers/blocks.ts';
import { endProcess, isAlive, spawnDetached } from '../process.ts';
import { FILES, type MachineRecord, readMachineRecord, writeMachineRecord } from './folder.ts';
import type { Machine, MachineDriver, RestoreOptions, SpawnOptions } from './machine.ts';
import { DEFAULT_PATIENCE_MS } from './patience.ts';
import { reclaim } from './reclaim.ts';
import { VmmMachine } from './vmm-machine.ts';

export interface DriverOptions {
  /** The VMM's executable. */
  program: string;
  kernel: string;
  initramfs: string;
  blocks: Blocks;
  logger: Logger;
  /** How long a VMM may stay silent, apart from time spent on storage. @default 30_000 */
  patienceMs?: number;
}

export type SpawnMode = MachineRecord['origin'] | 'spare';

/** What differs between VMMs before their process exists. */
export interface VmmKind {
  vmm: Vmm;
  incompatibility: (saved: Vmm) => string | undefined;
  commandLine: (machine: SpawnOptions, mode: SpawnMode) => string[];
}

/** Links files into a machine's folder, by their name there. */
function link(directory: string, files: Record<string, string>): void {
  for (const [name, path] of Object.entries(files)) symlinkSync(resolve(path), join(directory, name));
}

const snapshotFiles = ({ diskPath, memoryPath, statePath }: RestoreOptions): Record<string, string> => ({
  [FILES.disk]: diskPath,
  [FILES.memory]: memoryPath,
  [FILES.state]: statePath,
});

export function createDriver(kind: VmmKind, options: DriverOptions): MachineDriver {
  const { program, kernel, initramfs, blocks, logger, patienceMs = DEFAULT_PATIENCE_MS } = options;
  const { vmm } = kind;

  async function spawn(wanted: SpawnOptions, mode: SpawnMode): Promise<VmmMachine> {
    const { directory, namespacePath, memoryMiB } = wanted;
    const origin = mode === 'boot' ? 'boot' : 'restore';
    // nsenter becomes the VMM, under the same pid.
    const command = [`--net=${namespacePath}`, '--', program, ...kind.commandLine(wanted, mode)];
    const { id, exit } = await spawnDetached('nsenter', command, {
      cwd: directory,
      logPath: join(directory, FILES.log),
    });
    const record: MachineRecord = { format: 1, vmm, process: id, memoryMiB, origin, started: false };
    try {
      writeMachineRecord(directory, record);
    } catch (error) {
      await endProcess(id);
      throw error;
    }
    return new VmmMachine({ directory, record, exit, blocks, logger, patienceMs });
  }

  return {
    vmm,
    incompatibility: kind.incompatibility,
    async boot(wanted) {
      wanted.signal?.throwIfAborted();
      link(wanted.directory, { [FILES.disk]: wanted.diskPath, [FILES.kernel]: kernel, [FILES.initramfs]: initramfs });
      const machine = await spawn(wanted, 'boot');
      await machine.start((control) => control.boot(wanted), wanted.signal);
      return machine;
    },
    async restore(wanted) {
      wanted.signal?.throwIfAborted();
      link(wanted.directory, snapshotFiles(wanted));
      const machine = await spawn(wanted, 'restore');
      await machine.start((control) => control.restore(wanted), wanted.signal);
      return machine;
    },
    async spawnSpare(options) {
      const machine = await spawn(options, 'spare');
      const restore = async (wanted: RestoreOptions): Promise<Machine> => {
        await machine.start(async (control) => {
          link(wanted.directory, snapshotFiles(wanted));
          await control.restore(wanted, true);
        }, wanted.signal);
        return machine;
      };
      return { machine, restore };
    },
    async adopt(directory) {
      const record = readMachineRecord(directory);
      if (record?.started && isAlive(record.process)) {
        return new VmmMachine({ directory, record, blocks, logger, patienceMs });
      }
      await reclaim(directory);
      return undefined;
    },
    reclaim,
  };
}
