import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { LayerId } from '../../domain/layer.ts';
import { Vmm } from '../../domain/machine.ts';
import { hasCode } from '../../util/errors.ts';
import { ProcessId } from '../../util/process.ts';

/**
 * The names in a VMM's working folder; only the log is in the machine's own. A VMM is given only these relative paths.
 * Firecracker's snapshots hold the disks', so those can never change.
 */
export const FILES = {
  disk: 'disk',
  modules: 'modules',
  memory: 'memory',
  state: 'state',
  dump: 'dump',
  kernel: 'kernel',
  initramfs: 'initramfs',
  controlSocket: 'control.sock',
  consoleSocket: 'console.sock',
  incomingSocket: 'incoming.sock',
  log: 'console.log',
} as const;

export const driveFile = (index: number): string => `drive${index}`;

/** In the folder of a jailed machine, the one part that its VMM can see. */
export const WORK_FOLDER = 'vmm';

export const VmmRecord = z.object({
  format: z.literal(1),
  vmm: Vmm,
  process: ProcessId,
  jailed: z.boolean().default(false),
  /** Its VMM was given an export to dump memory into. */
  hasDump: z.boolean().optional(),
  memoryMiB: z.int().positive(),
  origin: z.enum(['boot', 'restore']),
  /** False until the CPUs run. */
  started: z.boolean(),
  /** Written before the VMM is asked, and again when the layer exists. */
  lastCapture: z.object({ layerId: LayerId, finished: z.boolean() }).optional(),
});
export type VmmRecord = z.infer<typeof VmmRecord>;

export const workFolderOf = (directory: string, { jailed }: VmmRecord): string =>
  jailed ? join(directory, WORK_FOLDER) : directory;

const recordPath = (directory: string): string => join(directory, 'vmm.json');

/** Not synced to the disk: the process that it describes does not survive the host either. */
export function writeVmmRecord(directory: string, record: VmmRecord): void {
  const path = recordPath(directory);
  writeFileSync(`${path}.draft`, JSON.stringify(record));
  renameSync(`${path}.draft`, path);
}

/** Undefined if there is none, or only what a power cut left of one. */
export function readVmmRecord(directory: string): VmmRecord | undefined {
  try {
    return VmmRecord.parse(JSON.parse(readFileSync(recordPath(directory), 'utf8')));
  } catch (error) {
    if (hasCode(error, 'ENOENT') || error instanceof SyntaxError) return undefined;
    throw error;
  }
}
