import { constants } from 'node:fs';
import { copyFile, link, rename } from 'node:fs/promises';
import type { Resources } from '../../domain/machine.ts';
import { FORMAT } from '../../domain/record.ts';
import { draftOf } from '../../store/files.ts';
import { hasCode } from '../../util/errors.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { InstalledDisk } from '../setup/toolchain.ts';
import type { LocalSnapshots } from './local.ts';

export interface BaseDiskOptions {
  base: InstalledDisk;
  blocks: Blocks;
  snapshots: LocalSnapshots;
}

/** Puts a layer that set-up made where the block daemon finds it. */
export async function installLayer(blocks: Blocks, { layerId, path: source }: InstalledDisk): Promise<void> {
  const target = blocks.layerPath(layerId);
  try {
    await link(source, target);
  } catch (error) {
    if (hasCode(error, 'EEXIST')) return;
    const draft = draftOf(target);
    await copyFile(source, draft, constants.COPYFILE_FICLONE);
    await rename(draft, target);
  }
}

/** Makes a disk-only snapshot of the file system that set-up built. */
export async function saveBaseDisk(
  { base, blocks, snapshots }: BaseDiskOptions,
  snapshotId: string,
  size: Omit<Resources, 'diskMiB'>,
): Promise<Resources> {
  await installLayer(blocks, base);
  const resources = { ...size, diskMiB: base.diskMiB };
  await snapshots.save({
    format: FORMAT,
    id: snapshotId,
    createdAt: new Date().toISOString(),
    resources,
    guest: { user: 'user', env: {} },
    disk: [{ id: base.layerId }],
  });
  return resources;
}
