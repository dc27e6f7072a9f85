import type { Context } from '@temporalio/activity';
import { AenvError, messageOf } from '../domain/errors.ts';
import type { Persister, UploadSummary } from '../host/snapshots/persister.ts';
import { activity } from './define.ts';

export interface PersistActivities {
  uploadLayers(request: { snapshotId: string }): Promise<UploadSummary>;
  publishManifest(request: { snapshotId: string }): Promise<void>;
}

/** `attempts` is counted here, so that the host's setting also holds for workflows that are already open. */
export function createPersistActivities(persister: Persister, attempts: number): PersistActivities {
  const giveUpAtLast =
    ({ info }: Context) =>
    (cause: unknown) => {
      throw info.attempt < attempts ? cause : new AenvError('failed', messageOf(cause), { cause });
    };
  return {
    uploadLayers: activity(({ snapshotId }, context) =>
      persister.uploadLayers(snapshotId, context.cancellationSignal).catch(giveUpAtLast(context)),
    ),
    publishManifest: activity(({ snapshotId }, context) =>
      persister.publishManifest(snapshotId).catch(giveUpAtLast(context)),
    ),
  };
}
