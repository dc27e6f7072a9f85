import type { Context } from '@temporalio/activity';
import { AenvError, mayPass } from '../domain/errors.ts';
import { originOf } from '../fleet/gc/schemas.ts';
import type { Persister, UploadSummary } from '../host/snapshots/persister.ts';
import type { Recorder } from '../host/timeline/recorder.ts';
import { messageOf } from '../util/errors.ts';
import { activity } from './define.ts';

export interface PersistActivities {
  uploadLayers(request: { snapshotId: string }): Promise<UploadSummary>;
  publishManifest(request: { snapshotId: string }): Promise<void>;
}

/** Hears of each upload that has run out of attempts, and of each that begins. */
export interface UploadFailures {
  add(snapshotId: string, error: unknown): void;
  delete(snapshotId: string): void;
}

/** Each upload that waits its turn holds one of the worker's activity slots, which starts and kills need too. */
const MAX_WAITING = 200;

/**
 * `attempts` is counted here, so that the host's setting also holds for workflows that are already open. Temporal's own
 * count also has the attempts that were refused for the backlog, or that a worker's end cut short.
 */
export function createPersistActivities(
  { persister, recorder }: { persister: Persister; recorder: Recorder },
  attempts: number,
  givenUp: UploadFailures,
): PersistActivities {
  let waiting = 0;
  const failures = new Map<string, number>();

  /** A worker that is stopping does not wait for its backlog. */
  async function attempt<T>(snapshotId: string, context: Context, work: () => Promise<T>): Promise<T> {
    const { info, cancelled, cancellationSignal } = context;
    givenUp.delete(snapshotId);
    if (waiting >= MAX_WAITING) throw new AenvError('unavailable', 'Many snapshots are waiting to be uploaded.');
    waiting++;
    const key = `${info.workflowExecution?.runId} ${info.activityType}`;
    const earlier = failures.get(key) ?? 0;
    failures.delete(key);
    const done = work().catch((cause: unknown) => {
      const count = earlier + (cancellationSignal.aborted ? 0 : 1);
      if (!cancellationSignal.aborted && (!mayPass(cause) || count >= attempts)) givenUp.add(snapshotId, cause);
      if (!mayPass(cause)) throw cause;
      if (count >= attempts) throw new AenvError('failed', messageOf(cause), { cause });
      failures.set(key, count);
      throw cause;
    });
    return Promise.race([cancelled, done.finally(() => waiting--)]);
  }

  return {
    uploadLayers: activity(({ snapshotId }, context) =>
      attempt(snapshotId, context, () => persister.uploadLayers(snapshotId, context.cancellationSignal)),
    ),
    publishManifest: activity(({ snapshotId }, context) =>
      attempt(snapshotId, context, async () => {
        // From here on another host may go on with the sandbox's record. A damaged one must not hold up the snapshot.
        await recorder.flush(originOf(snapshotId).maker).catch(() => undefined);
        await persister.publishManifest(snapshotId);
      }),
    ),
  };
}
