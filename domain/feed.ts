// Lifecycle events in E2B's form, as the feed and webhooks give them.
import { z } from 'zod';
import { ROOT_KEY } from './api-keys.ts';
import { type LifecycleEvent, LifecycleEventType } from './events.ts';
import { derivedUuid } from './ids.ts';
import { isNamePattern } from './network.ts';
import { type EndReason, type SandboxFacts, uidOf } from './sandbox.ts';
import { teamIdOf } from './teams.ts';

const EVENT_KEEP_DAYS = 7;
export const EVENT_KEEP_MS = EVENT_KEEP_DAYS * 86_400_000;

export const EventType = z.enum(LifecycleEventType.options.map((type) => `sandbox.lifecycle.${type}` as const));
export type EventType = z.infer<typeof EventType>;

/** The body of a delivery. */
export const FeedEvent = z.object({
  version: z.literal('v2'),
  id: z.uuid(),
  type: EventType,
  timestamp: z.iso.datetime(),
  event_category: z.string(),
  event_label: z.string(),
  event_data: z.record(z.string(), z.unknown()),
  sandbox_id: z.string(),
  sandbox_execution_id: z.uuid(),
  sandbox_template_id: z.string(),
  sandbox_build_id: z.string(),
  sandbox_team_id: z.uuid(),
  events_ttl_days: z.int(),
});
export type FeedEvent = z.infer<typeof FeedEvent>;

const LABELS: Record<LifecycleEventType, string> = {
  created: 'create',
  updated: 'update',
  paused: 'pause',
  resumed: 'resume',
  checkpointed: 'checkpoint',
  killed: 'kill',
};

function killReason(reason: EndReason, key: string | undefined, { teamId }: SandboxFacts): string {
  if (reason === 'timeout' || reason === 'expired') return 'timeout';
  if (reason !== 'killed') return 'unknown';
  // The root key is also the everyday key of `default`.
  return key === undefined || (key === ROOT_KEY && teamId !== undefined) ? 'admin' : 'request';
}

function egressOf({ egress = {} }: LifecycleEvent): object {
  const { allowInternetAccess, allowOut = [], denyOut = [] } = egress;
  return {
    allowed_cidrs: allowOut.filter((entry) => !isNamePattern(entry)),
    denied_cidrs: allowInternetAccess === false ? ['0.0.0.0/0'] : denyOut,
    allowed_domains: allowOut.filter(isNamePattern),
  };
}

function executionOf(facts: SandboxFacts, { runStartedAt, at, size }: LifecycleEvent): object | undefined {
  if (runStartedAt === undefined) return undefined;
  const { cpuCount, memoryMiB } = size ?? facts.resources;
  const execution_time = Math.max(0, Date.parse(at) - Date.parse(runStartedAt));
  return { started_at: runStartedAt, execution_time, vcpu_count: cpuCount, memory_mb: memoryMiB };
}

export function feedEventOf(facts: SandboxFacts, event: LifecycleEvent): FeedEvent {
  const { type, revision, changed, end } = event;
  const uid = uidOf(facts);
  const key = type === 'created' ? facts.key : event.key;
  return {
    version: 'v2',
    // A sandbox ends once, whether its workflow or the indexer tells of it.
    id: derivedUuid('event', uid, type === 'killed' ? type : String(revision)),
    type: `sandbox.lifecycle.${type}`,
    timestamp: event.at,
    event_category: 'lifecycle',
    event_label: LABELS[type],
    event_data: {
      sandbox_metadata: facts.metadata,
      set_timeout: event.endAt,
      network_egress: changed === 'egress' ? egressOf(event) : undefined,
      execution: event.endsRun ? executionOf(facts, event) : undefined,
      kill_reason: end && killReason(end.reason, key, facts),
      // The rest are not E2B's.
      key,
      revision,
      changed,
      end_reason: end?.reason,
      parent_sandbox_id: facts.parent,
    },
    sandbox_id: facts.id,
    sandbox_execution_id: derivedUuid('run', uid, event.runStartedAt ?? ''),
    sandbox_template_id: facts.templateId,
    sandbox_build_id: facts.buildId ?? '',
    sandbox_team_id: teamIdOf(facts),
    events_ttl_days: EVENT_KEEP_DAYS,
  };
}
