import type { Persister, UploadSummary } from '../host/snapshots/persister.ts';
import { activity } from './define.ts';

export interface PersistActivities {
  uploadLayers(request: { snapshotId: string }): Promise<UploadSummary>;
  publishManifest(request: { snapshotId: string }): Promise<void>;
}

export const createPersistActivities = (persister: Persister): PersistActivities => ({
  uploadLayers: activity(({ snapshotId }, context) => persister.uploadLayers(snapshotId, context.cancellationSignal)),
  publishManifest: activity(({ snapshotId }) => persister.publishManifest(snapshotId)),
});
