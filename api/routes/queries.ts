import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { SandboxEvents } from '../../domain/fleet-api.ts';
import { isId } from '../../domain/names.ts';
import { ClientState } from '../../domain/sandbox.ts';
import type { Caller } from '../../domain/teams.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxEvents } from '../sandboxes/events.ts';
import type { Services } from '../services.ts';
import { paged } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';
import { Detail, Listed } from './sandbox-views.ts';

/** The routes that read sandboxes. */
export function queryRoutes({ catalogOf, client, durable, index, sandboxes, settings, views }: Services): Route[] {
  /** A deleted template's sandboxes live on, so a name or id that the catalog lacks is still worth a search. */
  async function templateIdIn(caller: Caller, text: string): Promise<string> {
    const [visible, name] = [catalogOf(caller), parseTemplateReference(text)?.name ?? text];
    return (await visible.find(name))?.id ?? (isId(name) ? name : visible.idOf(name));
  }

  return [
    route(
      'GET /v2/sandboxes',
      { summary: 'List sandboxes', query: ListQuery, answer: z.array(Listed), paged: true },
      async ({
        query: { state, template, nextToken, endReason, endedAfter, endedBefore, allTeams, ...query },
        caller,
        res,
      }) => {
        if (allTeams && !caller.isRoot) throw new AenvError('forbidden', 'allTeams: needs the root key');
        const states = state?.length ? state : ClientState.options;
        const reasons = endReason?.length ? endReason : undefined;
        if ((reasons ?? endedAfter ?? endedBefore) !== undefined && states.some((name) => name !== 'ended')) {
          throw new AenvError('invalid', 'endReason, endedAfter and endedBefore: need state=ended');
        }
        const from = Math.max(endedAfter ?? 0, Date.now() - settings.recordKeepSeconds * 1000);
        const { sandboxes: page, next } = await index.list({
          ...query,
          teamId: allTeams ? undefined : caller.team.id,
          states: states.filter((name) => name !== 'ended'),
          ended: state?.includes('ended') ? { from, to: endedBefore, reasons } : undefined,
          templateId: template ? await templateIdIn(caller, template) : undefined,
          after: nextToken,
        });
        const listed = page.map((sandbox) => views.listed(sandbox));
        return paged(res, listed, next && `${next.time}-${next.id}`);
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
      'GET /sandboxes/{id}/events',
      { summary: "Tell a sandbox's life, also after its end", answer: SandboxEvents },
      ({ params }) => sandboxEvents(client, params.id, settings.temporalUiUrl),
    ),
  ].flat();
}
