// A sandbox's state machine. Only its workflow takes these steps.
import { AenvError } from './errors.ts';
import type { SnapshotRef } from './manifest.ts';
import { CLIENT_STATE, type SandboxState, type SandboxStatus } from './sandbox.ts';

/**
 * `done` and `fail` are a host's answers to the work that another event asked of it. `lose` is the loss of a machine
 * that has a checkpoint to go on from.
 */
export type Transition = 'pause' | 'resume' | 'suspend' | 'wake' | 'lose' | 'done' | 'fail' | 'end';

const TRANSITIONS: Record<SandboxState, Partial<Record<Transition, SandboxState>>> = {
  starting: { done: 'running', end: 'ended' },
  running: { pause: 'pausing', suspend: 'suspending', lose: 'suspended', end: 'ended' },
  pausing: { done: 'paused', fail: 'running', end: 'ended' },
  paused: { resume: 'resuming', end: 'ended' },
  resuming: { done: 'running', fail: 'paused', end: 'ended' },
  suspending: { done: 'suspended', fail: 'running', end: 'ended' },
  suspended: { wake: 'waking', pause: 'paused', end: 'ended' }, // It has no machine, so a pause needs no host.
  waking: { done: 'running', fail: 'suspended', end: 'ended' },
  ended: {},
};

/** Whether the state is an intent: the workflow waits for a host to carry it out. */
export const isIntent = (state: SandboxState): boolean => TRANSITIONS[state].done !== undefined;

export const ttlCounts = (state: SandboxState): boolean => CLIENT_STATE[state] === 'running';

/** The status after `event`. Its revision is left as it is. */
export function after(status: SandboxStatus, event: Transition): SandboxStatus {
  const state = TRANSITIONS[status.state][event];
  if (!state) throw new AenvError('conflict', `A sandbox that is ${status.state} cannot ${event}.`);
  return { ...status, state };
}

const MAX_FORMER_HOSTS = 4;

export interface Started {
  host: string;
  /** When the machine began to run, in milliseconds since 1970. */
  at: number;
}

/** The status once a host has started the machine. A TTL that was not counting begins then. */
export function afterStart(intent: SandboxStatus, { host, at }: Started, timeoutSeconds = 0): SandboxStatus {
  const run = !ttlCounts(intent.state) && {
    runStartedAt: new Date(at).toISOString(),
    endAt: new Date(at + timeoutSeconds * 1000).toISOString(),
  };
  const status = {
    ...after(intent, 'done'),
    ...run,
    host,
    keptMemory: undefined,
    unresponsive: undefined,
    expiresAt: undefined,
  };
  if (intent.state === 'starting' || host === intent.host) return status;
  const others = [intent.host, ...(intent.formerHosts ?? [])].filter((name) => name !== host);
  return { ...status, formerHosts: others.slice(0, MAX_FORMER_HOSTS) };
}

/** The status once a host has saved the machine and stopped it. */
export function afterStop(
  intent: SandboxStatus,
  snapshot: SnapshotRef,
  saved: Pick<SandboxStatus, 'keptMemory' | 'unresponsive'>,
): SandboxStatus {
  const status = { ...after(intent, 'done'), snapshot };
  return status.state === 'paused' ? { ...status, ...saved } : status;
}
