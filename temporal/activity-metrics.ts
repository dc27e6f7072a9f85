import { ApplicationFailure } from '@temporalio/common';
import type { ActivityInterceptorsFactory } from '@temporalio/worker';
import type { Logger } from 'pino';
import { Histogram, type Registry } from 'prom-client';
import { z } from 'zod';
import { LATENCY_BUCKETS } from '../util/timed.ts';

const NAME = 'aenv_activity_duration_seconds';
const Purposeful = z.object({ purpose: z.string().max(20) });

/** Measures each attempt at an activity, and logs those that start or save a sandbox's machine. */
export function observeActivities(metrics: Registry, logger: Logger): ActivityInterceptorsFactory {
  // `aenv serve` has both roles' workers.
  const shared = metrics.getSingleMetric(NAME);
  const durations =
    shared instanceof Histogram
      ? shared
      : new Histogram({
          name: NAME,
          help: 'How long each attempt at an activity took',
          labelNames: ['activity', 'purpose', 'outcome'],
          buckets: LATENCY_BUCKETS,
          registers: [metrics],
        });
  return ({ info }) => ({
    inbound: {
      async execute(input, next) {
        const labels = {
          activity: info.activityType,
          purpose: Purposeful.safeParse(input.args[0]).data?.purpose ?? '',
        };
        const end = durations.startTimer(labels);
        let outcome = 'failed';
        try {
          const result = await next(input);
          outcome = 'ok';
          return result;
        } catch (error) {
          if (error instanceof ApplicationFailure && error.category === 'BENIGN') outcome = 'postponed';
          throw error;
        } finally {
          const ms = Math.round(end({ outcome }) * 1000);
          const line = { workflowId: info.workflowExecution?.workflowId, ...labels, outcome, ms };
          logger[labels.purpose ? 'info' : 'debug'](line, 'ran an activity');
        }
      },
    },
  });
}
