import {
  ActivityFailure,
  type ActivityOptions,
  ApplicationFailure,
  isCancellation,
  proxyActivities,
  TemporalFailure,
  TimeoutFailure,
} from '@temporalio/workflow';
import type { BaseActivities } from '../activities/base.ts';
import type { BuildStepActivities } from '../activities/build-steps.ts';
import type { CatalogActivities } from '../activities/catalog.ts';
import type { ExportActivities, ExportRecordActivities } from '../activities/exports.ts';
import type { FleetActivities } from '../activities/fleet.ts';
import type { HookActivities } from '../activities/hooks.ts';
import type { ImageActivities } from '../activities/images.ts';
import type { MachineActivities } from '../activities/machines.ts';
import type { PersistActivities } from '../activities/persist.ts';
import type { RecoveryActivities } from '../activities/recovery.ts';
import { type ErrorKind, isErrorKind } from '../domain/errors.ts';
import { plainSummary } from '../domain/labels.ts';
import { hostQueue } from '../domain/names.ts';
import { messageOf } from '../util/errors.ts';

type SharedActivities = FleetActivities & CatalogActivities & RecoveryActivities & ExportRecordActivities;
type HostActivities = MachineActivities &
  HookActivities &
  PersistActivities &
  BaseActivities &
  ImageActivities &
  BuildStepActivities &
  ExportActivities;

export const HEARTBEAT_TIMEOUT = '10s';

export const UNTIL_ANSWERED = { scheduleToCloseTimeout: '1 day' } as const;

export const refusal = (kind: ErrorKind, message: string): ApplicationFailure =>
  Object.assign(ApplicationFailure.nonRetryable(message, kind), { stack: '' });

/** The reason inside Temporal's wrappers, as a failure that a handler can throw without wedging the workflow. */
export function reasonFor(error: unknown): ApplicationFailure {
  let cause = error;
  while (cause instanceof TemporalFailure && !(cause instanceof ApplicationFailure) && cause.cause) cause = cause.cause;
  const kind = cause instanceof ApplicationFailure && isErrorKind(cause.type) ? cause.type : 'failed';
  return refusal(kind, messageOf(cause));
}

const isAnswer = (error: unknown): boolean =>
  !(error instanceof ActivityFailure) ||
  isCancellation(error) ||
  (error.cause instanceof ApplicationFailure && error.cause.nonRetryable === true);

/** The timeout of a later attempt has the earlier one's failure as its cause. */
const wasNeverTaken = (error: unknown): boolean =>
  error instanceof ActivityFailure &&
  error.cause instanceof TimeoutFailure &&
  error.cause.timeoutType === 'SCHEDULE_TO_START' &&
  !error.cause.cause;

/** Activities that any API server runs. */
export const shared = (summary: string, options: ActivityOptions = {}): SharedActivities =>
  proxyActivities<SharedActivities>({
    summary: plainSummary(summary),
    scheduleToCloseTimeout: '45s',
    heartbeatTimeout: HEARTBEAT_TIMEOUT,
    retry: { initialInterval: '200ms', maximumInterval: '3s' },
    cancellationType: 'TRY_CANCEL',
    ...options,
  });

async function isLost(host: string): Promise<boolean> {
  try {
    return await shared(`Is ${host} lost?`).isHostLost({ host });
  } catch (error) {
    if (isCancellation(error)) throw error;
    return false;
  }
}

/**
 * Calls a host until it answers, with a result or a final failure, or is lost. A timeout is no answer: the host may
 * have done the work, or may yet do it, so only asking again can tell. With `mayGiveUp`, a call that the host has
 * never taken from its queue counts as refused.
 */
export async function askHost<T>(
  host: string,
  summary: string,
  call: (host: HostActivities) => Promise<T>,
  { mayGiveUp = false, ...options }: ActivityOptions & { mayGiveUp?: boolean } = {},
): Promise<T> {
  const activities = proxyActivities<HostActivities>({
    taskQueue: hostQueue(host),
    summary: plainSummary(summary),
    scheduleToStartTimeout: '10s',
    scheduleToCloseTimeout: '15m',
    heartbeatTimeout: HEARTBEAT_TIMEOUT,
    retry: { initialInterval: '200ms', maximumInterval: '3s' },
    cancellationType: 'TRY_CANCEL',
    ...options,
  });
  for (let first = true; ; first = false) {
    try {
      return await call(activities);
    } catch (error) {
      if (isAnswer(error)) throw error;
      if (mayGiveUp && first && wasNeverTaken(error))
        throw refusal('exhausted', `Host ${host} took no work; try again shortly.`);
    }
    if (await isLost(host)) throw refusal('host-lost', `Host ${host} was lost.`);
  }
}
