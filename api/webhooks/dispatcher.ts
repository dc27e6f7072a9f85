import type { Client } from '@temporalio/client';
import type { Logger } from 'pino';
import type { Database } from '../../db/database.ts';
import { claimEvents, markDispatched } from '../../db/events.ts';
import { mayPass } from '../../domain/errors.ts';
import { EVENT_KEEP_MS, type FeedEvent } from '../../domain/feed.ts';
import { detailsOf, summaryOf } from '../../domain/labels.ts';
import { DELIVERY_WORKFLOW, deliveryWorkflowId, WEBHOOK_QUEUE } from '../../domain/names.ts';
import type { Delivery, Webhook } from '../../domain/webhooks.ts';
import type { Webhooks } from '../../store/webhooks.ts';
import { failureOf } from '../../temporal/failures.ts';
import { startUnlessStarted } from '../../temporal/open-workflows.ts';
import { inParallel } from '../../util/streams.ts';

export const DISPATCH_INTERVAL_MS = 1_000;
const BATCH = 200;
const LEASE_MS = 15_000;
const START_TIMEOUT_MS = 5_000;

export interface DispatchOptions {
  client: Client;
  database: Database;
  webhooks: Webhooks;
  logger: Logger;
}

const wants = ({ enabled, events, createdAt }: Webhook, { type, timestamp }: FeedEvent): boolean =>
  enabled && events.includes(type) && createdAt <= timestamp;

async function start(client: Client, delivery: Delivery): Promise<void> {
  const { webhookId, event } = delivery;
  await startUnlessStarted(client, START_TIMEOUT_MS, () =>
    client.workflow.start(DELIVERY_WORKFLOW, {
      workflowId: deliveryWorkflowId(webhookId, event.id),
      workflowIdReusePolicy: 'REJECT_DUPLICATE',
      taskQueue: WEBHOOK_QUEUE,
      // Once the last team with a webhook is removed, nothing may poll that queue again.
      workflowExecutionTimeout: EVENT_KEEP_MS,
      args: [delivery],
      staticSummary: summaryOf('Deliver', event.type),
      staticDetails: detailsOf({ Sandbox: event.sandbox_id, Team: event.sandbox_team_id, Webhook: webhookId }),
    }),
  );
}

/** The registrations are read after the events, so they have every change that was answered before those. */
async function dispatchTeam({ client, webhooks }: DispatchOptions, teamId: string, events: FeedEvent[]): Promise<void> {
  const registered = await webhooks.list(teamId);
  const deliveries = events.flatMap((event) =>
    registered
      .filter((webhook) => wants(webhook, event))
      .map(({ id, revision }) => ({ webhookId: id, revision, event })),
  );
  await inParallel(deliveries, (delivery) => start(client, delivery));
}

/**
 * Starts a workflow for each delivery of the events that are due. An event stays in the outbox until all of its
 * workflows have started, and their ids follow from it, so a crash neither loses nor doubles one.
 */
export async function dispatchEvents(options: DispatchOptions): Promise<void> {
  const { database, logger } = options;
  for (let isFull = true; isFull;) {
    const events = await claimEvents(database, BATCH, LEASE_MS);
    const dispatched = await inParallel(new Set(events.map((event) => event.sandbox_team_id)), async (teamId) => {
      const own = events.filter((event) => event.sandbox_team_id === teamId);
      try {
        await dispatchTeam(options, teamId, own);
        return own.map(({ id }) => id);
      } catch (err) {
        // An outage has been reported by others.
        logger[mayPass(failureOf(err)) ? 'debug' : 'warn']({ err, team: teamId }, 'could not start deliveries');
        return [];
      }
    });
    await markDispatched(database, dispatched.flat());
    isFull = events.length === BATCH && dispatched.flat().length > 0;
  }
}
