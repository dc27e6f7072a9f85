// The queries behind lists of sandboxes. Neither engine's planner can be relied on to begin with a filter's rarest
// part, since SQLite has no statistics and PostgreSQL none of a new run's metadata. So this module chooses.
import { type Kysely, type RawBuilder, sql } from 'kysely';
import { metadataHashes } from '../domain/metadata.ts';
import { CLIENT_STATE, ClientState, type EndReason, SandboxState } from '../domain/sandbox.ts';
import type { SandboxTable, Tables } from './tables.ts';

/** The rarest of so many pairs may lead. */
const LEADING_PAIRS = 4;
/** The parts of a filter are counted up to each of these in turn, until one has fewer rows. */
const COUNTED_ROWS = [500, 20_000];

/** A place in the order of sandboxes. */
export interface Cursor {
  time: number;
  id: string;
}

export interface ListFilter {
  /** Absent for all teams. */
  teamId?: string;
  states: ClientState[];
  /** Adds the sandboxes that ended in that time, which is inclusive and in milliseconds. */
  ended?: { from: number; to?: number; reasons?: EndReason[] };
  /** Any of these. */
  templateIds?: string[];
  ancestorId?: string;
  metadata: Record<string, string>;
  /** Both are inclusive, and in milliseconds. */
  startedAfter?: number;
  startedBefore?: number;
}

export interface ListQuery extends ListFilter {
  order: 'asc' | 'desc';
  /** Absent for all of them. */
  limit?: number;
  after?: Cursor;
}

type Sql = RawBuilder<unknown>;
type ListedRow = Pick<SandboxTable, 'id' | 'started_at' | 'ended_at' | 'facts' | 'status'>;

/** What leads a query: a pair of metadata, or ranges of the sandboxes' own indexes that do not overlap. */
interface Lead {
  pair?: string;
  ranges: Sql[];
  /** Its index is not in the list's order, so it is worth taking only if it is rare. */
  unordered?: true;
}

/** Hashed, because PostgreSQL indexes no long text, and stores no NUL. 128 bits never collide. */
export const pairsOf = (metadata: Record<string, string>): string[] => metadataHashes(metadata, 32);

const OPEN = sql`s.ended_at is null`;
const ENDED = sql`s.ended_at is not null`;

const allOf = (conditions: (Sql | false | undefined)[]): Sql =>
  sql.join([sql`true`, ...conditions.filter((each) => each !== false && each !== undefined)], sql` and `);
const unionOf = (selects: Sql[]): Sql => sql.join(selects, sql` union all `);

const statesOf = ({ states }: ListFilter): SandboxState[] =>
  SandboxState.options.filter((state) => states.some((name) => name === CLIENT_STATE[state]));

const endedIn = ({ from, to = Number.MAX_SAFE_INTEGER }: NonNullable<ListFilter['ended']>): Sql =>
  sql`${ENDED} and s.ended_at between ${from} and ${to}`;

/** In the order of preference among those that are equally common. */
function leadsOf(filter: ListFilter): Lead[] {
  const { teamId, ended, templateIds = [], ancestorId } = filter;
  if (ancestorId !== undefined) return [{ ranges: [sql`s.ancestor_id = ${ancestorId}`] }];
  const states = statesOf(filter);
  const halves = [...(states.length > 0 ? [OPEN] : []), ...(ended ? [ENDED] : [])];
  const isAnyOpen = ClientState.options.every((state) => filter.states.includes(state));
  const kinds = [
    ...(isAnyOpen ? [OPEN] : states.map((state) => sql`${OPEN} and s.state = ${state}`)),
    ...(ended?.reasons ? [...new Set(ended.reasons)].map((reason) => sql`${ENDED} and s.end_reason = ${reason}`) : []),
    ...(ended && !ended.reasons ? [ENDED] : []),
  ];
  const pairs = pairsOf(filter.metadata).slice(0, LEADING_PAIRS);
  const ofTemplates = halves.map((half) => sql`${half} and s.template_id in (${sql.join(templateIds)})`);
  return [
    ...pairs.map((pair) => ({ pair, ranges: [sql`m.pair = ${pair}`] })),
    ...(templateIds.length === 1 ? [{ ranges: ofTemplates }] : []),
    { ranges: kinds.map((kind) => allOf([kind, teamId !== undefined && sql`s.team_id = ${teamId}`])) },
    ...(ended && states.length === 0 ? [{ ranges: [endedIn(ended)], unordered: true as const }] : []),
    ...(templateIds.length > 1 ? [{ ranges: ofTemplates, unordered: true as const }] : []),
  ];
}

async function rarestLead(db: Kysely<Tables>, filter: ListFilter): Promise<Lead | undefined> {
  let leads = leadsOf(filter).filter(({ ranges }) => ranges.length > 0);
  for (const most of COUNTED_ROWS) {
    if (leads.length < 2) break;
    const counts = leads.map(({ pair, ranges }, at) => {
      const table = pair === undefined ? sql`sandboxes s` : sql`sandbox_metadata m`;
      const rows = unionOf(ranges.map((range) => sql`select 1 from ${table} where ${range}`));
      return sql`select ${sql.lit(at)} as lead, count(*) as found from (${rows} limit ${sql.lit(most)}) as few`;
    });
    const { rows } = await sql<{ lead: number; found: number }>`${unionOf(counts)} order by found, lead`.execute(db);
    if (rows[0] && rows[0].found < most) return leads[rows[0].lead];
    leads = leads.filter(({ unordered }) => !unordered);
  }
  return leads[0];
}

/** The whole filter, in a form for which no index is used, and which PostgreSQL expects half of all rows to pass. */
function checksOf(filter: ListFilter, lead: Lead): Sql {
  const { teamId, ended, templateIds } = filter;
  const states = statesOf(filter);
  const kinds = [
    states.length > 0 ? sql`${OPEN} and s.state in (${sql.join(states)})` : sql`false`,
    ended ? allOf([endedIn(ended), ended.reasons && sql`s.end_reason in (${sql.join(ended.reasons)})`]) : sql`false`,
  ];
  const pairs = pairsOf(filter.metadata).filter((pair) => pair !== lead.pair);
  return sql`case when ${allOf([
    // An id may have been given out again, and the earlier sandbox's metadata is still there.
    lead.pair !== undefined && sql`s.started_at = m.started_at`,
    sql`(${sql.join(kinds, sql` or `)})`,
    teamId !== undefined && sql`s.team_id = ${teamId}`,
    templateIds && sql`s.template_id in (${sql.join(templateIds)})`,
    pairs.length > 0 &&
      sql`(select count(*) from sandbox_metadata o where o.sandbox_id = s.id and o.started_at = s.started_at
        and o.pair in (${sql.join(pairs)})) = ${sql.lit(pairs.length)}`,
  ])} then true else false end`;
}

/** For each range of the lead, a query's text from its tables to its conditions. `time` and `id` give their order. */
function sourcesOf(filter: ListFilter & Partial<ListQuery>, lead: Lead): { sources: Sql[]; time: Sql; id: Sql } {
  const { startedAfter, startedBefore, after, order } = filter;
  const isOwn = lead.pair === undefined;
  // A sum keeps the planner from an index that is in order, but not the lead's.
  const ownTime = lead.unordered ? sql`(s.started_at + 0)` : sql`s.started_at`;
  const [time, id] = isOwn ? [ownTime, sql`s.id`] : [sql`m.started_at`, sql`m.sandbox_id`];
  // SQLite takes the tables of a cross join in their order.
  const tables = isOwn ? sql`sandboxes s` : sql`sandbox_metadata m cross join sandboxes s`;
  const conditions = allOf([
    !isOwn && sql`s.id = m.sandbox_id`,
    startedAfter !== undefined && sql`${time} >= ${startedAfter}`,
    startedBefore !== undefined && sql`${time} <= ${startedBefore}`,
    after && sql`(${time}, ${id}) ${order === 'asc' ? sql`>` : sql`<`} (${after.time}, ${after.id})`,
    checksOf(filter, lead),
  ]);
  return { sources: lead.ranges.map((range) => sql`from ${tables} where ${range} and ${conditions}`), time, id };
}

/** With a limit, one row more, which shows that another page follows. */
export async function listRows(db: Kysely<Tables>, query: ListQuery): Promise<ListedRow[]> {
  const lead = await rarestLead(db, query);
  if (!lead) return [];
  const { sources, time, id } = sourcesOf(query, lead);
  const order = query.order === 'asc' ? sql`asc` : sql`desc`;
  const limit = query.limit === undefined ? sql`` : sql`limit ${query.limit + 1}`;
  const pages = sources.map(
    (source) => sql`select * from (select s.id, s.started_at, s.ended_at, s.facts, s.status ${source}
      order by ${time} ${order}, ${id} ${order} ${limit}) as page`,
  );
  return (await sql<ListedRow>`${unionOf(pages)} order by started_at ${order}, id ${order} ${limit}`.execute(db)).rows;
}

export async function countRows(db: Kysely<Tables>, filter: ListFilter): Promise<number> {
  const lead = await rarestLead(db, filter);
  if (!lead) return 0;
  const counts = sourcesOf(filter, lead).sources.map((source) => sql`select count(*) as found ${source}`);
  const { rows } = await sql<{ found: number }>`${unionOf(counts)}`.execute(db);
  return rows.reduce((sum, { found }) => sum + found, 0);
}
