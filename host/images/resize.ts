import { AenvError } from '../../domain/errors.ts';
import type { LayerId } from '../../domain/layer.ts';
import { MIB } from '../../domain/manifest.ts';
import type { Blocks, Stack } from '../layers/blocks.ts';
import { recoverAndInspect, resize, type Usage } from './file-system.ts';
import { hasLayer, withWorkDisk } from './work-disk.ts';

export const MAX_DISK_MIB = 2 ** 20;

const MIN_MARGIN_BYTES = 32 * MIB;
/** More than a group's bitmaps and its share of the descriptors and their copies. */
const GROUP_EXTRAS_SHARE = 0.001;

export interface ResizeOptions {
  blocks: Blocks;
  /** The path of `aenv-convert`. */
  program: string;
  /** The file system states its own size, so for an overlaybd image `bytes` may be a guess. */
  stack: Stack;
  layerId: LayerId;
  /** Alone, the exact size. */
  diskMiB?: number;
  /** The disk is made large enough for this much to be free, but no smaller than `diskMiB`. */
  minFreeMiB?: number;
  /** A disk that is larger than needed stays as it is. */
  keepLarger?: boolean;
  signal?: AbortSignal;
}

/** The smallest disk that holds what is in use and leaves `freeMiB`. */
function neededMiB(usage: Usage, freeMiB: number): number {
  const tableBytes = usage.inodesPerGroup * usage.inodeBytes;
  // Two bitmap blocks, each with a bit for every block of the group.
  const bitmapBytes = 2 * Math.sqrt(usage.groupBytes / 8);
  const contentBytes = usage.bytes - usage.freeBytes - usage.groups * (tableBytes + bitmapBytes);
  // A shrink cannot reuse the inode tables that it drops from the last cluster of groups.
  const marginBytes = Math.max(MIN_MARGIN_BYTES, usage.groupsPerFlex * tableBytes);
  const wantedBytes = contentBytes + marginBytes + freeMiB * MIB;

  const overheadBytes = tableBytes + usage.groupBytes * GROUP_EXTRAS_SHARE;
  const groups = Math.ceil(wantedBytes / (usage.groupBytes - overheadBytes));
  const forBlocks = wantedBytes + groups * overheadBytes;
  // Inodes come with groups, and a guest needs some of its own. The last group must at least hold its table.
  const inodeGroups = Math.ceil((usage.usedInodes + 1024) / usage.inodesPerGroup);
  const forInodes = (inodeGroups - 1) * usage.groupBytes + marginBytes;
  return Math.ceil(Math.max(forBlocks, forInodes) / MIB);
}

function chooseMiB(usage: Usage, { diskMiB, minFreeMiB }: ResizeOptions): number {
  const needed = neededMiB(usage, minFreeMiB ?? 0);
  if (minFreeMiB === undefined && diskMiB !== undefined && diskMiB < needed && diskMiB * MIB < usage.bytes) {
    throw new AenvError(
      'invalid',
      `The image does not fit on a disk of ${diskMiB} MiB; give it at least ${needed} MiB.`,
    );
  }
  const chosen = minFreeMiB === undefined ? (diskMiB ?? needed) : Math.max(diskMiB ?? 0, needed);
  if (chosen <= MAX_DISK_MIB) return chosen;
  throw new AenvError('invalid', `A disk of ${chosen} MiB is past the limit of ${MAX_DISK_MIB} MiB; ask for less.`);
}

/**
 * Grows or shrinks a disk's file system in the layer `layerId`, and returns the new disk. One that has the right size
 * gets no layer. Safe to repeat. A memory image taken with the old disk cannot be used with the new one.
 */
export async function resizeDisk(options: ResizeOptions): Promise<Stack> {
  const { blocks, program, stack, layerId, signal } = options;
  if (![options.diskMiB, options.minFreeMiB].every((mib = 0) => Number.isSafeInteger(mib) && mib >= 0)) {
    throw new AenvError('invalid', 'A disk size must be a whole number of MiB.');
  }
  const call = { program, signal, failure: 'The disk cannot be resized' };
  // The new size is known only once the disk is open, and unwritten space costs nothing.
  const roomy = { layers: stack.layers, bytes: Math.max(stack.bytes, MAX_DISK_MIB * MIB) };
  return withWorkDisk({ blocks, stack: roomy, layerId }, async (disk) => {
    const usage = await recoverAndInspect(call, disk.path);
    const mib = Math.max(chooseMiB(usage, options), options.keepLarger ? Math.ceil(usage.bytes / MIB) : 0);
    const bytes = mib * MIB;
    if (bytes === usage.bytes && usage.clean) return { layers: stack.layers, bytes };
    if (!(await hasLayer(blocks, layerId))) {
      await resize(call, disk.path, mib);
      await disk.seal();
    }
    return { layers: [...stack.layers, { id: layerId }], bytes };
  });
}
