// Each day's totals of usage, so that a report of a month does not read every run.
// Triggers note each change to a run or an end in `usage_changes`, so no write waits for another at a shared total.
import { sql } from 'kysely';
import { slicesOf } from './batches.ts';
import type { Database } from './database.ts';
import { setMeta } from './meta.ts';
import type { UsageChangeTable, UsageDayTable } from './tables.ts';

export const DAY_MS = 86_400_000;
const WRITTEN_AT_ONCE = 1_000;

/** The totals lack such a run, since a window may have only a part of it. An index has these, by this very condition. */
export const CROSSES_MIDNIGHT = sql`runs.started_at / ${sql.lit(DAY_MS)} <> runs.ended_at / ${sql.lit(DAY_MS)}`;

/** Metadata has no totals: its values may be as many as the sandboxes. */
const GROUPINGS: Record<string, (change: UsageChangeTable) => string> = {
  team: () => '',
  key: ({ key_name }) => key_name ?? '',
  template: ({ template_id }) => template_id,
};

export const hasDays = (by: string): boolean => Object.hasOwn(GROUPINGS, by);

export const startOfDay = (time: number): number => Math.floor(time / DAY_MS) * DAY_MS;

const KEY = ['kind', 'day', 'team_id', 'value', 'end_reason', 'cpus', 'memory_mib'] as const;

function totalsOf(changes: UsageChangeTable[]): UsageDayTable[] {
  const totals = new Map<string, UsageDayTable>();
  for (const change of changes) {
    const { at, team_id, template_name, end_reason, cpus, memory_mib, count, ms } = change;
    for (const [kind, valueOf] of Object.entries(GROUPINGS)) {
      const group = { kind, day: startOfDay(at), team_id, value: valueOf(change), end_reason, cpus, memory_mib };
      const key = KEY.map((column) => group[column]).join('\0');
      const total = totals.get(key) ?? { ...group, template_name: null, count: 0, ms: 0 };
      if (kind === 'template') total.template_name ??= template_name;
      total.count += count;
      total.ms += ms;
      totals.set(key, total);
    }
  }
  return [...totals.values()];
}

/** Moves the changes of the times `before` that into the totals. */
export async function updateUsageDays(database: Database, before = Number.MAX_SAFE_INTEGER): Promise<void> {
  const table = 'usage_changes';
  const first = await database.run((db) =>
    db.selectFrom(table).select('at').where('at', '<', before).orderBy('at').limit(1).executeTakeFirst(),
  );
  if (!first) return;
  for await (const slice of slicesOf(database, { table, time: 'at', where: sql`true`, from: first.at, to: before })) {
    await database.transaction(async (db) => {
      // API servers take turns, or they could deadlock.
      await setMeta(db, 'usage-days', new Date().toISOString());
      const totals = totalsOf(await db.deleteFrom(table).where(slice).returningAll().execute());
      while (totals.length > 0) {
        await db
          .insertInto('usage_days')
          .values(totals.splice(0, WRITTEN_AT_ONCE))
          .onConflict((conflict) =>
            conflict.columns(KEY).doUpdateSet({
              template_name: sql`coalesce(usage_days.template_name, excluded.template_name)`,
              count: sql`usage_days.count + excluded.count`,
              ms: sql`usage_days.ms + excluded.ms`,
            }),
          )
          .execute();
      }
      await sql`delete from usage_days where count = 0 and ms = 0`.execute(db);
    });
  }
}
