import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import { defaultPayloadConverter, type Payload } from '@temporalio/common';
import { z } from 'zod';
import type { SandboxEvent, SandboxEvents } from '../../domain/history.ts';
import { hostOfQueue, isId, sandboxWorkflowId } from '../../domain/names.ts';
import { ENDED_BY_OPERATOR, Sandbox, SandboxStatus } from '../../domain/sandbox.ts';
import { isIntent } from '../../domain/transitions.ts';
import { GRPC_STATUS, grpcStatusOf } from '../../temporal/connection.ts';
import { within } from '../../temporal/deadline.ts';
import { killSignal } from '../../workflows/sandbox/messages.ts';
import { sandboxNotFound } from './reads.ts';

const TIMEOUT_MS = 30_000;
/** A run holds about 100 operations. */
const MAX_RUNS = 50;

type History = Awaited<ReturnType<ReturnType<Client['workflow']['getHandle']>['fetchHistory']>>;
type HistoryEvent = NonNullable<History['events']>[number];

const Purposeful = z.object({ purpose: z.string() });
const Started = z.object({ status: SandboxStatus });

const Keyed = z.object({ key: z.string() });

/** The types of event that each update can cause. */
const EFFECTS: Partial<Record<string, string[]>> = {
  pause: ['wake', 'pause'],
  resume: ['resume', 'wake', 'timeout-set'],
  setTimeout: ['timeout-set'],
  extendTimeout: ['timeout-set'],
  snapshot: ['wake', 'snapshot'],
  fork: ['fork'],
  rollback: ['suspend', 'rollback', 'wake'],
  suspend: ['suspend'],
  wake: ['wake'],
  move: ['suspend', 'move', 'wake'],
};

const decode = <T>(payload: Payload | null | undefined, schema: z.ZodType<T>): T | undefined =>
  payload ? schema.safeParse(defaultPayloadConverter.fromPayload(payload)).data : undefined;

const keyIn = (input: { payloads?: Payload[] | null } | null | undefined): string | undefined =>
  decode(input?.payloads?.[0], Keyed)?.key;

const timeOf = ({ eventTime }: HistoryEvent): string =>
  new Date(Number(eventTime?.seconds ?? 0) * 1000 + (eventTime?.nanos ?? 0) / 1e6).toISOString();

/** The activity that this event ends, and what went wrong if anything did. */
function outcomeOf(event: HistoryEvent): { scheduled: string; error?: string } | undefined {
  const failed = event.activityTaskFailedEventAttributes;
  const timedOut = event.activityTaskTimedOutEventAttributes;
  const cancelled = event.activityTaskCancelRequestedEventAttributes;
  const ended = event.activityTaskCompletedEventAttributes ?? failed ?? timedOut ?? cancelled;
  const error = failed?.failure?.message ?? (timedOut && 'The host did not answer.') ?? (cancelled && 'Interrupted.');
  return ended ? { scheduled: String(ended.scheduledEventId), error: error ?? undefined } : undefined;
}

/** The updates that have been accepted and not answered. A workflow carries them out in that order. */
class OpenUpdates {
  readonly #byId = new Map<string, { name: string; key?: string }>();

  follow(event: HistoryEvent): void {
    const { meta, input } = event.workflowExecutionUpdateAcceptedEventAttributes?.acceptedRequest ?? {};
    if (meta?.updateId) this.#byId.set(meta.updateId, { name: input?.name ?? '', key: keyIn(input?.args) });
    this.#byId.delete(event.workflowExecutionUpdateCompletedEventAttributes?.meta?.updateId ?? '');
  }

  /** The key whose call has caused an event of this type just now, if any has. */
  keyFor(type: string): string | undefined {
    const [id = '', update] = [...this.#byId].find(([, { name }]) => EFFECTS[name]?.includes(type)) ?? [];
    // One task may move the deadline for several updates before it answers any.
    if (type === 'timeout-set') this.#byId.delete(id);
    return update?.key;
  }
}

/** What was done to the sandbox in one run of its workflow. */
function eventsOf(history: HistoryEvent[]): SandboxEvent[] {
  const events: SandboxEvent[] = [];
  const open = new Map<string, SandboxEvent>();
  let status = decode(history[0]?.workflowExecutionStartedEventAttributes?.input?.payloads?.[0], Started)?.status;
  const updates = new OpenUpdates();
  for (const event of history) {
    updates.follow(event);
    const timestamp = timeOf(event);
    const activity = event.activityTaskScheduledEventAttributes;
    const type = decode(activity?.input?.payloads?.[0], Purposeful)?.purpose;
    if (type !== undefined) {
      const summary = decode(event.userMetadata?.summary, z.string()) ?? type;
      const node = hostOfQueue(activity?.taskQueue?.name ?? '');
      const begun = { type, timestamp, summary, node, key: updates.keyFor(type) };
      events.push(begun);
      open.set(String(event.eventId), begun);
    }
    const outcome = outcomeOf(event);
    const ended = outcome && open.get(outcome.scheduled);
    if (ended)
      Object.assign(ended, { durationMs: Date.parse(timestamp) - Date.parse(ended.timestamp), error: outcome.error });

    const next = decode(event.workflowPropertiesModifiedEventAttributes?.upsertedMemo?.fields?.status, SandboxStatus);
    // An intent's activity has its event already.
    if (next && isIntent(next.state)) continue;
    if (next && next.state === status?.state && next.endAt !== status.endAt) {
      const summary = `The TTL now ends at ${next.endAt}`;
      events.push({ type: 'timeout-set', timestamp, summary, key: updates.keyFor('timeout-set') });
    }
    // These need no host when the sandbox has no machine, so no activity tells of them.
    const { name: update, args } = event.workflowExecutionUpdateAcceptedEventAttributes?.acceptedRequest?.input ?? {};
    if ((update === 'fork' || update === 'snapshot') && (status?.state === 'paused' || status?.state === 'suspended')) {
      events.push({ type: update, timestamp, summary: `A ${update} of its saved state`, key: keyIn(args) });
    }
    if (status?.state === 'suspended' && next?.state === 'paused')
      events.push({ type: 'pause', timestamp, summary: 'Pause', key: updates.keyFor('pause') });
    status = next ?? status;
  }
  return events;
}

async function allEvents(
  client: Client,
  workflowId: string,
  lastRunId: string,
): Promise<{ events: SandboxEvent[]; killedBy?: string }> {
  const runs: SandboxEvent[][] = [];
  let killedBy: string | undefined;
  for (let runId: string | null | undefined = lastRunId; runId && runs.length < MAX_RUNS;) {
    let history: HistoryEvent[];
    try {
      history = (await client.workflow.getHandle(workflowId, runId).fetchHistory()).events ?? [];
    } catch (error) {
      // The earliest runs of a long life may have expired.
      if (grpcStatusOf(error) === GRPC_STATUS.notFound) break;
      throw error;
    }
    runs.unshift(eventsOf(history));
    const signals = history.map((event) => event.workflowExecutionSignaledEventAttributes);
    killedBy ??= keyIn(signals.find((signal) => signal?.signalName === killSignal.name)?.input);
    runId = history[0]?.workflowExecutionStartedEventAttributes?.continuedExecutionRunId;
  }
  return { events: runs.flat(), killedBy };
}

/** A sandbox's life, read from its workflow's history, for as long as Temporal keeps that. */
export async function sandboxEvents(client: Client, id: string, uiUrl: string | undefined): Promise<SandboxEvents> {
  if (!isId(id)) throw sandboxNotFound(id);
  const workflowId = sandboxWorkflowId(id);
  return within(client, TIMEOUT_MS, async () => {
    const { memo, runId, closeTime } = await client.workflow
      .getHandle(workflowId)
      .describe()
      .catch((error: unknown) => {
        throw error instanceof WorkflowNotFoundError ? sandboxNotFound(id) : error;
      });
    const { facts, status } = Sandbox.parse(memo);
    const { events, killedBy } = await allEvents(client, workflowId, runId);
    for (const event of events) if (event.type === 'start') event.key = facts.key;
    const end = status.end ?? (closeTime && ENDED_BY_OPERATOR);
    if (end) {
      const timestamp = (closeTime ?? new Date()).toISOString();
      const key = status.end?.reason === 'killed' ? killedBy : undefined;
      events.push({ type: 'end', timestamp, summary: `End: ${end.reason}`, key });
    }
    const path = ['namespaces', client.options.namespace, 'workflows', workflowId, runId, 'history'];
    return {
      events,
      endReason: end?.reason ?? null,
      endDetail: end?.detail,
      parentID: facts.parent,
      temporalUrl: uiUrl && `${uiUrl.replace(/\/$/, '')}/${path.map(encodeURIComponent).join('/')}`,
    };
  });
}
