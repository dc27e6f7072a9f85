import { randomUUID } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import { z } from 'zod';
import { forgetFailedUpload, listFailedUploads } from '../../db/failed-uploads.ts';
import { DurabilityReport } from '../../domain/durability.ts';
import { AenvError } from '../../domain/errors.ts';
import { randomId } from '../../domain/ids.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { isId, SnapshotId } from '../../domain/names.ts';
import { DEFAULT_TIMEOUT_SECONDS, resourcesOf, TimeoutSeconds } from '../../domain/sandbox.ts';
import { DEFAULT_TAG, Fallback, parseTemplateReference, type TagEntry, type Template } from '../../domain/template.ts';
import { isOfKind, type TemplateKind } from '../../store/catalog.ts';
import { snapshotUpdate } from '../../workflows/sandbox/messages.ts';
import { reachesAllTeams } from '../http/access.ts';
import { type Route, route } from '../http/route.ts';
import { ttlFor } from '../sandboxes/quotas.ts';
import type { Services } from '../services.ts';
import { deleteVersions, resolveSnapshot, snapshotNotFound, tellFallback } from '../templates/find.ts';
import { TaggedName } from '../templates/schemas.ts';
import type { TeamCatalog } from '../templates/team-catalog.ts';
import { paged, Paging } from './paging.ts';
import { KeepsMemory } from './sandbox-schemas.ts';
import { Connection } from './sandbox-views.ts';

const PARALLEL_READS = 16;

const SnapshotBody = z.object({ name: TaggedName.nullish(), memory: KeepsMemory });
const SnapshotQuery = Paging.extend({ sandboxID: z.string().optional(), name: z.string().optional() });

const RollbackBody = z.object({ snapshotID: z.string().min(1).max(512), timeout: TimeoutSeconds.nullish() });

const SnapshotNames = z.object({ snapshotID: z.string(), names: z.array(z.string()) });
const Snapshot = SnapshotNames.extend({
  sandboxID: z.string().optional(),
  createdAt: z.iso.datetime(),
  cpuCount: z.int(),
  memoryMB: z.int(),
  diskSizeMB: z.int(),
  ...DurabilityReport.shape,
  fallback: Fallback.optional(),
}).meta({ id: 'Snapshot' });

interface Version extends TagEntry {
  template: Template;
}

function snapshotView(
  visible: TeamCatalog,
  { id, teamId, name }: Pick<Template, 'id' | 'teamId' | 'name'>,
  tag: string,
): z.infer<typeof SnapshotNames> {
  const snapshotID = `${name === undefined ? id : visible.fullName({ name, teamId })}:${tag}`;
  return { snapshotID, names: name === undefined ? [] : [snapshotID] };
}

async function find(visible: TeamCatalog, text: string): Promise<{ template?: Template; tag?: string }> {
  const reference = parseTemplateReference(text);
  return { template: reference && (await visible.find(reference.name)), tag: reference?.tag };
}

/** The template that a snapshot of that name goes into. As for a build, the name may be a template's id. */
async function placeFor(visible: TeamCatalog, name: string | undefined): Promise<Pick<Template, 'id' | 'name'>> {
  if (name === undefined) return { id: randomId() };
  const existing = await visible.findForSaving(name);
  if (!existing) return { id: visible.idOf(name), name: visible.localName(name) };
  if (!visible.isShared(existing)) return existing;
  const why = "and a snapshot holds its sandbox's memory and variables";
  throw new AenvError('conflict', `Other teams can start ${name}, ${why}; give the snapshot another name.`);
}

const versionsIn = (template: Template | undefined, kind: TemplateKind, onlyTag?: string): Version[] =>
  (template?.tags ?? []).flatMap((entry) =>
    template && isOfKind(entry.build, kind) && entry.tag === (onlyTag ?? entry.tag) ? { ...entry, template } : [],
  );

/** Users' snapshots, which are templates. */
export function snapshotRoutes(services: Services): Route[] {
  const { catalog, catalogOf, database, durable, sandboxes, storage, timeline, views } = services;

  /** That of one of the team's sandboxes, or else of what `resolveSnapshot` finds. */
  async function snapshotToPersist(visible: TeamCatalog, id: string): Promise<SnapshotRef> {
    const sandbox = await sandboxes.find(id);
    if (sandbox && visible.owns(sandbox.facts)) return sandbox.status.snapshot;
    const { template, build } = await resolveSnapshot(timeline, visible, id);
    if (!visible.owns(template)) visible.requireChangeable(template);
    return build.snapshot;
  }

  /** One that `GET /failed-snapshots` lists. */
  async function failedSnapshot(teamId: string | undefined, id: string): Promise<SnapshotRef | undefined> {
    if (!SnapshotId.safeParse(id).success) return undefined;
    const [first] = await listFailedUploads(database, { teamId, from: id, limit: 1 });
    return first?.snapshot_id === id ? { id, host: first.host } : undefined;
  }

  const describe = (visible: TeamCatalog, versions: Version[]): Promise<z.infer<typeof Snapshot>[]> =>
    pLimit(PARALLEL_READS).map(versions, async ({ template, tag, build, fallback }) => ({
      ...snapshotView(visible, template, tag),
      sandboxID: visible.owns(template) ? build.sandboxId : undefined,
      createdAt: build.createdAt,
      cpuCount: build.resources.cpuCount,
      memoryMB: build.resources.memoryMiB,
      diskSizeMB: build.resources.diskMiB,
      ...(await durable.report(build.snapshot.id)),
      fallback,
    }));

  return [
    route(
      'POST /sandboxes/{id}/snapshots',
      { summary: 'Make a template of this moment', body: SnapshotBody, status: 201, answer: SnapshotNames },
      async ({ params, body, caller, res }) => {
        const visible = catalogOf(caller);
        const { name: given, tag = DEFAULT_TAG } = body.name ?? {};
        const { id: templateId, name } = await placeFor(visible, given);
        const request = { templateId, name, tag, buildId: randomUUID(), memory: body.memory ?? undefined };
        await Promise.all([database.ping(), storage.requireRoom(caller.team)]);
        res.locals.unsafeToRetry = true;
        await sandboxes.send(params.id, snapshotUpdate, { ...request, key: caller.key });
        return snapshotView(visible, { id: templateId, teamId: visible.teamId, name }, tag);
      },
    ),

    route(
      'GET /snapshots',
      { summary: 'List snapshots', query: SnapshotQuery, answer: z.array(Snapshot), paged: true },
      async ({ query: { sandboxID, name, limit, nextToken }, caller, res }) => {
        const visible = catalogOf(caller);
        if (sandboxID && !isId(sandboxID)) return [];
        const kind = sandboxID ? { sandboxId: sandboxID } : 'snapshots';
        if (name) {
          const { template, tag } = await find(visible, name);
          if (!template || !visible.owns(template)) return [];
          return describe(visible, versionsIn(template, kind, name.includes(':') ? tag : undefined));
        }
        const { templates, after } = await catalog.list(kind, { teamId: visible.teamId, limit, after: nextToken });
        return paged(
          res,
          await describe(
            visible,
            templates.flatMap((template) => versionsIn(template, kind)),
          ),
          after,
        );
      },
    ),

    route(
      'GET /snapshots/{id}',
      { summary: 'Describe a snapshot', answer: Snapshot },
      async ({ params: { id }, caller }) => {
        const visible = catalogOf(caller);
        const { template, tag } = await find(visible, id);
        const [snapshot] = await describe(visible, versionsIn(template, 'snapshots', tag));
        if (!snapshot) throw snapshotNotFound(id);
        return snapshot;
      },
    ),

    route('DELETE /snapshots/{id}', { summary: 'Delete a snapshot', audited: true }, ({ params, caller }) =>
      deleteVersions(catalog, catalogOf(caller), params.id),
    ),

    route(
      'POST /snapshots/{id}/retry',
      { summary: 'Try again to make a snapshot or a paused sandbox durable', status: 202, answer: DurabilityReport },
      async ({ params: { id }, caller, req }) => {
        const teamId = reachesAllTeams(caller, req) ? undefined : caller.team.id;
        const snapshot = (await failedSnapshot(teamId, id)) ?? (await snapshotToPersist(catalogOf(caller), id));
        if ((await durable.report(snapshot.id)).durability !== 'durable') await durable.persist(snapshot);
        await forgetFailedUpload(database, snapshot.id);
        return durable.report(snapshot.id);
      },
    ),

    route(
      'POST /sandboxes/{id}/rollback',
      { summary: 'Return a sandbox to a snapshot', body: RollbackBody, answer: Connection },
      async ({ params, body: { snapshotID: name, timeout }, caller, res }) => {
        const [sandbox, found] = await Promise.all([
          sandboxes.get(params.id),
          resolveSnapshot(timeline, catalogOf(caller), name),
        ]);
        const { snapshot, resources } = found.build;
        tellFallback(res, found);
        if (!isDeepStrictEqual(resources, resourcesOf(sandbox))) {
          throw new AenvError(
            'invalid',
            'snapshotID: is of a machine of another size or with other drives; create a sandbox from it instead',
          );
        }
        const request = {
          snapshot,
          name,
          timeoutSeconds: ttlFor(caller.team, timeout, DEFAULT_TIMEOUT_SECONDS),
          key: caller.key,
        };
        return views.connection(await sandboxes.rollBack(params.id, request));
      },
    ),
  ].flat();
}
