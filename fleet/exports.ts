// What Temporal knows of an export whose record says that it runs.
import type { Client } from '@temporalio/client';
import { defaultPayloadConverter } from '@temporalio/common';
import { type Export, ExportProgress } from '../domain/exports.ts';
import { exportWorkflowId } from '../domain/names.ts';
import type { Exports } from '../store/exports.ts';
import { describeIfKnown } from '../temporal/open-workflows.ts';

export const EXPORT_CALL_MS = 30_000;
/** A record is written before its workflow starts. */
const START_WITHIN_MS = 2 * EXPORT_CALL_MS;

export type WatchedExport = Export & { progress?: ExportProgress };

/** Undefined if nothing will ever end it. */
async function progressOf(client: Client, { id, createdAt }: Export): Promise<ExportProgress | undefined> {
  const workflow = await describeIfKnown(client, exportWorkflowId(id), EXPORT_CALL_MS);
  if (!workflow) return Date.now() < Date.parse(createdAt) + START_WITHIN_MS ? { phase: 'waiting' } : undefined;
  if (workflow.closeTime) return undefined;
  const heartbeat = workflow.raw.pendingActivities?.[0]?.heartbeatDetails?.payloads?.[0];
  return (
    ExportProgress.safeParse(heartbeat && defaultPayloadConverter.fromPayload(heartbeat)).data ?? { phase: 'waiting' }
  );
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
