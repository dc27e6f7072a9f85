import { type Expression, type RawBuilder, sql, type SqlBool } from 'kysely';
import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import type { EndReason } from '../domain/sandbox.ts';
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

interface Group {
  team_id: string;
  value: string | null;
  template_name: string | null;
}

const COLUMNS: Partial<Record<string, string>> = {
  team: 'usage_sandboxes.team_id',
  key: 'usage_sandboxes.key_name',
  template: 'usage_sandboxes.template_id',
};

/** The `aggregates` of each group, and of each end reason if asked. `from` has `usage_sandboxes`. */
function grouped<Row>(
  by: string,
  { aggregates, from, where }: Record<'aggregates' | 'from' | 'where', Expression<unknown>>,
  byReason = false,
): RawBuilder<Row & Group> {
  const value = sql.ref(COLUMNS[by] ?? 'm.value');
  const name = nameHash(by.slice(METADATA_GROUPING.length));
  const metadata = sql`left join usage_metadata m on m.uid = usage_sandboxes.uid and m.name = ${name}`;
  return sql`select usage_sandboxes.team_id, ${value} as value, max(template_name) as template_name, ${aggregates}
    from ${from} ${COLUMNS[by] ? sql`` : metadata} where ${where} group by 1, 2 ${byReason ? sql`, end_reason` : sql``}`;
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
  const ofTeam = (table: string): Expression<SqlBool> =>
    teamId === undefined ? sql`true` : sql`${sql.ref(`${table}.team_id`)} = ${teamId}`;

  const ms = sql`((case when runs.ended_at < ${until} then runs.ended_at else ${until} end)
    - (case when started_at > ${since} then started_at else ${since} end))`;
  // As a fraction, since a sum of whole numbers may pass what JavaScript holds exactly.
  const hours = (factor: RawBuilder<unknown>): RawBuilder<number> => sql`sum(${ms} * ${factor}) / ${sql.lit(HOUR_MS)}`;
  const runs = { table: 'runs', time: 'ended_at', where: ofTeam('runs'), from: since, to: OPEN + 1 } as const;
  for await (const slice of slicesOf(database, runs)) {
    const query = grouped<Record<'runs' | 'hours' | 'cpu' | 'memory', number>>(by, {
      aggregates: sql`count(*) as runs, ${hours(sql`1.0`)} as hours, ${hours(sql`1.0 * cpus`)} as cpu,
        ${hours(sql`memory_mib / 1024.0`)} as memory`,
      from: sql`runs join usage_sandboxes on usage_sandboxes.uid = runs.uid`,
      where: sql`${slice} and ${ms} > 0`,
    });
    for (const row of (await database.run((db) => query.execute(db))).rows) {
      const usage = usageOf(row);
      usage.runs += row.runs;
      usage.sandboxHours += row.hours;
      usage.cpuHours += row.cpu;
      usage.memoryGiBHours += row.memory;
    }
  }

  const table = 'usage_sandboxes';
  for await (const where of slicesOf(database, {
    table,
    time: 'ended_at',
    where: ofTeam(table),
    from: since,
    to: until,
  })) {
    const query = grouped<{ end_reason: EndReason; count: number }>(
      by,
      {
        aggregates: sql`end_reason, count(*) as count`,
        from: sql.table(table),
        where,
      },
      true,
    );
    for (const row of (await database.run((db) => query.execute(db))).rows) {
      const { ended } = usageOf(row);
      ended[row.end_reason] = (ended[row.end_reason] ?? 0) + row.count;
    }
  }
  return [...groups.values()];
}
