import type { WorkflowBundleOption } from '@temporalio/worker';
import { createWebhookActivities } from '../../activities/webhooks.ts';
import { WEBHOOK_QUEUE } from '../../domain/names.ts';
import { startTemporalWorkers, type TemporalWorkers, type TemporalWorkersOptions } from '../../temporal/workers.ts';
import { repeat, rest } from '../../util/timers.ts';
import type { Services } from '../services.ts';
import { AT_ONCE, WebhookSender } from './sender.ts';

const CHECK_MS = 250;
const RETRY_MS = 2_000;

/** Polls the queue of deliveries once there is a webhook, since its thread for workflows takes about 90 MiB. */
export function startDeliveryWorker(
  services: Services,
  options: TemporalWorkersOptions,
  workflowBundle: WorkflowBundleOption,
): TemporalWorkers {
  const { webhooks, webhookPolicy: policy, logger } = services;
  const sender = new WebhookSender({ ...services, policy });
  const queue = {
    taskQueue: WEBHOOK_QUEUE,
    workflowBundle,
    activities: createWebhookActivities((...call) => sender.attempt(...call)),
    maxConcurrentActivityTaskExecutions: AT_ONCE.all,
    // A delivery may wait for a day, and its history is five events long.
    maxCachedWorkflows: 0,
  };
  const over = new AbortController();
  const started = Promise.withResolvers<TemporalWorkers>();
  let starting: Promise<TemporalWorkers> | undefined;
  void repeat(CHECK_MS, over.signal, async () => {
    try {
      if (!(await webhooks.inUse()) || over.signal.aborted) return;
      started.resolve(await (starting = startTemporalWorkers(options, [queue])));
      over.abort();
    } catch (err) {
      logger[starting ? 'warn' : 'debug']({ err }, 'could not start to deliver events');
      await rest(RETRY_MS, over.signal);
    }
  });
  return {
    finished: started.promise.then(({ finished }) => finished),
    async stop() {
      over.abort();
      await (await starting?.catch(() => undefined))?.stop();
    },
  };
}
