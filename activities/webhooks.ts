import { ApplicationFailure } from '@temporalio/common';
import type { Delivery, DeliveryResult } from '../domain/webhooks.ts';
import { activity } from './define.ts';

const PUT_OFF_MS = { least: 2_000, perAttempt: 5_000, most: 300_000 };

export interface WebhookActivities {
  sendEvent(delivery: Delivery): Promise<DeliveryResult>;
}

/** With the usual backoff, a burst would come back in waves, of which few get through, and so run out of its day. */
function putOff(attempt: number): ApplicationFailure {
  const { least, perAttempt, most } = PUT_OFF_MS;
  const nextRetryDelay = Math.round(least + Math.random() * Math.min(attempt * perAttempt, most));
  const message = 'Too many deliveries to this webhook or its team are under way.';
  return Object.assign(ApplicationFailure.create({ message, type: 'unavailable', nextRetryDelay }), { stack: '' });
}

export const createWebhookActivities = (
  attempt: (delivery: Delivery, signal: AbortSignal) => Promise<DeliveryResult | 'put-off'>,
): WebhookActivities => ({
  sendEvent: activity(async (delivery, context) => {
    const result = await attempt(delivery, context.cancellationSignal);
    if (result === 'put-off') throw putOff(context.info.attempt);
    return result;
  }),
});
