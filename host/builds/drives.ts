// Gives a build's disk its drives, once the steps are done.
import { type BuildPlan, ownDrivesOf } from '../../domain/builds/plan.ts';
import { Drive } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import { drivesOf, type LayeredDrive, mapWritable } from '../../domain/manifest.ts';
import { DRIVES_FORMAT } from '../../domain/record.ts';
import { raiseFormat } from '../../store/fleet.ts';
import type { BuildTools } from './tools.ts';

export interface Attachment {
  buildId: string;
  /** The snapshot to make, and the one that has its root disk. */
  snapshotId: string;
  parentId: string;
  /** The snapshot whose drives it inherits, or one for each drive of its plan, whose root disk becomes that drive. */
  from: string | { snapshotId: string; image: string }[];
}

async function drivesFrom(
  { snapshots }: BuildTools,
  plan: BuildPlan,
  from: Attachment['from'],
): Promise<LayeredDrive[]> {
  if (typeof from === 'string') {
    const parent = await snapshots.load(from);
    // As on its root disk, a template's top layer has only what its start command wrote.
    return drivesOf(plan.boot ? { ...parent, ...mapWritable(parent, (chain) => chain.slice(0, -1)) } : parent);
  }
  return Promise.all(
    ownDrivesOf(plan).map(async ({ id, readOnly, mountPath, subPath }, index) => {
      const made = from[index];
      if (!made) throw new AenvError('failed', `Drive ${JSON.stringify(id)} has not been made.`);
      const { disk: layers, resources } = await snapshots.load(made.snapshotId);
      return { id, image: made.image, readOnly, mountPath, subPath, diskMiB: resources.diskMiB, index, layers };
    }),
  );
}

export async function attachDrives(
  tools: BuildTools,
  { buildId, snapshotId, parentId, from }: Attachment,
): Promise<void> {
  const { builds, snapshots, store } = tools;
  const drives = await drivesFrom(tools, await builds.plan(buildId), from);
  const parent = await snapshots.load(parentId);
  await raiseFormat(store, DRIVES_FORMAT);
  await snapshots.save({
    ...parent,
    format: DRIVES_FORMAT,
    id: snapshotId,
    resources: { ...parent.resources, drives: drives.map((drive) => Drive.parse(drive)) },
    drives: drives.map(({ layers }) => layers),
  });
}
