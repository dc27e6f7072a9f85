import { proxyActivities } from '@temporalio/workflow';
import type { WebhookActivities } from '../activities/webhooks.ts';
import type { Delivery, DeliveryResult } from '../domain/webhooks.ts';
import { HEARTBEAT_TIMEOUT } from './calls.ts';

const receiver = proxyActivities<WebhookActivities>({
  summary: 'Send the event',
  startToCloseTimeout: '1m',
  heartbeatTimeout: HEARTBEAT_TIMEOUT,
  scheduleToCloseTimeout: '1 day',
  retry: { initialInterval: '2s', backoffCoefficient: 3, maximumInterval: '4h' },
});

/** Sends one event to one webhook. It fails if the receiver has not taken the event within a day. */
export async function deliverEvent(delivery: Delivery): Promise<DeliveryResult> {
  return receiver.sendEvent(delivery);
}
