import { z } from 'zod';
import { SnapshotId } from '../names.ts';

export const Checkpoint = z.object({
  snapshotId: SnapshotId,
  /** Of the machine that it was taken of. */
  epoch: z.int(),
  /** The last step that ended in it or in one before it. */
  step: z.int(),
});
export type Checkpoint = z.infer<typeof Checkpoint>;

export const checkpointName = (sandboxId: string, step: number): string => `${sandboxId}@${step}`;

export function parseCheckpointName(text: string): { sandboxId: string; step: number } | undefined {
  const [, sandboxId, step] = /^([a-z0-9]{20})@(\d{1,9})$/.exec(text) ?? [];
  return sandboxId === undefined ? undefined : { sandboxId, step: Number(step) };
}

/** For the snapshots that a host takes without its sandbox's workflow: checkpoints, and the present of a diff. */
export const unnumberedSnapshotId = (sandboxId: string, unique: string): string => `${sandboxId}-at-${unique}`;

export const sandboxOfUnnumbered = (snapshotId: string): string | undefined =>
  /^([a-z0-9]{20})-at-/.exec(snapshotId)?.[1];

export interface Retention {
  recordKeepSeconds: number;
  checkpointKeepSeconds: number;
}

/** In milliseconds, as is `endedAt`. Checkpoints are found through the record, and so go with it at the latest. */
export function keptUntil(retention: Retention, endedAt: number): { record: number; checkpoints: number } {
  const record = endedAt + retention.recordKeepSeconds * 1000;
  return { record, checkpoints: Math.min(record, endedAt + retention.checkpointKeepSeconds * 1000) };
}
