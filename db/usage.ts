import { type Expression, type RawBuilder, sql } from 'kysely';
import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import { EndReason } from '../domain/sandbox.ts';
import { METADATA_GROUPING, type UsageRow } from '../domain/usage.ts';
import { slicesOf, UNSETTLED_MS } from './batches.ts';
import type { Database } from './database.ts';
import { nameHash, OPEN } from './runs.ts';
import { COLUMNS, CROSSES_MIDNIGHT, DAY_MS, hasDays, readDays, startOfDay } from './usage-days.ts';

const MAX_GROUPS = 100_000;
const HOUR_MS = 3_600_000;

export interface UsageQuery {
  /** A `Grouping`. */
  by: string;
  /** Absent for all teams. */
  teamId?: string;
  /** Inclusive, in milliseconds. */
  since: number;
  /** Exclusive. An open run counts until then, so it must not be in the future. */
  until: number;
}

export type Usage = Omit<UsageRow, 'team' | 'storedBytes'>;

type Table = 'runs' | 'usage_sandboxes' | 'usage_days';
type Figure = 'runs' | 'hours' | 'cpu' | 'memory' | EndReason;
/** Some of a table's rows: those that `where` chooses, from one time until before another. */
type Part = [from: number, to: number, where?: Expression<unknown>];

interface Group {
  team_id: string;
  value: string | null;
  template_name: string | null;
}

type Row = Group & Partial<Record<Figure, number | null>>;

function groupingOf(by: string, table: Table): Partial<Record<'value' | 'join', Expression<unknown>>> {
  if (by === 'team') return {};
  if (table === 'usage_days') return { value: sql`nullif(value, '')` };
  const column = COLUMNS[by];
  if (column !== undefined) return { value: sql.ref(column) };
  const [name, uid] = [nameHash(by.slice(METADATA_GROUPING.length)), sql.ref(`${table}.uid`)];
  return { value: sql`m.value`, join: sql`left join usage_metadata m on m.uid = ${uid} and m.name = ${name}` };
}

/** The `aggregates` of each group of the table's rows. */
function grouped(
  by: string,
  table: Table,
  { aggregates, where }: Record<'aggregates' | 'where', Expression<unknown>>,
): RawBuilder<Row> {
  const teamId = sql.ref(`${table}.team_id`);
  const { value, join = sql`` } = groupingOf(by, table);
  return sql`select ${teamId}, ${value ?? sql`null`} as value,
    ${by === 'template' ? sql`max(template_name)` : sql`null`} as template_name, ${aggregates}
    from ${sql.table(table)} ${join} where ${where} group by ${sql.join(value ? [teamId, value] : [teamId])}`;
}

export const noUsage = (teamID: string, group: string | null): Usage => ({
  teamID,
  group,
  runs: 0,
  sandboxHours: 0,
  cpuHours: 0,
  memoryGiBHours: 0,
  ended: {},
});

function groupOf(by: string, { value }: Group): string | null {
  if (by === 'team' || value === null) return null;
  return COLUMNS[by] ? value : z.string().parse(JSON.parse(value));
}

/** The figures of `runs` that took `ms`. */
function runFigures(runs: Expression<unknown>, ms: Expression<unknown>): RawBuilder<unknown> {
  // In floating point: a sum of whole numbers may pass what JavaScript holds exactly, and PostgreSQL's decimals are slow.
  const hours = (factor: RawBuilder<unknown>): RawBuilder<number> =>
    sql`sum(cast(${ms} as double precision) * ${factor}) / ${sql.lit(HOUR_MS)}`;
  return sql`${runs} as runs, ${hours(sql`1`)} as hours, ${hours(sql`cpus`)} as cpu,
    ${hours(sql`memory_mib`)} / 1024 as memory`;
}

const endFigures = (count: Expression<unknown>): RawBuilder<unknown> =>
  sql.join(
    EndReason.options.map(
      (reason) => sql`${count} filter (where end_reason = ${sql.lit(reason)}) as ${sql.id(reason)}`,
    ),
  );

/** The window's whole days before `today` come from their totals, and the rest from the rows themselves. */
function partsOf({ by, since, until }: UsageQuery, today: number): Record<Table, Part[]> {
  const [first, last] = [startOfDay(since + DAY_MS - 1), Math.min(startOfDay(until), today)];
  const hasTotals = hasDays(by) && first < last;
  const head: Part[] = hasTotals ? [[since, first]] : [];
  const rest = hasTotals ? last : since;
  const inDays = (where: Expression<unknown>): Part[] => (hasTotals ? [[first, last, where]] : []);
  const runs: Part[] = [...head, ...inDays(CROSSES_MIDNIGHT)];
  // A run that ended on a later day can reach into the window only across a midnight.
  const nextDay = startOfDay(until) + DAY_MS;
  if (nextDay <= today) runs.push([rest, nextDay], [nextDay, OPEN + 1, CROSSES_MIDNIGHT]);
  else runs.push([rest, OPEN + 1]);
  return { runs, usage_sandboxes: [...head, [rest, until]], usage_days: inDays(sql`kind = ${by}`) };
}

async function sumParts(database: Database, query: UsageQuery, parts: Record<Table, Part[]>): Promise<Usage[]> {
  const { by, teamId, since, until } = query;
  const groups = new Map<string, Usage>();
  function usageOf(row: Group): Usage {
    const key = JSON.stringify([row.team_id, row.value]);
    const usage = groups.get(key) ?? noUsage(row.team_id, groupOf(by, row));
    if (by === 'template') usage.templateName ??= row.template_name ?? undefined;
    if (groups.set(key, usage).size <= MAX_GROUPS) return usage;
    throw new AenvError('invalid', `by: makes more than ${MAX_GROUPS} rows; ask for a shorter time.`);
  }

  function add(row: Row): void {
    const usage = usageOf(row);
    usage.runs += row.runs ?? 0;
    usage.sandboxHours += row.hours ?? 0;
    usage.cpuHours += row.cpu ?? 0;
    usage.memoryGiBHours += row.memory ?? 0;
    for (const reason of EndReason.options) {
      if (row[reason]) usage.ended[reason] = (usage.ended[reason] ?? 0) + row[reason];
    }
  }

  /** `counts` chooses among the parts' rows by what no index has. */
  async function addUp(table: Table, aggregates: Expression<unknown>, counts = sql`true`): Promise<void> {
    const ofTeam = teamId === undefined ? sql`true` : sql`${sql.ref(`${table}.team_id`)} = ${teamId}`;
    const time = table === 'usage_days' ? 'day' : 'ended_at';
    for (const [from, to, chosen = sql`true`] of parts[table]) {
      for await (const slice of slicesOf(database, { table, time, where: sql`${ofTeam} and ${chosen}`, from, to })) {
        const sums = grouped(by, table, { aggregates, where: sql`${slice} and ${counts}` });
        (await database.run((db) => sums.execute(db))).rows.forEach(add);
      }
    }
  }

  const ms = sql`((case when runs.ended_at < ${until} then runs.ended_at else ${until} end)
    - (case when started_at > ${since} then started_at else ${since} end))`;
  const totals = sql`${runFigures(sql`sum(count) filter (where end_reason = '')`, sql`ms`)}, ${endFigures(sql`sum(count)`)}`;
  await Promise.all([
    addUp('runs', runFigures(sql`count(*)`, ms), sql`${ms} > 0`),
    addUp('usage_sandboxes', endFigures(sql`count(*)`)),
    addUp('usage_days', totals),
  ]);
  return [...groups.values()];
}

/** A row for each group of each team that ran a sandbox in the window, or saw one end. */
export function sumUsage(database: Database, query: UsageQuery): Promise<Usage[]> {
  const today = startOfDay(Date.now() - UNSETTLED_MS);
  return readDays(database, startOfDay(query.since), today, () => sumParts(database, query, partsOf(query, today)));
}
