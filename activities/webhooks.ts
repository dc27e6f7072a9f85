import type { Delivery, DeliveryResult } from '../domain/webhooks.ts';
import { activity } from './define.ts';

export interface WebhookActivities {
  sendEvent(delivery: Delivery): Promise<DeliveryResult>;
}

export const createWebhookActivities = (attempt: WebhookActivities['sendEvent']): WebhookActivities => ({
  sendEvent: activity(attempt),
});
