import { isIP } from 'node:net';
import { z } from 'zod';
import { deliveryStats, listDeliveries } from '../../db/webhook-attempts.ts';
import { AenvError } from '../../domain/errors.ts';
import { EventType } from '../../domain/feed.ts';
import {
  AttemptStatus,
  DeliveryStats,
  DeliveryView,
  type Webhook,
  WebhookFields,
  WebhookView,
} from '../../domain/webhooks.ts';
import { type Route, route } from '../http/route.ts';
import { CommaList, OrderAsc, Paging, Time } from '../routes/paging.ts';
import type { Services } from '../services.ts';
import { hostOf } from './addresses.ts';
import { CLOSED_ADDRESS } from './post.ts';

const DAY_MS = 86_400_000;

const NewWebhook = WebhookFields.extend({ enabled: z.boolean().default(true) });
const Window = z.object({ start: Time.optional(), end: Time.optional().describe('Exclusive') });
const DeliveriesQuery = Window.extend({
  limit: Paging.shape.limit.unwrap().default(25),
  orderAsc: OrderAsc,
  deliveryStatus: CommaList.pipe(z.array(AttemptStatus)).optional().describe('Of success and failed'),
  eventType: CommaList.pipe(z.array(EventType)).optional().describe('With commas between'),
  cursor: z
    .string()
    .regex(/^\d{1,15}-[0-9a-f-]{36}$/, 'must be the nextCursor of an earlier page')
    .transform((cursor) => ({ time: parseInt(cursor), id: cursor.slice(-36) }))
    .optional(),
});
const Deliveries = z.object({ data: z.array(DeliveryView), nextCursor: z.string().nullable() });

const viewOf = ({ sealedSecret: _, revision: _revision, ...view }: Webhook): WebhookView => view;

export function webhookRoutes({ webhooks, webhookPolicy, database }: Services): Route[] {
  /** To tell the user early. What counts is the check at each attempt, which also has the addresses of a name. */
  async function requireOpen({ url }: { url?: string }): Promise<void> {
    const host = url ? hostOf(url) : '';
    if (isIP(host) && (await webhookPolicy.permitted([host])).length === 0) {
      throw new AenvError('invalid', `url: ${CLOSED_ADDRESS}`);
    }
  }

  return [
    route(
      'POST /events/webhooks',
      { summary: 'Register a webhook', audited: true, body: NewWebhook, status: 201, answer: WebhookView },
      async ({ body, caller }) => {
        await requireOpen(body);
        return viewOf(await webhooks.add(caller.team.id, body));
      },
    ),

    route('GET /events/webhooks', { summary: 'List webhooks', answer: z.array(WebhookView) }, async ({ caller }) =>
      (await webhooks.list(caller.team.id)).map(viewOf),
    ),

    route(
      'GET /events/webhooks/{webhookId}',
      { summary: 'Describe a webhook', answer: WebhookView },
      async ({ params, caller }) => viewOf(await webhooks.get(caller.team.id, params.webhookId)),
    ),

    route(
      'PATCH /events/webhooks/{webhookId}',
      { summary: 'Change a webhook', audited: true, body: WebhookFields.partial(), answer: WebhookView },
      async ({ params, body, caller }) => {
        await requireOpen(body);
        return viewOf(await webhooks.update(caller.team.id, params.webhookId, body));
      },
    ),

    route(
      'DELETE /events/webhooks/{webhookId}',
      { summary: 'Delete a webhook', audited: true, status: 200 },
      ({ params, caller }) => webhooks.delete(caller.team.id, params.webhookId),
    ),

    route(
      'GET /events/webhooks/{webhookId}/deliveries',
      { summary: "List the attempts at a webhook's deliveries, by event", query: DeliveriesQuery, answer: Deliveries },
      async ({ params, query: { deliveryStatus: statuses, eventType: types, cursor: after, ...query }, caller }) => {
        const { id } = await webhooks.get(caller.team.id, params.webhookId);
        const { deliveries, next } = await listDeliveries(database, id, { ...query, statuses, types, after });
        return { data: deliveries, nextCursor: next ? `${next.time}-${next.id}` : null };
      },
    ),

    route(
      'GET /events/webhooks/{webhookId}/stats',
      { summary: 'Count those attempts by the hour, by default for a day', query: Window, answer: DeliveryStats },
      async ({ params, query: { end = Date.now(), start = end - DAY_MS }, caller }) => {
        const { id } = await webhooks.get(caller.team.id, params.webhookId);
        return deliveryStats(database, id, { start, end });
      },
    ),
  ].flat();
}
