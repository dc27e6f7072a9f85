// Each day's totals of usage, so that a report of a month does not read every run.
// Triggers note each change to a run or an end in `usage_changes`, so no write waits for another at a shared total.
import { randomUUID } from 'node:crypto';
import { sql } from 'kysely';
import { AenvError } from '../domain/errors.ts';
import { slicesOf } from './batches.ts';
import type { Database } from './database.ts';
import { getMeta, setMeta } from './meta.ts';
import type { UsageChangeTable, UsageDayTable } from './tables.ts';

export const DAY_MS = 86_400_000;
const WRITTEN_AT_ONCE = 1_000;
const READ_ATTEMPTS = 3;
/** In `meta`. It changes with the totals. */
const VERSION = 'usage-days';

/** The totals lack such a run, since a window may have only a part of it. An index has these, by this very condition. */
export const CROSSES_MIDNIGHT = sql`runs.started_at / ${sql.lit(DAY_MS)} <> runs.ended_at / ${sql.lit(DAY_MS)}`;

/** The groupings that divide a team by a column. */
export const COLUMNS: Partial<Record<string, 'key_name' | 'template_id'>> = {
  key: 'key_name',
  template: 'template_id',
};

/** Metadata has no totals: its values may be as many as the sandboxes. */
const KINDS = ['team', ...Object.keys(COLUMNS)];

export const hasDays = (by: string): boolean => KINDS.includes(by);

export const startOfDay = (time: number): number => Math.floor(time / DAY_MS) * DAY_MS;

const KEY = ['kind', 'day', 'team_id', 'value', 'end_reason', 'cpus', 'memory_mib'] as const;

function totalsOf(changes: UsageChangeTable[]): UsageDayTable[] {
  const totals = new Map<string, UsageDayTable>();
  for (const change of changes) {
    const { at, team_id, template_name, end_reason, cpus, memory_mib, count, ms } = change;
    for (const kind of KINDS) {
      const column = COLUMNS[kind];
      const value = (column && change[column]) ?? '';
      const group = { kind, day: startOfDay(at), team_id, value, end_reason, cpus, memory_mib };
      const key = KEY.map((name) => group[name]).join('\0');
      const total = totals.get(key) ?? { ...group, template_name: null, count: 0, ms: 0 };
      if (kind === 'template') total.template_name ??= template_name;
      total.count += count;
      total.ms += ms;
      totals.set(key, total);
    }
  }
  return [...totals.values()];
}

async function hasChanges(database: Database, from: number, to: number, where = sql<boolean>`true`): Promise<boolean> {
  const row = await database.run((db) =>
    db
      .selectFrom('usage_changes')
      .select('at')
      .where('at', '>=', from)
      .where('at', '<', to)
      .where(where)
      .limit(1)
      .executeTakeFirst(),
  );
  return row !== undefined;
}

/** Moves the changes between those times into the totals. */
export async function updateUsageDays(database: Database, from = 0, to = Number.MAX_SAFE_INTEGER): Promise<void> {
  if (!(await hasChanges(database, from, to))) return;
  const table = 'usage_changes';
  for await (const slice of slicesOf(database, { table, time: 'at', where: sql`true`, from, to })) {
    await database.transaction(async (db) => {
      // First, so that API servers take turns and cannot deadlock.
      await setMeta(db, VERSION, randomUUID());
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

/**
 * Updates the totals of those days, and then reads. A late event can move a run between two of `read`'s statements, which
 * would then count it twice or not at all, so it is repeated after one.
 */
export async function readDays<T>(database: Database, from: number, to: number, read: () => Promise<T>): Promise<T> {
  if (from >= to) return read();
  const version = (): Promise<string | undefined> => database.run((db) => getMeta(db, VERSION));
  for (let attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
    await updateUsageDays(database, from, to);
    const [before, result] = [await version(), await read()];
    if (!(await hasChanges(database, from, to, sql`cause <> 'delete'`)) && (await version()) === before) return result;
  }
  throw new AenvError('unavailable', 'The usage of past days is still being recorded; try again shortly.');
}
