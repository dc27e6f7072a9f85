import type { UpdateDefinition } from '@temporalio/common';
import {
  allHandlersFinished,
  ApplicationFailure,
  CancellationScope,
  condition,
  currentUpdateInfo,
  isCancellation,
  log,
  makeContinueAsNewFunc,
  setHandler,
  workflowInfo,
} from '@temporalio/workflow';
import { z } from 'zod';
import { isErrorKind } from '../../domain/errors.ts';
import { RUN_IS_FULL } from '../../domain/names.ts';
import { DEFAULT_TIMEOUT_SECONDS, isAskedFor, type SandboxEnd, TimeoutSeconds } from '../../domain/sandbox.ts';
import { messageOf } from '../../util/errors.ts';
import { reasonFor } from '../calls.ts';
import { SandboxLifecycle } from './lifecycle.ts';
import * as messages from './messages.ts';
import { OperationQueue } from './operation-queue.ts';
import { visibilityOf } from './starting.ts';

const REMEMBERED_REQUESTS = 32;
const MAX_EVENTS_PER_RUN = 2_000;
const MAX_CHILDREN_PER_RUN = 1_000;
/** Beyond these a run rejects work. Temporal allows it 2,000 updates, 2,000 open children and 50 MiB. */
const OVERFULL = { events: 3_000, children: 1_100, bytes: 10 * 2 ** 20 };

const PauseArgument = z.object({ memory: z.boolean().optional() }).nullish();
const KillArgument = z.object({ key: z.string() });
const TimeoutArgument = z.union([TimeoutSeconds, z.object({ timeoutSeconds: TimeoutSeconds })]);

function secondsIn(argument: unknown): number {
  const parsed = TimeoutArgument.parse(argument);
  return typeof parsed === 'number' ? parsed : parsed.timeoutSeconds;
}

/** A reset run would repeat epochs that the host has already seen, so it ends as soon as it has replayed. */
function wasReset(): boolean {
  const { runId, originalExecutionRunId, unsafe } = workflowInfo();
  return runId !== originalExecutionRunId && !unsafe.isReplaying;
}

function refuseIfReset(): void {
  if (wasReset()) throw ApplicationFailure.nonRetryable('A sandbox cannot be reset; use a snapshot.', 'reset');
}

function isRunFull({ children }: SandboxLifecycle): boolean {
  const { continueAsNewSuggested, historyLength } = workflowInfo();
  return continueAsNewSuggested || historyLength > MAX_EVENTS_PER_RUN || children > MAX_CHILDREN_PER_RUN;
}

function isRunOverfull({ children }: SandboxLifecycle): boolean {
  const { historyLength, historySize } = workflowInfo();
  return historyLength > OVERFULL.events || children > OVERFULL.children || historySize > OVERFULL.bytes;
}

function handleMessages(
  lifecycle: SandboxLifecycle,
  queue: OperationQueue,
  answered: messages.Progress['answered'],
): void {
  const reply = (changed: boolean): messages.Reply => {
    const { metadata: _tooLarge, ...facts } = lifecycle.facts;
    return { changed, facts, status: lifecycle.states.settled };
  };

  const update = (
    { key }: messages.Keyed,
    work: (requestId: string) => Promise<boolean> | boolean,
  ): Promise<messages.Reply> => {
    const requestId = currentUpdateInfo()?.id ?? '';
    return queue.take(async () => {
      const earlier = answered.find((request) => request.requestId === requestId);
      if (earlier) return reply(earlier.changed);
      lifecycle.states.key = key;
      try {
        const changed = await work(requestId);
        answered.push({ requestId, changed });
        if (answered.length > REMEMBERED_REQUESTS) answered.shift();
        return reply(changed);
      } finally {
        lifecycle.states.key = undefined;
      }
    });
  };

  // A run continues as new only between operations, so ones that overlap would keep it going to Temporal's limits.
  // Updates that move the deadline are never rejected: they are soon done, and their retry could come too late.
  const validator = (_request: unknown): void => {
    if (isRunOverfull(lifecycle) && !queue.end) throw ApplicationFailure.nonRetryable('Send it again.', RUN_IS_FULL);
  };
  const setHandlerUnlessFull = <Request>(
    definition: UpdateDefinition<messages.Reply, [Request]>,
    handler: (request: Request) => Promise<messages.Reply>,
  ): void => setHandler(definition, handler, { validator });

  const signal = async (name: string, work: () => unknown): Promise<void> => {
    await queue.take(work).catch((error: unknown) => {
      if (!queue.end) log.warn(`ignored ${name}`, { reason: messageOf(error) });
    });
  };

  const die = async (death: SandboxEnd): Promise<void> =>
    lifecycle.recovery ? lifecycle.recovery.afterDeath(death) : queue.finish(death);

  setHandler(messages.startedUpdate, async () => {
    await condition(() => lifecycle.status.state !== 'starting');
    if (queue.end?.reason === 'start-failed' || lifecycle.status.state === 'ended') throw queue.gone();
    return reply(true);
  });
  setHandler(messages.statusUpdate, () => queue.take(() => reply(false)));
  setHandlerUnlessFull(messages.pauseUpdate, (request) => update(request, (id) => lifecycle.pause(request, id)));
  setHandler(messages.resumeUpdate, (request) => update(request, (id) => lifecycle.resume(request, id)));
  setHandler(messages.setTimeoutUpdate, (request) =>
    update(request, () => lifecycle.setTimeout(request.timeoutSeconds)),
  );
  setHandler(messages.extendTimeoutUpdate, (request) =>
    update(request, () => lifecycle.extendTimeout(request.timeoutSeconds)),
  );
  setHandler(messages.setRetentionUpdate, (request) => update(request, () => lifecycle.setRetention(request.seconds)));
  setHandlerUnlessFull(messages.setEgressUpdate, (request) =>
    update(request, () => lifecycle.setEgress(request.egress)),
  );
  setHandlerUnlessFull(messages.patchParamsUpdate, (request) =>
    update(request, () => lifecycle.patchParams(request.sealedPatch)),
  );
  setHandlerUnlessFull(messages.snapshotUpdate, (request) => update(request, () => lifecycle.snapshot(request)));
  setHandlerUnlessFull(messages.forkUpdate, (request) => update(request, () => lifecycle.fork(request)));
  setHandlerUnlessFull(messages.suspendUpdate, (request) => update({}, () => lifecycle.suspend(request)));
  setHandler(messages.wakeUpdate, () => update({}, (id) => lifecycle.wake(id)));
  setHandlerUnlessFull(messages.rollbackUpdate, (request) => update(request, () => lifecycle.rollBack(request)));
  setHandlerUnlessFull(messages.moveUpdate, ({ from }) => update({}, () => lifecycle.move(from)));

  setHandler(
    messages.pauseSignal,
    (argument) => signal('pause', () => lifecycle.pause(PauseArgument.parse(argument) ?? {})),
    {
      description: 'Pauses the sandbox. Optional input: {"memory": false} keeps only the disk.',
    },
  );
  setHandler(
    messages.resumeSignal,
    (argument) =>
      signal('resume', () => lifecycle.resume({ timeoutSeconds: secondsIn(argument ?? DEFAULT_TIMEOUT_SECONDS) })),
    { description: 'Resumes the sandbox. Optional input: its TTL in seconds.' },
  );
  setHandler(
    messages.setTimeoutSignal,
    (argument) => signal('setTimeout', () => lifecycle.setTimeout(secondsIn(argument))),
    {
      description: 'Input: the seconds from now until the TTL runs out.',
    },
  );
  setHandler(
    messages.killSignal,
    (argument) => {
      if (!queue.end) lifecycle.killedBy = KillArgument.safeParse(argument).data?.key;
      queue.finish({ reason: 'killed' });
    },
    { description: 'Ends the sandbox.' },
  );
  // In turn, because the pause that is under way may have saved the machine before it died.
  setHandler(messages.machineDiedSignal, (death) =>
    signal('machineDied', () => {
      const { epoch, reason, detail } = death;
      return epoch === lifecycle.counters.epoch && lifecycle.status.state === 'running' && die({ reason, detail });
    }),
  );
  setHandler(messages.machineMissingSignal, () =>
    signal('machineMissing', async () => {
      const end = await lifecycle.checkMachine();
      if (end) await die(end);
    }),
  );
  setHandler(messages.hostLostSignal, ({ host }) => signal('hostLost', () => lifecycle.loseHost(host)));
}

const mayClose = ({ persistsStarting }: SandboxLifecycle): boolean => persistsStarting === 0 && allHandlersFinished();

function timerSummary({ facts, status }: SandboxLifecycle): string {
  if (status.state === 'paused') return `Retention: delete at ${status.expiresAt}`;
  return `TTL: ${facts.onTimeout === 'kill' ? 'kill' : 'pause'} at ${status.endAt}`;
}

/** Keeps the timer of the TTL or the retention. Returns the sandbox's end, or undefined when it is time to continue as new. */
async function live(lifecycle: SandboxLifecycle, queue: OperationQueue): Promise<SandboxEnd | undefined> {
  // The next run writes the index again, so this one does not wait for that.
  const mayContinue = (): boolean =>
    (isRunFull(lifecycle) || isRunOverfull(lifecycle)) && queue.idle && mayClose(lifecycle);
  for (;;) {
    refuseIfReset();
    if (queue.end || mayContinue()) return queue.end;
    const { deadline } = lifecycle;
    const disturbed = (): boolean =>
      queue.end !== undefined || lifecycle.deadline !== deadline || mayContinue() || wasReset();
    if (deadline === undefined) {
      await condition(disturbed);
    } else if (deadline > Date.now()) {
      await condition(disturbed, deadline - Date.now(), { summary: timerSummary(lifecycle) });
    } else {
      await queue
        .take(async () => {
          const end = await lifecycle.expire();
          if (end) queue.finish(end);
        })
        .catch(() => CancellationScope.current().consideredCancelled && queue.finish({ reason: 'killed' }));
    }
  }
}

function endOfFailedStart(error: unknown): SandboxEnd {
  if (isCancellation(error)) return { reason: 'killed' };
  const { type, message: detail } = reasonFor(error);
  return type === 'host-lost'
    ? { reason: type, detail }
    : { reason: 'start-failed', detail, kind: isErrorKind(type) ? type : undefined };
}

/** One sandbox, from its start to its end. It fails if the platform, and not the user or the TTL, ended it. */
export async function sandbox(input: messages.SandboxInput): Promise<SandboxEnd> {
  const lifecycle = new SandboxLifecycle(input, (end) => queue.finish(end));
  const { recovery } = lifecycle;
  const around = recovery?.around.bind(recovery);
  const queue: OperationQueue = new OperationQueue(input.facts.id, refuseIfReset, around);
  const answered = input.progress?.answered ?? [];

  const { start } = input;
  // Taken before any handler is set, so that it comes before every request.
  const started = queue.take(async () => {
    try {
      if (start && around) await around(() => lifecycle.start(input, start.timeoutSeconds));
      else if (start) await lifecycle.start(input, start.timeoutSeconds);
      else lifecycle.states.republish();
    } catch (error) {
      queue.finish(endOfFailedStart(error));
    }
  });
  handleMessages(lifecycle, queue, answered);

  let end: SandboxEnd | undefined;
  try {
    await Promise.race([started.catch(() => undefined), condition(wasReset)]);
    end = await live(lifecycle, queue);
  } catch (error) {
    if (!isCancellation(error)) throw error;
    end = { reason: 'killed' };
  }

  // A kill may have come in the same task that filled the run.
  end = queue.end ?? end;
  if (!end) {
    const { counters, status } = lifecycle;
    const next = {
      ...input,
      status,
      indexed: true,
      start: undefined,
      progress: { ...counters, answered, deaths: recovery?.deaths, events: lifecycle.states.unpublishedEvents },
    };
    return makeContinueAsNewFunc<typeof sandbox>(visibilityOf(next))(next);
  }

  const finalEnd = end;
  queue.finish(finalEnd);
  await CancellationScope.nonCancellable(async () => {
    await condition(() => queue.idle);
    await lifecycle.end(finalEnd);
    await condition(() => lifecycle.states.published && mayClose(lifecycle));
  });
  if (isAskedFor(end.reason)) return end;
  throw ApplicationFailure.nonRetryable(end.detail ?? end.reason, end.reason);
}
