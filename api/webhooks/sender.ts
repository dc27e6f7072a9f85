import { hash, randomUUID } from 'node:crypto';
import { Resolver } from 'node:dns/promises';
import type { Logger } from 'pino';
import { z } from 'zod';
import { VERSION } from '../../config/version.ts';
import type { Database } from '../../db/database.ts';
import { putAttempt } from '../../db/webhook-attempts.ts';
import { AenvError } from '../../domain/errors.ts';
import type { FeedEvent } from '../../domain/feed.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { Delivery, DeliveryResult, Webhook } from '../../domain/webhooks.ts';
import type { Webhooks } from '../../store/webhooks.ts';
import type { AddressPolicy } from './addresses.ts';
import { post } from './post.ts';

const TIMEOUT_MS = 10_000;

/** Attempts at once on one API server. More are put off at once, so receivers that hang hold few of its slots. */
export const AT_ONCE = { webhook: 32, team: 128, all: 10_000 };

export interface SenderOptions {
  webhooks: Webhooks;
  policy: AddressPolicy;
  database: Database;
  secret: ClusterSecret;
  logger: Logger;
}

/** E2B's, which is no HMAC. Its service sends the standard alphabet, though its guide has shown the URL-safe one. */
const signatureOf = (secret: string, body: string): string =>
  hash('sha256', secret + body, 'base64').replace(/=+$/, '');

/** Makes single attempts at deliveries. Their workflows repeat them. */
export class WebhookSender {
  readonly #options: SenderOptions;
  readonly #resolver = new Resolver({ timeout: 2_000, tries: 2 });
  /** By the ids of webhooks and of teams. */
  readonly #underWay = new Map<string, number>();

  constructor(options: SenderOptions) {
    this.#options = options;
  }

  /** Fails unless the delivery is over, or has not been tried since too many are under way. */
  async attempt(delivery: Delivery, signal?: AbortSignal): Promise<DeliveryResult | 'put-off'> {
    const webhook = await this.#options.webhooks.of(delivery);
    if (!webhook?.enabled || !webhook.events.includes(delivery.event.type)) return 'unwanted';
    const { id, teamId } = webhook;
    const countOf = (key: string): number => this.#underWay.get(key) ?? 0;
    if (countOf(id) >= AT_ONCE.webhook || countOf(teamId) >= AT_ONCE.team) return 'put-off';
    for (const key of [id, teamId]) this.#underWay.set(key, countOf(key) + 1);
    try {
      await this.#send(webhook, delivery.event, signal);
      return 'delivered';
    } finally {
      for (const key of [id, teamId]) {
        if (countOf(key) > 1) this.#underWay.set(key, countOf(key) - 1);
        else this.#underWay.delete(key);
      }
    }
  }

  async #send(
    { id: webhookId, teamId, url, sealedSecret }: Webhook,
    event: FeedEvent,
    signal?: AbortSignal,
  ): Promise<void> {
    const { policy, database, secret, logger } = this.#options;
    const [id, body, begunAt] = [randomUUID(), JSON.stringify(event), Date.now()];
    const headers = {
      'content-type': 'application/json',
      'user-agent': `aenv/${VERSION}`,
      'e2b-webhook-id': webhookId,
      'e2b-delivery-id': id,
      'e2b-signature-version': 'v1',
      'e2b-signature': signatureOf(secret.decrypt(sealedSecret, z.string()), body),
    };
    const outcome = await post(new URL(url), {
      headers,
      body,
      timeoutMs: TIMEOUT_MS,
      signal,
      policy,
      resolver: this.#resolver,
    });
    // A failure here must not send the event again.
    await putAttempt(database, event, {
      id,
      teamId,
      webhookId,
      eventId: event.id,
      sandboxId: event.sandbox_id,
      eventType: event.type,
      status: outcome.errorClass ? 'failed' : 'success',
      durationMs: Date.now() - begunAt,
      requestUrl: url,
      // With the body beside it, the signature would let any reader test guesses at the secret.
      requestHeaders: JSON.stringify({ ...headers, 'e2b-signature': '[hidden]' }),
      timestamp: new Date(begunAt).toISOString(),
      ...outcome,
    }).catch((err: unknown) => logger.debug({ err, webhook: webhookId }, 'could not record an attempt at a delivery'));
    if (outcome.errorMessage) throw new AenvError('unavailable', outcome.errorMessage);
  }
}
