// What Temporal knows of an export whose record says that it runs.
import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import { defaultPayloadConverter } from '@temporalio/common';
import { type Export, ExportProgress } from '../domain/exports.ts';
import { exportWorkflowId } from '../domain/names.ts';
import type { Exports } from '../store/exports.ts';
import { within } from '../temporal/deadline.ts';

export const EXPORT_CALL_MS = 30_000;
/** A record is written before its workflow starts. */
const START_WITHIN_MS = 2 * EXPORT_CALL_MS;

export type WatchedExport = Export & { progress?: ExportProgress };

/** Undefined if nothing will ever end it. */
async function progressOf(client: Client, { id, createdAt }: Export): Promise<ExportProgress | undefined> {
  try {
    const handle = client.workflow.getHandle(exportWorkflowId(id));
    const { closeTime, raw } = await within(client, EXPORT_CALL_MS, () => handle.describe());
    if (closeTime) return undefined;
    const heartbeat = raw.pendingActivities?.[0]?.heartbeatDetails?.payloads?.[0];
    return (
      ExportProgress.safeParse(heartbeat && defaultPayloadConverter.fromPayload(heartbeat)).data ?? { phase: 'waiting' }
    );
  } catch (error) {
    if (!(error instanceof WorkflowNotFoundError)) throw error;
    return Date.now() < Date.parse(createdAt) + START_WITHIN_MS ? { phase: 'waiting' } : undefined;
  }
}

/** With its progress. It ends one whose workflow never started, timed out or was terminated. */
export async function settledExport(
  client: Client,
  records: Exports,
  teamId: string,
  known: Export,
): Promise<WatchedExport> {
  if (known.state !== 'running') return known;
  const progress = await progressOf(client, known);
  if (progress) return { ...known, progress };
  await records.end(teamId, known.id, {
    state: 'failed',
    error: 'Its workflow has ended without a result; export again.',
  });
  return (await records.find(teamId, known.id)) ?? known;
}
