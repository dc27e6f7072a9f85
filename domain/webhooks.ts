import { z } from 'zod';
import { EventType, type FeedEvent } from './feed.ts';
import { Format } from './record.ts';

export const MAX_WEBHOOKS = 10;

const Url = z
  .url({ protocol: /^https?$/, error: 'must be an http or https URL', abort: true })
  .max(2048)
  .refine((text) => {
    const { username, password } = new URL(text);
    return username + password === '';
  }, 'must not have a user name or a password');

/** What a team chooses. */
export const WebhookFields = z.object({
  name: z.string().min(1).max(256),
  url: Url,
  events: z.array(EventType).min(1).max(64),
  enabled: z.boolean(),
  signatureSecret: z.string().min(1).max(1024).describe('It signs each delivery, and is never shown again'),
});
export type WebhookFields = z.infer<typeof WebhookFields>;

export const WebhookView = WebhookFields.omit({ signatureSecret: true })
  .extend({ id: z.uuid(), teamId: z.uuid(), createdAt: z.iso.datetime() })
  .meta({ id: 'Webhook' });
export type WebhookView = z.infer<typeof WebhookView>;

/** `revision` rises with each change. */
export const Webhook = WebhookView.extend({ sealedSecret: z.string(), revision: z.int() });
export type Webhook = z.infer<typeof Webhook>;

/** One team's. */
export const WebhooksRecord = z.object({ format: Format, webhooks: z.array(Webhook) });

/** One event for one webhook. The URL and the secret are looked up at each attempt, and so are in no history. */
export interface Delivery {
  webhookId: string;
  /** The webhook's at the time. No attempt goes by an older one. */
  revision: number;
  event: FeedEvent;
}

/** `unwanted` if the webhook has been deleted or disabled since, or no longer has that type. */
export type DeliveryResult = 'delivered' | 'unwanted';

export const AttemptStatus = z.enum(['success', 'failed']);
export type AttemptStatus = z.infer<typeof AttemptStatus>;

export const Attempt = z
  .object({
    id: z.uuid(),
    teamId: z.uuid(),
    webhookId: z.uuid(),
    eventId: z.uuid(),
    sandboxId: z.string(),
    eventType: EventType,
    status: AttemptStatus,
    durationMs: z.int(),
    requestUrl: z.string(),
    requestHeaders: z.string().describe('JSON, with the signature hidden'),
    requestBody: z.string(),
    responseHttpStatusCode: z.int().optional(),
    responseHeaders: z.string().optional().describe('JSON'),
    responseBody: z.string().optional(),
    errorClass: z
      .enum(['http_error', 'dns_error', 'timeout', 'transport_error', 'request_error', 'canceled'])
      .optional(),
    errorMessage: z.string().optional(),
    timestamp: z.iso.datetime(),
  })
  .meta({ id: 'WebhookAttempt' });
export type Attempt = z.infer<typeof Attempt>;

/** The attempts are the oldest first. */
export const DeliveryView = Attempt.pick({ eventId: true, eventType: true, sandboxId: true }).extend({
  attempts: z.array(Attempt),
});
export type DeliveryView = z.infer<typeof DeliveryView>;

const Figures = z.object({
  total: z.int(),
  failed: z.int(),
  durationMs: z.object({ minimum: z.number(), average: z.number(), maximum: z.number() }),
});

/** Of attempts. There is a bucket for each hour that had any. */
export const DeliveryStats = Figures.extend({ buckets: z.array(Figures.extend({ timestamp: z.iso.datetime() })) });
export type DeliveryStats = z.infer<typeof DeliveryStats>;
