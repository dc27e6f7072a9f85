import { type RequestHandler, Router } from 'express';
import type { z } from 'zod';
import { type BuildRecord, hasEnded } from '../../domain/build.ts';
import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { DEFAULT_TAG, parseTemplateReference, type Template } from '../../domain/template.ts';
import { isOfKind, templateIdOf } from '../../store/catalog.ts';
import { parse } from '../errors.ts';
import { Paging, sendPage } from '../routes/paging.ts';
import type { Services } from '../services.ts';
import { AssignTags, BuildsQuery, RemoveTags, UnpagedList, UpdateTemplate } from './schemas.ts';
import { buildView, namesOf, shownBuild, templateView } from './views.ts';

const PARALLEL_READS = 25;

const notFound = (text: string): AenvError => new AenvError('not-found', `Template '${text}' was not found.`);

/** The catalog of templates: names, tags and lists. */
export function templateRoutes({ catalog, builds }: Services): Router {
  async function latestBuild(templateId: string): Promise<BuildRecord | undefined> {
    for await (const { record } of builds.records.of(templateId)) return builds.settled(record);
    return undefined;
  }

  async function findTemplate(text: string): Promise<Template> {
    const reference = parseTemplateReference(text);
    const template = reference && (await catalog.find(reference.name));
    if (!template) throw notFound(text);
    return template;
  }

  /** Also finds a name whose first build has not succeeded. */
  async function findAny(text: string): Promise<{ id: string; template?: Template; latest?: BuildRecord }> {
    const name = parseTemplateReference(text)?.name;
    if (name === undefined) throw notFound(text);
    const template = await catalog.find(name);
    for (const id of template ? [template.id] : [...(isId(name) ? [name] : []), templateIdOf(name)]) {
      const latest = await latestBuild(id);
      if (template ?? latest) return { id, template, latest };
    }
    throw notFound(text);
  }

  async function listed(id: string): Promise<object | undefined> {
    const [found, latest] = await Promise.all([catalog.get(id), latestBuild(id)]);
    const template = found?.tags.some(({ build }) => isOfKind(build, 'built')) ? found : undefined;
    const shown = shownBuild(template, latest);
    // A build that succeeded and has no template has lost its last tag.
    return shown && (template ?? shown.status !== 'ready') ? templateView(template, shown) : undefined;
  }

  const list =
    (schema: z.ZodType<z.infer<typeof Paging>>): RequestHandler =>
    async (req, res) => {
      const { limit, nextToken } = parse(schema, req.query);
      const page: { id: string; view: object }[] = [];
      let batch: string[] = [];
      const read = async (): Promise<void> => {
        const views = await Promise.all(batch.map(async (id) => ({ id, view: await listed(id) })));
        page.push(...views.flatMap(({ id, view }) => (view ? { id, view } : [])));
        batch = [];
      };
      for await (const id of catalog.ids('built', nextToken)) {
        if (batch.push(id) >= Math.min(PARALLEL_READS, limit + 1 - page.length)) await read();
        if (page.length > limit) break;
      }
      await read();
      const views = page.slice(0, limit).map(({ view }) => view);
      sendPage(res, views, page.length > limit ? page[limit - 1]?.id : undefined);
    };

  async function buildsPage(id: string, query: unknown): Promise<{ records: BuildRecord[]; after?: string }> {
    const { limit, nextToken } = parse(BuildsQuery, query);
    const records: BuildRecord[] = [];
    let after: string | undefined;
    for await (const { record, position } of builds.records.of(id, nextToken)) {
      if (records.length === limit) return { records, after };
      records.push(await builds.settled(record));
      after = position;
    }
    return { records };
  }

  return Router()
    .get('/templates', list(UnpagedList))
    .get('/v2/templates', list(Paging))
    .get('/templates/aliases/:name', async (req, res) => {
      const { name } = req.params;
      const template = await findTemplate(name);
      const reference = name.includes(':') ? parseTemplateReference(name) : undefined;
      if (reference && !(await catalog.resolve(reference))) throw notFound(name);
      res.json({ templateID: template.id, public: template.public });
    })
    .post('/templates/tags', async (req, res) => {
      const { target, tags } = parse(AssignTags, req.body);
      const { name, tag = DEFAULT_TAG } = target;
      const found = await catalog.resolve({ name, tag });
      if (!found) throw notFound(`${name}:${tag}`);
      const unique = [...new Set(tags)];
      await catalog.publish({
        templateId: found.template.id,
        name: found.template.name,
        tags: unique,
        build: found.build,
      });
      res.status(201).json({ buildID: found.build.id, tags: unique });
    })
    .delete('/templates/tags', async (req, res) => {
      const { name: reference, tags } = parse(RemoveTags, req.body);
      if (reference.tag !== undefined) throw new AenvError('invalid', 'name: must have no tag; list it in tags');
      const template = await findTemplate(reference.name);
      for (const tag of tags) await catalog.delete(template, tag);
      res.sendStatus(204);
    })
    .get('/templates/:reference/tags', async (req, res) => {
      const { tags } = await findTemplate(req.params.reference);
      res.json(tags.map(({ tag, build }) => ({ tag, buildID: build.id, createdAt: build.createdAt })));
    })
    .get('/templates/:reference', async (req, res) => {
      const { id, template, latest } = await findAny(req.params.reference);
      const shown = shownBuild(template, latest);
      if (!shown) throw notFound(req.params.reference);
      const { records, after } = await buildsPage(id, req.query);
      if (after !== undefined) res.set('X-Next-Token', after);
      res.json({ ...templateView(template, shown), builds: (latest ? records : [shown]).map(buildView) });
    })
    .patch('{/v2}/templates/:reference', async (req, res) => {
      const body = parse(UpdateTemplate, req.body);
      const template = await findTemplate(req.params.reference);
      await catalog.setPublic(template, body.public ?? template.public);
      res.json({ names: namesOf(template.name).names });
    })
    .delete('/templates/:reference', async (req, res, next) => {
      // Removing one tag is the same for a template as for a snapshot.
      if (req.params.reference.includes(':')) return next();
      const { id } = await findAny(req.params.reference);
      for await (const { record } of builds.records.of(id)) {
        if (!hasEnded(record)) await builds.cancel(record);
        await builds.records.unlist(record);
      }
      const template = await catalog.get(id);
      if (template) await catalog.delete(template);
      res.sendStatus(204);
    });
}
