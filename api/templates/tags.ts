import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { derivedUuid } from '../../domain/ids.ts';
import { assignmentOf, DEFAULT_TAG, Fallback, type TagEntry } from '../../domain/template.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { findTemplate, tellFallback, templateNotFound } from './find.ts';
import { AssignmentsQuery, AssignTags, RemoveTags, TagGroupsQuery, TagQuery } from './schemas.ts';

const Assignment = z
  .object({
    assignmentId: z.uuid(),
    assignedAt: z.iso.datetime(),
    buildId: z.uuid(),
    buildCreatedAt: z.iso.datetime(),
    buildFinishedAt: z.iso.datetime(),
  })
  .meta({ id: 'TagAssignment' });
type Assignment = z.infer<typeof Assignment>;

const TagGroup = z.object({ tag: z.string(), assignments: z.array(Assignment), hasMore: z.boolean() });
const nextCursor = z.string().nullable();

/** The latest first. */
const historyOf = (entry: TagEntry): Assignment[] =>
  [assignmentOf(entry), ...(entry.earlier ?? [])].map((assignment) => ({
    assignmentId: derivedUuid(entry.tag, assignment.buildId, assignment.assignedAt),
    ...assignment,
  }));

/** A cursor is the sort key of the last item given, so a page goes on rightly whatever has changed since. */
function pageOf<T>(
  items: T[],
  keyOf: (item: T) => string,
  { descending, cursor, limit }: { descending: boolean; cursor?: string; limit: number },
): { page: T[]; nextCursor: string | null } {
  const compare = (a: string, b: string): number => (descending ? -1 : 1) * (Number(a > b) - Number(a < b));
  const rest = items
    .filter((item) => !cursor || compare(keyOf(item), cursor) > 0)
    .sort((a, b) => compare(keyOf(a), keyOf(b)));
  const last = rest[limit - 1];
  return { page: rest.slice(0, limit), nextCursor: last && rest.length > limit ? keyOf(last) : null };
}

/** A template's tags, and the builds that each has named. */
export const tagRoutes = ({ catalog, catalogOf }: Services): Route[] =>
  [
    route(
      'POST /templates/tags',
      {
        summary: 'Point tags at the build that target names',
        body: AssignTags,
        status: 201,
        answer: z.object({ buildID: z.uuid(), tags: z.array(z.string()) }),
      },
      async ({ body, caller, res }) => {
        const visible = catalogOf(caller);
        const { name, tag = DEFAULT_TAG } = body.target;
        const found = await visible.resolve({ name, tag });
        if (!found) throw templateNotFound(`${name}:${tag}`);
        const { template, build } = found;
        visible.requireChangeable(template);
        tellFallback(res, found);
        const tags = [...new Set(body.tags)];
        await catalog.publish({ templateId: template.id, teamId: template.teamId, name: template.name, tags, build });
        return { buildID: build.id, tags };
      },
    ),

    route(
      'DELETE /templates/tags',
      { summary: 'Remove tags', audited: true, body: RemoveTags },
      async ({ body: { name, tags }, caller }) => {
        if (name.tag !== undefined) throw new AenvError('invalid', 'name: must have no tag; list it in tags');
        const visible = catalogOf(caller);
        const template = await findTemplate(visible, name.name);
        visible.requireChangeable(template);
        for (const tag of tags) await catalog.delete(template, tag);
      },
    ),

    route(
      'GET /templates/{id}/tags',
      {
        summary: "List a template's tags",
        answer: z.array(
          z.object({ tag: z.string(), buildID: z.uuid(), createdAt: z.iso.datetime(), fallback: Fallback.optional() }),
        ),
      },
      async ({ params, caller }) =>
        (await findTemplate(catalogOf(caller), params.id)).tags.map((entry) => ({
          tag: entry.tag,
          buildID: entry.build.id,
          createdAt: assignmentOf(entry).assignedAt,
          fallback: entry.fallback,
        })),
    ),

    route(
      'GET /templates/{id}/tags/count',
      { summary: "Count a template's tags", answer: z.object({ total: z.int() }) },
      async ({ params, caller }) => ({ total: (await findTemplate(catalogOf(caller), params.id)).tags.length }),
    ),

    route(
      'GET /templates/{id}/tags/exists',
      {
        summary: 'Say whether a template has a tag',
        query: TagQuery,
        answer: z.object({ exists: z.boolean(), normalizedTag: z.string() }),
      },
      async ({ params, caller, query }) => {
        const { tags } = await findTemplate(catalogOf(caller), params.id);
        return { exists: tags.some(({ tag }) => tag === query.tag), normalizedTag: query.tag };
      },
    ),

    route(
      'GET /templates/{id}/tags/groups',
      {
        summary: "List a template's tags, each with the builds that it has named lately",
        query: TagGroupsQuery,
        answer: z.object({ tags: z.array(TagGroup), nextCursor }),
      },
      async ({ params, caller, query: { search = '', sort, tagsCursor, tagsLimit, assignmentLimit } }) => {
        const { tags } = await findTemplate(catalogOf(caller), params.id);
        const { page, nextCursor } = pageOf(
          tags.filter(({ tag }) => tag.includes(search)),
          (entry) => (sort.startsWith('name') ? entry.tag : `${assignmentOf(entry).assignedAt}|${entry.tag}`),
          { descending: sort.endsWith('desc'), cursor: tagsCursor, limit: tagsLimit },
        );
        const groups = page.map((entry) => {
          const all = historyOf(entry);
          return { tag: entry.tag, assignments: all.slice(0, assignmentLimit), hasMore: all.length > assignmentLimit };
        });
        return { tags: groups, nextCursor };
      },
    ),

    route(
      'GET /templates/{id}/tags/{tag}/assignments',
      {
        summary: 'List the builds that a tag has named, the latest first',
        query: AssignmentsQuery,
        answer: z.object({ data: z.array(Assignment), nextCursor }),
      },
      async ({ params, caller, query }) => {
        const { tags } = await findTemplate(catalogOf(caller), params.id);
        const { page, nextCursor } = pageOf(
          tags.filter(({ tag }) => tag === params.tag.toLowerCase()).flatMap(historyOf),
          ({ assignedAt, assignmentId }) => `${assignedAt}|${assignmentId}`,
          { descending: true, ...query },
        );
        return { data: page, nextCursor };
      },
    ),
  ].flat();
