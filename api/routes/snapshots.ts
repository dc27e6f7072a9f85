import { randomUUID } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { DurabilityReport } from '../../domain/fleet-api.ts';
import { randomId } from '../../domain/ids.ts';
import { isId } from '../../domain/names.ts';
import { DEFAULT_TIMEOUT_SECONDS, resourcesOf, TimeoutSeconds } from '../../domain/sandbox.ts';
import {
  DEFAULT_TAG,
  Fallback,
  parseTemplateReference,
  qualifiedName,
  type TagEntry,
  type Template,
} from '../../domain/template.ts';
import { isOfKind, type ResolvedTemplate, templateIdOf, type TemplateKind } from '../../store/catalog.ts';
import { rollbackUpdate, snapshotUpdate } from '../../workflows/sandbox/messages.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { deleteVersions, tellFallback } from '../templates/find.ts';
import { paged, Paging } from './paging.ts';
import { KeepsMemory } from './sandbox-schemas.ts';
import { Connection } from './sandbox-views.ts';

const PARALLEL_READS = 16;

export const TemplateName = z.string().transform((text, context) => {
  const reference = parseTemplateReference(text);
  if (!reference) context.addIssue('must be [namespace/]name[:tag], of letters, digits, "-" and "_"');
  return reference ?? z.NEVER;
});

const SnapshotBody = z.object({ name: TemplateName.nullish(), memory: KeepsMemory });
const SnapshotQuery = Paging.extend({ sandboxID: z.string().optional(), name: z.string().optional() });

const RollbackBody = z.object({ snapshotID: z.string().min(1).max(512), timeout: TimeoutSeconds.nullish() });

const SnapshotNames = z.object({ snapshotID: z.string(), names: z.array(z.string()) });
const Snapshot = SnapshotNames.extend({
  sandboxID: z.string().optional(),
  createdAt: z.iso.datetime(),
  ...DurabilityReport.shape,
  fallback: Fallback.optional(),
}).meta({ id: 'Snapshot' });

interface Version extends TagEntry {
  template: Template;
}

const snapshotNotFound = (text: string): AenvError => new AenvError('not-found', `Snapshot '${text}' was not found.`);

function snapshotView({ id, name }: Pick<Template, 'id' | 'name'>, tag: string): z.infer<typeof SnapshotNames> {
  const snapshotID = `${name === undefined ? id : qualifiedName(name)}:${tag}`;
  return { snapshotID, names: name === undefined ? [] : [snapshotID] };
}

const versionsIn = (template: Template | undefined, kind: TemplateKind, onlyTag?: string): Version[] =>
  (template?.tags ?? []).flatMap((entry) =>
    template && isOfKind(entry.build, kind) && entry.tag === (onlyTag ?? entry.tag) ? { ...entry, template } : [],
  );

/** Users' snapshots, which are templates. */
export function snapshotRoutes({ catalog, database, durable, sandboxes, timeline, views }: Services): Route[] {
  async function find(text: string): Promise<{ template?: Template; tag?: string }> {
    const reference = parseTemplateReference(text);
    return { template: reference && (await catalog.find(reference.name)), tag: reference?.tag };
  }

  /** A template or a checkpoint will do too. */
  async function resolve(text: string): Promise<ResolvedTemplate> {
    const reference = parseTemplateReference(text);
    const found = (await timeline.resolve(text)) ?? (reference && (await catalog.resolve(reference)));
    if (!found) throw snapshotNotFound(text);
    return found;
  }

  const describe = (versions: Version[]): Promise<z.infer<typeof Snapshot>[]> =>
    pLimit(PARALLEL_READS).map(versions, async ({ template, tag, build, fallback }) => ({
      ...snapshotView(template, tag),
      sandboxID: build.sandboxId,
      createdAt: build.createdAt,
      ...(await durable.report(build.snapshot.id)),
      fallback,
    }));

  return [
    route(
      'POST /sandboxes/{id}/snapshots',
      { summary: 'Make a template of this moment', body: SnapshotBody, status: 201, answer: SnapshotNames },
      async ({ params, body, res }) => {
        const { name, tag = DEFAULT_TAG } = body.name ?? {};
        const templateId = name === undefined ? randomId() : templateIdOf(name);
        const request = { templateId, name, tag, buildId: randomUUID(), memory: body.memory ?? undefined };
        await database.ping();
        res.locals.unsafeToRetry = true;
        await sandboxes.send(params.id, snapshotUpdate, request);
        return snapshotView({ id: templateId, name }, tag);
      },
    ),

    route(
      'GET /snapshots',
      { summary: 'List snapshots', query: SnapshotQuery, answer: z.array(Snapshot), paged: true },
      async ({ query: { sandboxID, name, limit, nextToken }, res }) => {
        if (sandboxID && !isId(sandboxID)) return [];
        const kind = sandboxID ? { sandboxId: sandboxID } : 'snapshots';
        if (name) {
          const { template, tag } = await find(name);
          return describe(versionsIn(template, kind, name.includes(':') ? tag : undefined));
        }
        const { templates, after } = await catalog.list(kind, { limit, after: nextToken });
        return paged(res, await describe(templates.flatMap((template) => versionsIn(template, kind))), after);
      },
    ),

    route('GET /snapshots/{id}', { summary: 'Describe a snapshot', answer: Snapshot }, async ({ params: { id } }) => {
      const { template, tag } = await find(id);
      const [snapshot] = await describe(versionsIn(template, 'snapshots', tag));
      if (!snapshot) throw snapshotNotFound(id);
      return snapshot;
    }),

    route('DELETE /snapshots/{id}', { summary: 'Delete a snapshot' }, ({ params }) =>
      deleteVersions(catalog, params.id),
    ),

    route(
      'POST /snapshots/{id}/retry',
      { summary: 'Try again to make a snapshot or a paused sandbox durable', status: 202, answer: DurabilityReport },
      async ({ params: { id } }) => {
        const { snapshot } = (await sandboxes.find(id))?.status ?? (await resolve(id)).build;
        if ((await durable.report(snapshot.id)).durability !== 'durable') await durable.persist(snapshot);
        return durable.report(snapshot.id);
      },
    ),

    route(
      'POST /sandboxes/{id}/rollback',
      { summary: 'Return a sandbox to a snapshot', body: RollbackBody, answer: Connection },
      async ({ params, body: { snapshotID: name, timeout }, res }) => {
        const [sandbox, found] = await Promise.all([sandboxes.get(params.id), resolve(name)]);
        const { snapshot, resources } = found.build;
        tellFallback(res, found);
        if (!isDeepStrictEqual(resources, resourcesOf(sandbox))) {
          throw new AenvError(
            'invalid',
            'snapshotID: is of a machine of another size; create a sandbox from it instead',
          );
        }
        const request = { snapshot, name, timeoutSeconds: timeout ?? DEFAULT_TIMEOUT_SECONDS };
        return views.connection(await sandboxes.send(params.id, rollbackUpdate, request));
      },
    ),
  ].flat();
}
