import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import { CancellationScope, ParentClosePolicy, startChild } from '@temporalio/workflow';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { SANDBOX_WORKFLOW } from '../../domain/names.ts';
import { resourcesOf, type Sandbox } from '../../domain/sandbox.ts';
import type { ForkRequest, SandboxInput } from './messages.ts';
import { startOptions } from './starting.ts';

/** Each child's start carries the metadata twice, and one workflow task must stay within a gRPC message. */
const FORKS_PER_TASK = 20;

type Parent = Sandbox & Pick<SandboxInput, 'metadataHashes'>;

function inputOf(
  parent: Parent,
  id: string,
  snapshot: SnapshotRef,
  { key, timeoutSeconds }: ForkRequest,
): SandboxInput {
  const { facts, metadataHashes } = parent;
  const { state, egress, sealedParams, retentionSeconds } = parent.status;
  return {
    facts: {
      ...facts,
      id,
      key,
      parent: facts.id,
      origin: snapshot,
      startedAt: new Date().toISOString(),
      resources: resourcesOf(parent),
      requestDigest: undefined,
    },
    status: {
      revision: 0,
      state: 'starting',
      endAt: new Date(Date.now() + timeoutSeconds * 1000).toISOString(),
      host: snapshot.host,
      snapshot,
      egress,
      sealedParams,
      retentionSeconds,
    },
    metadataHashes,
    start: { timeoutSeconds, unplaced: state !== 'running' || undefined },
  };
}

async function startFork(input: SandboxInput): Promise<void> {
  const scope = CancellationScope.current();
  if (scope.consideredCancelled) await scope.cancelRequested;
  try {
    // Temporal's SDK never settles a start that is cancelled on its way, and a kill would wait for it for ever.
    await CancellationScope.nonCancellable(() =>
      startChild(SANDBOX_WORKFLOW, { ...startOptions(input), parentClosePolicy: ParentClosePolicy.ABANDON }),
    );
  } catch (error) {
    // A repeated request names the same children.
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
}

/** Starts the workflows of a sandbox's forks, as children that outlive it. */
export async function startForks(parent: Parent, snapshot: SnapshotRef, request: ForkRequest): Promise<void> {
  const { children } = request;
  for (let first = 0; first < children.length; first += FORKS_PER_TASK) {
    const batch = children.slice(first, first + FORKS_PER_TASK);
    await Promise.all(batch.map((id) => startFork(inputOf(parent, id, snapshot, request))));
  }
}
