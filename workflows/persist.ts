import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import {
  CancellationScope,
  isCancellation,
  ParentClosePolicy,
  patched,
  proxyLocalActivities,
  startChild,
} from '@temporalio/workflow';
import type { StorageActivities } from '../activities/storage.ts';
import { persistLabels } from '../domain/labels.ts';
import type { SnapshotRef } from '../domain/manifest.ts';
import { persistWorkflowId } from '../domain/names.ts';
import { askHost, reasonFor } from './calls.ts';

/** The host says when the attempts have run out. */
const UPLOAD = { scheduleToCloseTimeout: '1 day', retry: { initialInterval: '1s', maximumInterval: '1m' } } as const;

const local = proxyLocalActivities<StorageActivities>({
  summary: "Add to its team's stored bytes",
  startToCloseTimeout: '2s',
  retry: { maximumAttempts: 1 },
});

/** Makes a snapshot survive its host. If this fails, the layers stay there: reset it or start it again. */
export async function persistSnapshot({ id: snapshotId, host }: SnapshotRef): Promise<void> {
  try {
    await askHost(host, 'Compress and upload the new layers', (h) => h.uploadLayers({ snapshotId }), UPLOAD);
    await askHost(host, 'Publish the manifest', (h) => h.publishManifest({ snapshotId }), UPLOAD);
  } catch (error) {
    // Temporal UI would otherwise lead with "Activity task failed".
    throw isCancellation(error) ? error : reasonFor(error);
  }
  // The next measurement makes up for a failure.
  if (patched('stored-bytes')) await local.countSnapshot({ snapshotId }).catch(() => undefined);
}

/** Resolves once the persist has started. It outlives the caller. */
export async function startPersist(snapshot: SnapshotRef): Promise<void> {
  try {
    await CancellationScope.nonCancellable(() =>
      startChild(persistSnapshot, {
        workflowId: persistWorkflowId(snapshot.id),
        args: [snapshot],
        parentClosePolicy: ParentClosePolicy.ABANDON,
        ...persistLabels(snapshot),
      }),
    );
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
}
