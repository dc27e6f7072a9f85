import { Router } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { ClientState, type Sandbox } from '../../domain/sandbox.ts';
import { isId } from '../../domain/names.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { templateIdOf } from '../../store/catalog.ts';
import { parse } from '../errors.ts';
import { sandboxEvents } from '../events.ts';
import type { Cursor } from '../listing.ts';
import type { Services } from '../services.ts';
import { MAX_PAGE, sendPage } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';

/** The routes that read sandboxes. */
export function queryRoutes({ catalog, client, durable, listing, sandboxes, settings, views }: Services): Router {
  /** A deleted template's sandboxes live on, so a name or id that the catalog lacks is still worth a search. */
  async function templateIdIn(text: string): Promise<string> {
    const name = parseTemplateReference(text)?.name ?? text;
    return (await catalog.find(name))?.id ?? (isId(name) ? name : templateIdOf(name));
  }

  return Router()
    .get('/v2/sandboxes', async (req, res) => {
      const { state, template, nextToken, ...query } = parse(ListQuery, req.query);
      const { sandboxes: page, next } = await listing.page({
        ...query,
        states: state?.length ? state : ClientState.options,
        templateId: template ? await templateIdIn(template) : undefined,
        after: nextToken,
      });
      const listed = page.map((sandbox) => views.listed(sandbox));
      sendPage(res, listed, next && `${next.time}-${next.id}`);
    })
    .get('/sandboxes', async (req, res) => {
      const newer = Object.keys(ListQuery.shape).find((name) => name !== 'metadata' && name in req.query);
      if (newer) throw new AenvError('invalid', `${newer}: needs GET /v2/sandboxes`);
      const { metadata } = parse(ListQuery.pick({ metadata: true }), req.query);
      const running: Sandbox[] = [];
      let after: Cursor | undefined;
      do {
        const page = await listing.page({ states: ['running'], metadata, order: 'desc', limit: 10 * MAX_PAGE, after });
        running.push(...page.sandboxes);
        after = page.next;
      } while (after);
      res.json(running.map((sandbox) => views.listed(sandbox)));
    })
    .get('/sandboxes/:id', async (req, res) => {
      const sandbox = await sandboxes.get(req.params.id);
      const { state, snapshot } = sandbox.status;
      // The rest of the answer needs no store.
      const durability = state === 'paused' && (await durable.report(snapshot.id).catch(() => undefined));
      res.json({ ...views.detail(sandbox), ...durability });
    })
    .get('/sandboxes/:id/events', async (req, res) => {
      res.json(await sandboxEvents(client, req.params.id, settings.temporalUiUrl));
    });
}
