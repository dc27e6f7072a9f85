import type { SnapshotRef } from '../domain/manifest.ts';
import type { Checkpoint } from '../domain/timeline/checkpoints.ts';
import type { DurableSnapshots } from '../fleet/durable-snapshots.ts';
import type { SandboxRecords } from '../store/sandbox-records.ts';
import { activity } from './define.ts';

export interface RecoveryRequest {
  /** The type of the event that the sandbox's history shows. */
  purpose: 'recover';
  id: string;
  /** Its latest machine's. */
  epoch: number;
  /** What that machine started from, or what it ended in. */
  saved: SnapshotRef;
  startedFromSaved: boolean;
}

export interface RecoveryActivities {
  /** Lets no machine up to `epoch` add a checkpoint. Gives what is newest and durable: a checkpoint, `saved`, or none. */
  fenceRecord(request: RecoveryRequest): Promise<Checkpoint | 'saved' | undefined>;
}

export const createRecoveryActivities = (records: SandboxRecords, durable: DurableSnapshots): RecoveryActivities => ({
  fenceRecord: activity(async ({ id, epoch, saved, startedFromSaved }) => {
    let newest: Checkpoint | undefined;
    await records.update(id, (record) => {
      record.epoch = Math.max(record.epoch, epoch + 1);
      newest = record.newest;
    });
    if (!newest || (startedFromSaved && newest.epoch === epoch)) return newest;
    return (await durable.manifestOf(saved.id)) ? 'saved' : newest;
  }),
});
