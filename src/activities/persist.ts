import type { Context } from '@temporalio/activity';
import { AenvError, messageOf } from '../domain/errors.ts';
import type { Persister, UploadSummary } from '../host/snapshots/persister.ts';
import { activity } from './define.ts';

export interface PersistActivities {
  uploadLayers(request: { snapshotId: string }): Promise<UploadSummary>;
  publishManifest(request: { snapshotId: string }): Promise<void>;
}

/** Each upload that waits its turn holds one of the worker's activity slots, which starts and kills need too. */
const MAX_WAITING = 200;

/** `attempts` is counted here, so that the host's setting also holds for workflows that are already open. */
export function createPersistActivities(persister: Persister, attempts: number): PersistActivities {
  let waiting = 0;

  /** A worker that is stopping does not wait for its backlog. */
  async function attempt<T>({ info, cancelled }: Context, work: () => Promise<T>): Promise<T> {
    if (waiting >= MAX_WAITING) throw new AenvError('unavailable', 'Many snapshots are waiting to be uploaded.');
    waiting++;
    const done = work().catch((cause: unknown) => {
      throw info.attempt < attempts ? cause : new AenvError('failed', messageOf(cause), { cause });
    });
    return Promise.race([cancelled, done.finally(() => waiting--)]);
  }

  return {
    uploadLayers: activity(({ snapshotId }, context) =>
      attempt(context, () => persister.uploadLayers(snapshotId, context.cancellationSignal)),
    ),
    publishManifest: activity(({ snapshotId }, context) =>
      attempt(context, () => persister.publishManifest(snapshotId)),
    ),
  };
}
