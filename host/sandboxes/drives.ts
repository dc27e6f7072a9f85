// A machine's attached drives, as exports of the block daemon and as mounts in its guest.
import type { Logger } from 'pino';
import { AenvError } from '../../domain/errors.ts';
import { derivedId } from '../../domain/ids.ts';
import { type Disks, drivesOf, type LayeredDrive, MIB, writableDrivesOf } from '../../domain/manifest.ts';
import type { AgentClient } from '../agent/client.ts';
import { AgentError } from '../agent/errors.ts';
import type { Stack } from '../layers/blocks.ts';

export const stackOf = ({ layers, diskMiB }: LayeredDrive): Stack => ({ layers, bytes: diskMiB * MIB });

/** That of a read-only drive is the same for all machines that have its layers. */
export const exportOf = (machine: string, { index, readOnly, layers, diskMiB }: LayeredDrive): string =>
  readOnly ? `drive_${derivedId(String(diskMiB), ...layers.map(({ id }) => id))}` : `${machine}.drive${index}`;

export const isDriveOf = (machine: string, name: string): boolean => name.startsWith(`${machine}.drive`);

export interface WritableDisk extends Stack {
  /** Of its export. */
  name: string;
  /** Which drive it is, unless it is the root disk. */
  drive?: number;
}

/** The root disk first. */
export const writableDisksOf = (machine: string, disks: Disks): WritableDisk[] => [
  { name: machine, layers: disks.disk, bytes: disks.resources.diskMiB * MIB },
  ...writableDrivesOf(disks).map((drive) => ({
    name: exportOf(machine, drive),
    drive: drive.index,
    ...stackOf(drive),
  })),
];

/**
 * For a machine that has booted. One drive may lie within another. A sandbox that has put something in a drive's way,
 * or has formatted it, boots without that mount, or its user could never get at their files again.
 */
export async function mountDrives(
  agent: AgentClient,
  disks: Disks,
  { signal, logger }: { signal: AbortSignal; logger: Logger },
): Promise<void> {
  const sandbox = disks.disk.at(-1)?.owner;
  const outerFirst = drivesOf(disks).sort((a, b) => a.mountPath.length - b.mountPath.length);
  for (const { id, index, mountPath, subPath } of outerFirst) {
    try {
      await agent.mountDrive({ drive: index, path: mountPath, subPath }, signal);
    } catch (error) {
      if (!(error instanceof AgentError) || error.kind === 'unavailable') throw error;
      const isRefused = error.code !== 'failed' && error.code !== 'exhausted';
      const message = `Drive ${JSON.stringify(id)} cannot be mounted: ${error.message}`;
      if (!isRefused || sandbox === undefined) throw new AenvError(isRefused ? 'invalid' : error.kind, message);
      logger.warn({ sandbox }, message);
    }
  }
}
