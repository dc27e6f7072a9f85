import { symlinkSync } from 'node:fs';
import { join, resolve } from 'node:path';
import type { Logger } from 'pino';
import type { Vmm } from '../../domain/machine.ts';
import type { Blocks } from '../layers/blocks.ts';
import { endProcess, isAlive, spawnDetached } from '../process.ts';
import type { VmmControl } from './control.ts';
import { FILES, type MachineRecord, readMachineRecord, writeMachineRecord } from './folder.ts';
import type { Machine, MachineDriver, MachineOptions } from './machine.ts';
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

/** What differs between VMMs before their process exists. */
export interface VmmKind {
  vmm: Vmm;
  incompatibility: (saved: Vmm) => string | undefined;
  commandLine: (machine: MachineOptions, origin: MachineRecord['origin']) => string[];
}

interface Start {
  origin: MachineRecord['origin'];
  /** Files to link into the machine's folder, by their name there. */
  links: Record<string, string>;
  begin: (control: VmmControl) => Promise<void>;
}

export function createDriver(kind: VmmKind, options: DriverOptions): MachineDriver {
  const { program, kernel, initramfs, blocks, logger, patienceMs = DEFAULT_PATIENCE_MS } = options;
  const { vmm } = kind;

  async function start(wanted: MachineOptions, { origin, links, begin }: Start): Promise<Machine> {
    const { directory, namespacePath, memoryMiB, signal } = wanted;
    signal?.throwIfAborted();
    for (const [name, path] of Object.entries({ [FILES.disk]: wanted.diskPath, ...links })) {
      symlinkSync(resolve(path), join(directory, name));
    }
    // nsenter becomes the VMM, under the same pid.
    const command = [`--net=${namespacePath}`, '--', program, ...kind.commandLine(wanted, origin)];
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
    const machine = new VmmMachine({ directory, record, exit, blocks, logger, patienceMs });
    await machine.start(begin, signal);
    return machine;
  }

  return {
    vmm,
    incompatibility: kind.incompatibility,
    boot: (wanted) =>
      start(wanted, {
        origin: 'boot',
        links: { [FILES.kernel]: kernel, [FILES.initramfs]: initramfs },
        begin: (control) => control.boot(wanted),
      }),
    restore: (wanted) =>
      start(wanted, {
        origin: 'restore',
        links: { [FILES.memory]: wanted.memoryPath, [FILES.state]: wanted.statePath },
        begin: (control) => control.restore(wanted),
      }),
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
