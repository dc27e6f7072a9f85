import { z } from 'zod';
import { listEvents } from '../../db/events.ts';
import { EventType, FeedEvent } from '../../domain/feed.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Services } from '../services.ts';
import { CommaList, OrderAsc, Paging } from './paging.ts';

const MAX_OFFSET = 100_000;

const FeedQuery = z.object({
  offset: z.coerce.number().int().min(0).max(MAX_OFFSET).default(0),
  limit: Paging.shape.limit.unwrap().default(10),
  orderAsc: OrderAsc,
  types: CommaList.pipe(z.array(EventType)).optional().describe('With commas between'),
});

const EventView = FeedEvent.pick({ version: true, id: true, type: true, timestamp: true })
  .extend({
    eventData: FeedEvent.shape.event_data,
    sandboxId: z.string(),
    sandboxExecutionId: z.uuid(),
    sandboxTemplateId: z.string(),
    sandboxBuildId: z.string(),
    sandboxTeamId: z.uuid(),
  })
  .meta({ id: 'LifecycleEvent' });

const viewOf = ({ version, id, type, timestamp, ...event }: FeedEvent): z.infer<typeof EventView> => ({
  version,
  id,
  type,
  timestamp,
  eventData: event.event_data,
  sandboxId: event.sandbox_id,
  sandboxExecutionId: event.sandbox_execution_id,
  sandboxTemplateId: event.sandbox_template_id,
  sandboxBuildId: event.sandbox_build_id,
  sandboxTeamId: event.sandbox_team_id,
});

export const feedRoutes = ({ database, sandboxes }: Services): Route[] =>
  [
    route(
      'GET /events/sandboxes',
      { summary: "List the lifecycle events of the team's sandboxes", query: FeedQuery, answer: z.array(EventView) },
      async ({ query, caller }) => (await listEvents(database, { ...query, teamId: caller.team.id })).map(viewOf),
    ),

    route(
      'GET /events/sandboxes/{id}',
      { summary: "List a sandbox's lifecycle events", query: FeedQuery, answer: z.array(EventView) },
      async ({ params: { id }, query, caller }) => {
        if ((await sandboxes.teamIdOf(id)) === undefined) throw sandboxNotFound(id);
        return (await listEvents(database, { ...query, teamId: caller.team.id, sandboxId: id })).map(viewOf);
      },
    ),
  ].flat();
