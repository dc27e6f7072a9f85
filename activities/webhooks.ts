import type { Delivery, DeliveryResult } from '../domain/webhooks.ts';
import { activity } from './define.ts';

export interface WebhookActivities {
  sendEvent(delivery: Delivery): Promise<DeliveryResult>;
}

export const createWebhookActivities = (
  attempt: (delivery: Delivery, signal: AbortSignal) => Promise<DeliveryResult>,
): WebhookActivities => ({
  sendEvent: activity((delivery, context) => attempt(delivery, context.cancellationSignal)),
});
