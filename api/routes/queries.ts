import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { SandboxEvents } from '../../domain/history.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxEvents } from '../sandboxes/events.ts';
import type { Services } from '../services.ts';
import { filterOf, tokenOf } from './list-filter.ts';
import { paged } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';
import { Detail, Listed, Summary } from './sandbox-views.ts';

/** The routes that read sandboxes. */
export function queryRoutes(services: Services): Route[] {
  const { client, durable, index, sandboxes, settings, timeline, views } = services;
  return [
    route(
      'GET /v2/sandboxes',
      { summary: 'List sandboxes', query: ListQuery, answer: z.array(Listed), paged: true },
      async ({ query, caller, res }) => {
        const { limit, order, nextToken: after } = query;
        const filter = await filterOf(services, caller, query);
        const { sandboxes: page, next } = await index.list({ ...filter, limit, order, after });
        const listed = page.map((sandbox) => views.listed(sandbox));
        return paged(res, listed, tokenOf(next));
      },
    ),

    route(
      'GET /sandboxes',
      { summary: 'List all running sandboxes', query: ListQuery.pick({ metadata: true }), answer: z.array(Listed) },
      async ({ query: { metadata }, caller, req }) => {
        const newer = Object.keys(ListQuery.shape).find((name) => name !== 'metadata' && name in req.query);
        if (newer) throw new AenvError('invalid', `${newer}: needs GET /v2/sandboxes`);
        const { sandboxes: running } = await index.list({
          teamId: caller.team.id,
          states: ['running'],
          metadata,
          order: 'desc',
        });
        return running.map((sandbox) => views.listed(sandbox));
      },
    ),

    route('GET /sandboxes/{id}', { summary: 'Describe a sandbox', answer: Detail }, async ({ params, caller }) => {
      const sandbox = await sandboxes.get(params.id);
      const { state, snapshot } = sandbox.status;
      // The rest of the answer needs no store.
      const durability = state === 'paused' && (await durable.report(snapshot.id).catch(() => undefined));
      // A token would let it run commands.
      const withheld = caller.readOnly && { envdAccessToken: undefined, trafficAccessToken: undefined };
      return { ...views.detail(sandbox, caller), ...durability, ...withheld };
    }),

    route(
      'GET /sandboxes/{id}/summary',
      { summary: 'Describe a sandbox in any state, without its tokens', answer: Summary },
      async ({ params }) => views.summary(await timeline.get(params.id)),
    ),

    route(
      'GET /sandboxes/{id}/events',
      { summary: "Tell a sandbox's life, also after its end", answer: SandboxEvents },
      ({ params }) => sandboxEvents(client, params.id, settings.temporalUiUrl),
    ),
  ].flat();
}
