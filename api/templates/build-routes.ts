import { z } from 'zod';
import { InspectedImage, InspectRequest } from '../../domain/builds/docker.ts';
import { type BuildRecord, type BuildSize, BuildStatus, LogEntry } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { RegistryCredentials } from '../../domain/images/credentials.ts';
import { isId } from '../../domain/names.ts';
import { ownerOf } from '../../domain/teams.ts';
import { DEFAULT_TAG } from '../../domain/template.ts';
import { parse } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import { atLeast, pageOfLog } from '../routes/log-pages.ts';
import type { Services } from '../services.ts';
import { StartBody, workOf } from './plans.ts';
import { requestPull } from './pull-names.ts';
import { BuildRequest, LogsQuery, templateSizeOf, StatusQuery } from './schemas.ts';
import type { TeamCatalog } from './team-catalog.ts';
import { HashParams, uploadUrl } from './uploads.ts';
import { Names, namesOf, ReasonView, reasonView, recordOf, shownBuild } from './views.ts';

const Requested = Names.extend({
  templateID: z.string(),
  buildID: z.uuid(),
  public: z.boolean(),
  tags: z.array(z.string()),
});

const Progress = z.object({
  templateID: z.string(),
  buildID: z.string().describe("As it was asked for. The template's id stands for its latest build"),
  status: BuildStatus,
  logs: z.array(z.string()).describe('Always empty'),
  logEntries: z.array(LogEntry),
  reason: ReasonView.optional(),
});

interface BuildParams {
  id: string;
  buildId: string;
}

/** Requesting, starting and watching a build. */
export function buildRoutes({ builds, images, catalog, catalogOf, secret, storage }: Services): Route[] {
  /** Of another team's public template it finds only the versions, as the catalog has them. */
  async function findBuild(visible: TeamCatalog, { id, buildId }: BuildParams): Promise<BuildRecord> {
    const record = z.uuid().safeParse(buildId).success ? await builds.records.get(buildId) : undefined;
    if (record && visible.owns(record) && (record.templateId === id || record.name === visible.localName(id))) {
      return builds.settled(record);
    }
    const found = await visible.resolve({ name: id, tag: buildId });
    if (found?.build.id === buildId) return recordOf(found.template, found.build);
    throw new AenvError('not-found', `Build '${buildId}' of template '${id}' was not found.`);
  }

  /** AgentENV's CLI sends the template's id as the build's, and means the latest. */
  async function findWatched(visible: TeamCatalog, params: BuildParams): Promise<BuildRecord> {
    const { id, buildId } = params;
    if (buildId !== id || !isId(id)) return findBuild(visible, params);
    const latest = (await builds.latest(id, visible.teamId)) ?? shownBuild(await visible.find(id), undefined);
    return latest ?? findBuild(visible, params);
  }

  /** To other teams it is empty. */
  const logOf = async (
    visible: TeamCatalog,
    record: BuildRecord,
    offset?: number,
    limit?: number,
  ): Promise<LogEntry[]> => (visible.owns(record) ? builds.logs.read(record.leader ?? record.id, offset, limit) : []);

  async function request(
    visible: TeamCatalog,
    reference: { name: string; tag?: string },
    { tags: more, pull, public: isPublic }: z.infer<typeof BuildRequest>,
    size: BuildSize,
  ): Promise<BuildRecord> {
    if (pull?.otherNames) {
      if (more?.length) throw new AenvError('invalid', 'tags: cannot be given with pull.otherNames');
      if (isPublic) throw new AenvError('invalid', 'public: cannot be given with pull.otherNames');
      const names = [reference, ...pull.otherNames].map(({ name }) => name);
      return requestPull({ visible, builds }, { names, tag: reference.tag ?? DEFAULT_TAG, source: pull.source, size });
    }
    const given = [...new Set([...(reference.tag ? [reference.tag] : []), ...(more ?? [])])];
    const existing = await visible.findForSaving(reference.name);
    return builds.request({
      teamId: visible.teamId,
      templateId: existing?.id ?? visible.idOf(reference.name),
      name: existing?.name ?? visible.localName(reference.name),
      tags: given.length > 0 ? given : [DEFAULT_TAG],
      public: isPublic || undefined,
      size,
      source: pull?.source,
    });
  }

  return [
    route(
      'POST /v3/templates',
      {
        summary: 'Request a build, which then waits for its steps',
        // Such a build changes its template's public mark.
        audited: (body) => body.public === true,
        body: BuildRequest,
        status: 202,
        answer: Requested,
      },
      async ({ body, caller }) => {
        const visible = catalogOf(caller);
        const reference = body.name ?? body.alias;
        if (!reference) throw new AenvError('invalid', 'name: is required');
        const size = { ...templateSizeOf(body), minFreeMiB: body.minFreeDiskMb ?? undefined };
        await builds.requireRoom(caller.team, size);
        const record = await request(visible, reference, body, size);
        const { id, templateId, tags } = record;
        const isPublic = (await catalog.get(templateId))?.public ?? false;
        return { templateID: templateId, buildID: id, public: isPublic, tags, ...namesOf(visible, record) };
      },
    ),

    route(
      'GET /templates/{id}/files/{hash}',
      {
        summary: "Say whether a step's files have been uploaded, and give a link to upload them to",
        params: HashParams,
        status: 201,
        answer: z.object({ present: z.boolean(), url: z.string() }),
      },
      async ({ params: { hash }, caller: { team, key, readOnly }, req }) => {
        if (readOnly) throw new AenvError('forbidden', `The key ${key} is read-only, and gets no link to upload to.`);
        const present = (await builds.uploads.find(hash, ownerOf(team))) !== undefined;
        if (!present) await storage.requireRoom(team);
        return { present, url: uploadUrl(req, secret, hash, ownerOf(team)) };
      },
    ),

    route(
      'POST /v2/templates/{id}/builds/{buildId}',
      { summary: "Start a build, from an SDK's steps or a Dockerfile's stages", body: StartBody, status: 202 },
      async ({ params, body, caller }) => {
        const visible = catalogOf(caller);
        const record = await findBuild(visible, params);
        visible.requireChangeable({ id: record.templateId, teamId: record.teamId });
        await builds.start(record, await workOf(body, visible, secret));
      },
    ),

    route(
      'GET /templates/{id}/builds/{buildId}/status',
      { summary: "Give a build's status, and its log from an offset", query: StatusQuery, answer: Progress },
      async ({ params, query: { logsOffset, limit, level }, caller }) => {
        const visible = catalogOf(caller);
        // The record first: once it says that the build has ended, the log is whole.
        const record = await findWatched(visible, params);
        const logEntries = level
          ? (await logOf(visible, record)).filter(atLeast(level)).slice(logsOffset, logsOffset + limit)
          : await logOf(visible, record, logsOffset, limit);
        const { templateId: templateID, status } = record;
        return { templateID, buildID: params.buildId, status, logs: [], logEntries, reason: reasonView(record) };
      },
    ),

    route(
      'GET /templates/{id}/builds/{buildId}/logs',
      { summary: "Give a build's log from a time", query: LogsQuery, answer: z.object({ logs: z.array(LogEntry) }) },
      async ({ params, query, caller }) => {
        const visible = catalogOf(caller);
        return { logs: pageOfLog(await logOf(visible, await findBuild(visible, params)), query) };
      },
    ),

    route(
      'POST /images/inspect',
      { summary: "Give an image's digest and configuration", body: InspectRequest, answer: InspectedImage },
      ({ body: { image, login }, caller }) =>
        images.inspect(catalogOf(caller), image, login && parse(RegistryCredentials, { type: 'registry', ...login })),
    ),
  ].flat();
}
