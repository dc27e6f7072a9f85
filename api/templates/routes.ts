import type { Request } from 'express';
import { z } from 'zod';
import { type BuildRecord, hasEnded } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { BASE_TEMPLATE, parseTemplateReference, type Template } from '../../domain/template.ts';
import { BASE_TEMPLATE_ID, isOfKind } from '../../store/catalog.ts';
import { type Call, type Route, route } from '../http/route.ts';
import { paged, Paging } from '../routes/paging.ts';
import type { Services } from '../services.ts';
import { deleteVersions, findTemplate, templateNotFound as notFound } from './find.ts';
import { BuildsQuery, FilteredBuildsQuery, UnpagedList, UpdateTemplate } from './schemas.ts';
import type { TeamCatalog } from './team-catalog.ts';
import { BuildView, buildView, Names, namesOf, shownBuild, TemplateView, templateView } from './views.ts';

const PARALLEL_READS = 25;

/** What E2B's clients start when they are given no template. */
const DEFAULT_TEMPLATES = [BASE_TEMPLATE, 'code-interpreter-v1'];

/**
 * AgentENV's CLI looks a name up to watch its first build. E2B's SDKs send the same request, and take a 200 to mean that
 * the template can be started. Only the name of the CLI's HTTP library tells the two apart.
 */
const isAgentEnvCli = (req: Request): boolean => req.get('user-agent')?.startsWith('ureq/') ?? false;

interface Found {
  id: string;
  template?: Template;
  /** Only its own team sees a template's builds. */
  latest?: BuildRecord;
}

function listedView(visible: TeamCatalog, { template: found, latest }: Omit<Found, 'id'>): TemplateView | undefined {
  const template = found?.tags.some(({ build }) => isOfKind(build, 'built')) ? found : undefined;
  const shown = shownBuild(template, latest);
  // A build that succeeded and has no template has lost its last tag.
  return shown && (template ?? shown.status !== 'ready') ? templateView(visible, template, shown) : undefined;
}

/** The catalog of templates: names and lists. */
export function templateRoutes({ catalog, catalogOf, builds, storage }: Services): Route[] {
  /** Also finds a name whose first build has not succeeded. */
  async function lookUp(visible: TeamCatalog, name: string): Promise<Found | undefined> {
    const template = await visible.find(name);
    const latestOf = (id: string): Promise<BuildRecord | undefined> => builds.latest(id, visible.teamId);
    if (template && visible.owns(template)) return { id: template.id, template, latest: await latestOf(template.id) };
    for (const id of [visible.localName(name), visible.idOf(name)].filter(isId)) {
      const latest = await latestOf(id);
      if (latest && !(template && latest.status === 'ready')) return { id, latest };
    }
    return template && { id: template.id, template };
  }

  async function findAny(visible: TeamCatalog, text: string): Promise<Found> {
    const reference = parseTemplateReference(text);
    const found = reference && (await lookUp(visible, reference.name));
    if (!found) throw notFound(text);
    return found;
  }

  async function listed(visible: TeamCatalog, id: string): Promise<TemplateView | undefined> {
    const [template, latest] = await Promise.all([catalog.get(id), builds.latest(id, visible.teamId)]);
    return listedView(visible, { template, latest });
  }

  async function list({
    query: { limit, nextToken },
    caller,
    res,
  }: Call<never, z.infer<typeof Paging>>): Promise<TemplateView[]> {
    const visible = catalogOf(caller);
    const page: { id: string; view: TemplateView }[] = [];
    let batch: string[] = [];
    const read = async (): Promise<void> => {
      const views = await Promise.all(batch.map(async (id) => ({ id, view: await listed(visible, id) })));
      page.push(...views.flatMap(({ id, view }) => (view ? { id, view } : [])));
      batch = [];
    };
    for await (const id of catalog.ids('built', { teamId: visible.teamId, after: nextToken })) {
      if (batch.push(id) >= Math.min(PARALLEL_READS, limit + 1 - page.length)) await read();
      if (page.length > limit) break;
    }
    await read();
    const views = page.slice(0, limit).map(({ view }) => view);
    return paged(res, views, page.length > limit ? page[limit - 1]?.id : undefined);
  }

  /** The newest first. A template that no build made, such as a snapshot, has the one that it shows. */
  async function buildsPage(
    visible: TeamCatalog,
    text: string,
    { limit, nextToken, statuses = [], tags = [] }: z.infer<typeof FilteredBuildsQuery>,
  ): Promise<{ view: TemplateView; records: BuildRecord[]; after?: string }> {
    const { id, template, latest } = await findAny(visible, text);
    const shown = shownBuild(template, latest);
    if (!shown) throw notFound(text);
    const view = templateView(visible, template, shown);
    const isWanted = (record: BuildRecord): boolean =>
      (statuses.length === 0 || statuses.includes(record.status)) &&
      (tags.length === 0 || tags.some((tag) => record.tags.includes(tag)));
    if (!latest) return { view, records: [shown].filter(isWanted) };
    const records: BuildRecord[] = [];
    let after: string | undefined;
    for await (const { record, position } of builds.records.of(id, nextToken)) {
      const settled = await builds.settled(record);
      if (!isWanted(settled)) continue;
      if (records.length === limit) return { view, records, after };
      records.push(settled);
      after = position;
    }
    return { view, records };
  }

  const answer = z.array(TemplateView);
  return [
    route('GET /v2/templates', { summary: 'List templates', query: Paging, answer, paged: true }, list),
    route(
      'GET /templates',
      { summary: 'List templates, in large pages', query: UnpagedList, answer, paged: true },
      list,
    ),

    route(
      'GET /default-templates',
      { summary: "List those of the SDKs' default templates that exist", answer },
      async ({ caller }) => {
        const visible = catalogOf(caller);
        const found = await Promise.all(DEFAULT_TEMPLATES.map((name) => lookUp(visible, name)));
        const views = found.flatMap((each) => (each && listedView(visible, each)) ?? []);
        return views.sort((a, b) => (a.templateID < b.templateID ? -1 : 1));
      },
    ),

    route(
      'GET /templates/aliases/{name}',
      { summary: 'Find a template by its name', answer: z.object({ templateID: z.string(), public: z.boolean() }) },
      async ({ params: { name }, caller, req }) => {
        const visible = catalogOf(caller);
        if (isAgentEnvCli(req) && !name.includes(':')) {
          const { id, template, latest } = await findAny(visible, name);
          if (template ?? latest?.status !== 'ready') return { templateID: id, public: template?.public ?? false };
        }
        const template = await findTemplate(visible, name);
        const reference = name.includes(':') ? parseTemplateReference(name) : undefined;
        if (reference && !(await visible.resolve(reference))) throw notFound(name);
        return { templateID: template.id, public: template.public };
      },
    ),

    route(
      'GET /templates/{id}',
      {
        summary: 'Describe a template and its builds',
        query: BuildsQuery,
        answer: TemplateView.extend({ builds: z.array(BuildView) }),
        paged: true,
      },
      async ({ params, query, caller, res }) => {
        const { view, records, after } = await buildsPage(catalogOf(caller), params.id, query);
        return paged(res, { ...view, builds: records.map(buildView) }, after);
      },
    ),

    route(
      'GET /templates/{id}/builds',
      { summary: "List a template's builds", query: FilteredBuildsQuery, answer: z.array(BuildView), paged: true },
      async ({ params, query, caller, res }) => {
        const { records, after } = await buildsPage(catalogOf(caller), params.id, query);
        return paged(res, records.map(buildView), after);
      },
    ),

    route(
      ['PATCH /v2/templates/{id}', 'PATCH /templates/{id}'],
      {
        summary: 'Mark a template as public, or not',
        audited: true,
        body: UpdateTemplate,
        answer: Names.pick({ names: true }),
      },
      async ({ params, body, caller }) => {
        const visible = catalogOf(caller);
        const template = await findTemplate(visible, params.id);
        visible.requireChangeable(template);
        if (body.public === false && template.id === BASE_TEMPLATE_ID && visible.isShared(template)) {
          throw new AenvError('invalid', `public: cannot be false, since every team starts from ${BASE_TEMPLATE}`);
        }
        if (typeof body.public === 'boolean') await catalog.setPublic(template, body.public);
        if (body.public) await storage.meter.addTemplate(template.id);
        return { names: namesOf(visible, template).names };
      },
    ),

    route(
      'DELETE /templates/{id}',
      { summary: 'Delete a template or a snapshot, or one tag of it', audited: true },
      async ({ params, caller }) => {
        const visible = catalogOf(caller);
        if (params.id.includes(':')) return deleteVersions(catalog, visible, params.id);
        const { id, template: found } = await findAny(visible, params.id);
        visible.requireChangeable(found ?? { id, teamId: visible.teamId });
        for await (const { record } of builds.records.of(id)) {
          if (!hasEnded(record)) await builds.cancel(record);
          await builds.records.unlist(record);
        }
        const template = await catalog.get(id);
        if (template) await catalog.delete(template);
      },
    ),
  ].flat();
}
