import { type Expression, type RawBuilder, sql, type SqlBool } from 'kysely';
import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import { EndReason } from '../domain/sandbox.ts';
import { METADATA_GROUPING, type UsageRow } from '../domain/usage.ts';
import { slicesOf } from './batches.ts';
import type { Database } from './database.ts';
import { nameHash, OPEN } from './runs.ts';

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

type Table = 'runs' | 'usage_sandboxes';

interface Group {
  team_id: string;
  value: string | null;
  template_name: string | null;
}

const COLUMNS: Partial<Record<string, string>> = {
  key: 'usage_sandboxes.key_name',
  template: 'usage_sandboxes.template_id',
};

/** A join takes longer than the sums, so there is only the one that the grouping needs. */
function groupingOf(by: string, table: Table): Partial<Record<'value' | 'join', Expression<unknown>>> {
  if (by === 'team') return {};
  const [column, uid] = [COLUMNS[by], sql.ref(`${table}.uid`)];
  if (column === undefined) {
    const name = nameHash(by.slice(METADATA_GROUPING.length));
    return { value: sql`m.value`, join: sql`left join usage_metadata m on m.uid = ${uid} and m.name = ${name}` };
  }
  const join = table === 'runs' ? sql`join usage_sandboxes on usage_sandboxes.uid = ${uid}` : undefined;
  return { value: sql.ref(column), join };
}

/** The `aggregates` of each group of the table's rows. */
function grouped<Row>(
  by: string,
  table: Table,
  { aggregates, where }: Record<'aggregates' | 'where', Expression<unknown>>,
): RawBuilder<Row & Group> {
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

/** A row for each group of each team that ran a sandbox in the window, or saw one end. */
export async function sumUsage(database: Database, { by, teamId, since, until }: UsageQuery): Promise<Usage[]> {
  const groups = new Map<string, Usage>();
  function usageOf(row: Group): Usage {
    const key = JSON.stringify([row.team_id, row.value]);
    const usage = groups.get(key) ?? noUsage(row.team_id, groupOf(by, row));
    if (by === 'template') usage.templateName ??= row.template_name ?? undefined;
    if (groups.set(key, usage).size <= MAX_GROUPS) return usage;
    throw new AenvError('invalid', `by: makes more than ${MAX_GROUPS} rows; ask for a shorter time.`);
  }
  function endedBefore(table: Table, to: number): AsyncGenerator<Expression<SqlBool>> {
    const where = teamId === undefined ? sql<SqlBool>`true` : sql<SqlBool>`${sql.ref(`${table}.team_id`)} = ${teamId}`;
    return slicesOf(database, { table, time: 'ended_at', where, from: since, to });
  }

  const ms = sql`((case when runs.ended_at < ${until} then runs.ended_at else ${until} end)
    - (case when started_at > ${since} then started_at else ${since} end))`;
  // In floating point: a sum of whole numbers may pass what JavaScript holds exactly, and PostgreSQL's decimals are slow.
  const hours = (factor: RawBuilder<unknown>): RawBuilder<number> =>
    sql`sum(cast(${ms} as double precision) * ${factor}) / ${sql.lit(HOUR_MS)}`;

  async function addRuns(): Promise<void> {
    const table = 'runs';
    const aggregates = sql`count(*) as runs, ${hours(sql`1`)} as hours, ${hours(sql`cpus`)} as cpu,
      ${hours(sql`memory_mib`)} / 1024 as memory`;
    for await (const slice of endedBefore(table, OPEN + 1)) {
      const where = sql`${slice} and ${ms} > 0`;
      const query = grouped<Record<'runs' | 'hours' | 'cpu' | 'memory', number>>(by, table, { aggregates, where });
      for (const row of (await database.run((db) => query.execute(db))).rows) {
        const usage = usageOf(row);
        usage.runs += row.runs;
        usage.sandboxHours += row.hours;
        usage.cpuHours += row.cpu;
        usage.memoryGiBHours += row.memory;
      }
    }
  }

  async function addEnds(): Promise<void> {
    const table = 'usage_sandboxes';
    const aggregates = sql.join(
      EndReason.options.map(
        (reason) => sql`count(*) filter (where end_reason = ${sql.lit(reason)}) as ${sql.id(reason)}`,
      ),
    );
    for await (const where of endedBefore(table, until)) {
      const query = grouped<Record<EndReason, number>>(by, table, { aggregates, where });
      for (const row of (await database.run((db) => query.execute(db))).rows) {
        const { ended } = usageOf(row);
        for (const reason of EndReason.options) if (row[reason] > 0) ended[reason] = (ended[reason] ?? 0) + row[reason];
      }
    }
  }

  await Promise.all([addRuns(), addEnds()]);
  return [...groups.values()];
}
