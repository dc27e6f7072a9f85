import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import { CancellationScope, ParentClosePolicy, proxyActivities, startChild } from '@temporalio/workflow';
import type { PersistActivities } from '../activities/persist.ts';
import type { SnapshotRef } from '../domain/manifest.ts';
import { hostQueue, persistWorkflowId } from '../domain/names.ts';
import { HEARTBEAT_TIMEOUT } from './calls.ts';

const onHost = (host: string, summary: string): PersistActivities =>
  proxyActivities<PersistActivities>({
    taskQueue: hostQueue(host),
    summary,
    // Long enough for a server that was stopped over a holiday. Failed attempts run out much sooner.
    scheduleToCloseTimeout: '30 days',
    heartbeatTimeout: HEARTBEAT_TIMEOUT,
    retry: { initialInterval: '1s', maximumInterval: '1m', maximumAttempts: 15 },
  });

/** Makes a snapshot survive its host. If this fails, the layers stay there: reset it or start it again. */
export async function persistSnapshot({ id: snapshotId, host }: SnapshotRef): Promise<void> {
  await onHost(host, 'Compress and upload the new layers').uploadLayers({ snapshotId });
  await onHost(host, 'Publish the manifest').publishManifest({ snapshotId });
}

/** Resolves once the persist has started. It outlives the caller. */
export async function startPersist(snapshot: SnapshotRef): Promise<void> {
  try {
    await CancellationScope.nonCancellable(() =>
      startChild(persistSnapshot, {
        workflowId: persistWorkflowId(snapshot.id),
        args: [snapshot],
        parentClosePolicy: ParentClosePolicy.ABANDON,
        staticSummary: 'Make the snapshot durable',
      }),
    );
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
}
