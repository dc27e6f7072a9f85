// What open workflows keep.
import type { Client, WorkflowExecutionDescription } from '@temporalio/client';
import { defaultPayloadConverter } from '@temporalio/common';
import { z } from 'zod';
import { Layer } from '../../domain/layer.ts';
import { SnapshotRef } from '../../domain/manifest.ts';
import { buildWorkflowId, PERSIST_WORKFLOW, persistWorkflowId, SANDBOX_WORKFLOW } from '../../domain/names.ts';
import { StoredPlan } from '../../store/builds.ts';
import { keys } from '../../store/keys.ts';
import { within } from '../../temporal/deadline.ts';
import { describeIfKnown, isWorkflowOpen } from '../../temporal/open-workflows.ts';
import { forEach, inParallel } from '../../util/streams.ts';
import { idOf } from './folders.ts';
import { type Marking, readBuild } from './records.ts';

const CALL_TIMEOUT_MS = 30_000;
const BUILD_WORKFLOWS = ['buildTemplate', 'buildBaseTemplate', 'convertLayer'];

const Memo = z.object({
  facts: z.object({ origin: SnapshotRef.optional() }).optional(),
  status: z.object({ snapshot: SnapshotRef }),
});

/** The fields by which the input of any of `BUILD_WORKFLOWS` refers to something. */
const BuildInput = z.object({
  buildId: z.uuid().optional(),
  machineId: z.string().optional(),
  stages: z.array(z.object({ from: z.object({ snapshot: SnapshotRef.optional() }) })).default([]),
  parent: z.array(Layer).default([]),
  origin: z.object({ uploadId: z.string().optional() }).optional(),
});

export interface WorkflowMarking extends Marking {
  client: Client;
}

const listOpen = (client: Client, type: string): ReturnType<Client['workflow']['list']> =>
  client.workflow.list({ query: `WorkflowType = '${type}' AND ExecutionStatus = 'Running'` });

/** The snapshot that a sandbox's machine started from, or that its next one will. */
const snapshotIn = ({ memo }: Pick<WorkflowExecutionDescription, 'memo'>): string =>
  Memo.parse(memo).status.snapshot.id;

export async function markSandboxes({ client, marks, signal }: WorkflowMarking): Promise<void> {
  for await (const sandbox of listOpen(client, SANDBOX_WORKFLOW)) {
    signal.throwIfAborted();
    const { facts, status } = Memo.parse(sandbox.memo);
    for (const { id } of [status.snapshot, facts?.origin ?? status.snapshot]) marks.add(keys.manifest(id));
  }
}

/** A persist that has failed keeps nothing itself: its snapshot stays for as long as anything else refers to it. */
export async function markPersists({ client, marks }: WorkflowMarking): Promise<void> {
  for await (const { workflowId } of listOpen(client, PERSIST_WORKFLOW)) {
    marks.add(keys.manifest(workflowId.slice(persistWorkflowId('').length)));
  }
}

/** The workflow ids of open builds and conversions. The plans in the store show those that the index does not yet. */
export async function openBuilds({ client, store, signal }: WorkflowMarking): Promise<string[]> {
  const open = new Set<string>();
  for (const type of BUILD_WORKFLOWS) for await (const { workflowId } of listOpen(client, type)) open.add(workflowId);
  await forEach(store.list('build-plans/'), signal, async (key) => {
    const workflowId = buildWorkflowId(idOf(key));
    if (open.has(workflowId) || (await isWorkflowOpen(client, workflowId))) open.add(workflowId);
  });
  return [...open];
}

async function inputOf(client: Client, workflowId: string): Promise<z.infer<typeof BuildInput>> {
  const { history } = await within(client, CALL_TIMEOUT_MS, () =>
    client.workflowService.getWorkflowExecutionHistory({
      namespace: client.options.namespace,
      execution: { workflowId },
      maximumPageSize: 1,
    }),
  );
  const [payload] = history?.events?.[0]?.workflowExecutionStartedEventAttributes?.input?.payloads ?? [];
  return BuildInput.parse(payload && defaultPayloadConverter.fromPayload(payload));
}

/** Returns the makers all of whose snapshots must stay. */
export async function markBuilds(marking: WorkflowMarking): Promise<Set<string>> {
  const { client, store, marks, doubts } = marking;
  const makers = new Set<string>();
  await inParallel(await openBuilds(marking), async (workflowId) => {
    const { buildId, machineId, stages, parent, origin } = await inputOf(client, workflowId);
    const snapshots = stages.flatMap(({ from }) => from.snapshot?.id ?? []);
    marks.addAll({ layers: parent.map(({ id }) => id), snapshots });
    if (origin?.uploadId) marks.add(keys.upload(origin.uploadId));
    if (machineId !== undefined) makers.add(machineId);
    if (buildId === undefined) return;
    marks.add(keys.buildPlan(buildId));
    marks.add(keys.buildSecrets(buildId));
    const plan = await doubts.read(store, keys.buildPlan(buildId), StoredPlan, () => doubts.keepFolder('uploads/'));
    for (const uploadId of Object.values(plan?.uploads ?? {})) marks.add(keys.upload(uploadId));
    const leader = (await readBuild(marking, buildId))?.leader ?? buildId;
    for (const id of [buildId, leader]) {
      makers.add(id);
      marks.add(keys.build(id));
    }
  });
  return makers;
}

/** Unlike a listing, this is never out of date. Undefined means that the workflow is not open. */
export async function currentSnapshotOf(client: Client, workflowId: string): Promise<string | undefined> {
  const sandbox = await describeIfKnown(client, workflowId, CALL_TIMEOUT_MS);
  const isOpen = sandbox && (!sandbox.closeTime || sandbox.status.name === 'CONTINUED_AS_NEW');
  return isOpen ? snapshotIn(sandbox) : undefined;
}
