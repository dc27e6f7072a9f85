import {
  CancellationScope,
  continueAsNew,
  defineSignal,
  defineUpdate,
  isCancellation,
  patched,
  proxyActivities,
  setCurrentDetails,
  setHandler,
  sleep,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import type { FleetActivities } from '../activities/fleet.ts';
import type { PresenceActivities } from '../activities/presence.ts';
import { leaseMs } from '../domain/hosts/timing.ts';
import { detailsOf } from '../domain/labels.ts';
import { hostQueue, REGISTER_HOST_UPDATE, REMOVE_HOST_SIGNAL } from '../domain/names.ts';
import { HEARTBEAT_TIMEOUT } from './calls.ts';

/** An outage of Temporal times out the probe that is open, whatever the host does, and the others begin after it. */
const PROBES = 3;
const MAX_EVENTS_PER_RUN = 1_000;

export interface HostInput {
  host: string;
  lostAfterSeconds: number;
}

const untilDone = (summary: string): FleetActivities =>
  proxyActivities<FleetActivities>({
    summary,
    startToCloseTimeout: '1h',
    heartbeatTimeout: HEARTBEAT_TIMEOUT,
    retry: { maximumInterval: '5s' },
  });

async function orUndefined<T>(call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (isCancellation(error)) throw error;
    return undefined;
  }
}

/** The host's current setting, if it answers. */
async function probe({ host, lostAfterSeconds }: HostInput): Promise<number | undefined> {
  for (let number = 1; number <= PROBES; number++) {
    const { answerProbe } = proxyActivities<PresenceActivities>({
      taskQueue: hostQueue(host),
      summary: `Probe ${number} of ${PROBES}`,
      scheduleToCloseTimeout: Math.ceil((lostAfterSeconds * 1000) / PROBES),
      startToCloseTimeout: '5s',
      retry: { initialInterval: '200ms', maximumInterval: '1s' },
      cancellationType: 'TRY_CANCEL',
    });
    const answer = await orUndefined(answerProbe());
    if (answer) return answer.lostAfterSeconds;
  }
  return undefined;
}

/** Watches one host, and ends when it has declared the host lost and told its sandboxes. */
export async function watchOverHost(input: HostInput): Promise<{ sandboxesTold: number }> {
  const { host } = input;
  const { stayPresent } = proxyActivities<PresenceActivities>({
    taskQueue: hostQueue(host),
    summary: 'Heartbeats',
    scheduleToStartTimeout: HEARTBEAT_TIMEOUT,
    scheduleToCloseTimeout: '2 days',
    heartbeatTimeout: Math.min(10_000, input.lostAfterSeconds * 500),
    retry: { maximumAttempts: 1 },
    cancellationType: 'TRY_CANCEL',
  });
  // The worker sends it again if this run ends first.
  setHandler(defineUpdate(REGISTER_HOST_UPDATE), () => untilDone('Add it to the registry').registerHost({ host }), {
    unfinishedPolicy: 'ABANDON',
  });
  let { lostAfterSeconds } = input;
  const enter = (state: 'present' | 'suspect' | 'lost'): void => {
    upsertMemo({ state });
    setCurrentDetails(detailsOf({ Host: host, State: state, 'Lost after': `${lostAfterSeconds} s of silence` }));
  };
  const watching = new CancellationScope();
  setHandler(defineSignal(REMOVE_HOST_SIGNAL), () => watching.cancel(), {
    description: 'Declares the host lost without waiting for its silence.',
  });
  try {
    await watching.run(async () => {
      for (;;) {
        if (watching.consideredCancelled) return;
        if (workflowInfo().historyLength > MAX_EVENTS_PER_RUN) await continueAsNew({ host, lostAfterSeconds });
        enter('present');
        await orUndefined(stayPresent());
        enter('suspect');
        const setting = await probe({ host, lostAfterSeconds });
        if (setting === undefined) return;
        lostAfterSeconds = setting;
      }
    });
  } catch (error) {
    if (!isCancellation(error) || CancellationScope.current().consideredCancelled) throw error;
  }

  enter('lost');
  await untilDone('Record the loss').markHostLost({ host });
  await sleep(leaseMs(lostAfterSeconds), { summary: "Wait until the host's lease has run out" });
  const told = await untilDone('Tell its sandboxes').announceLoss({ host });
  if (patched('registry')) await untilDone('Update the registry').registerHost({ host });
  return told;
}
