// Figures over time. Each is written once for every range, so that no read adds up more than its own steps.
import { RANGES, type StatsRange } from '../domain/stats.ts';
import type { Database } from './database.ts';
import type { StatTable } from './tables.ts';

const WRITTEN_AT_ONCE = 1_000;

export interface Figure {
  /** Whose figure it is. */
  scope: string;
  name: string;
  /** In milliseconds since 1970. */
  at: number;
  value: number;
}

/** The figures of one step, by name. */
export type StepFigures = Map<string, number>;

/** When each step of the range begins, in seconds since 1970. The last one is under way. */
export function timesOf(range: StatsRange, now: number): number[] {
  const { stepSeconds, steps } = RANGES[range];
  const last = Math.floor(now / 1000 / stepSeconds);
  return Array.from({ length: steps }, (_, at) => (last - steps + 1 + at) * stepSeconds);
}

/** A step keeps the sum of its figures, or their peak. Each is written whole or not at all. */
export async function addFigures(database: Database, figures: Figure[], keep: 'sum' | 'peak'): Promise<void> {
  const merged = new Map<string, StatTable>();
  for (const { scope, name, at, value } of figures) {
    for (const { stepSeconds: step, steps } of Object.values(RANGES)) {
      // An index that is filled again tells of ends long past.
      if (at < Date.now() - 1000 * step * steps) continue;
      const time = Math.floor(at / 1000 / step) * step;
      const key = `${scope} ${step} ${time} ${name}`;
      const before = merged.get(key)?.value ?? 0;
      merged.set(key, { scope, step, time, name, value: keep === 'sum' ? before + value : Math.max(before, value) });
    }
  }
  // In one order, so that two API servers cannot deadlock.
  const rows = [...merged].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, row]) => row);
  if (rows.length === 0) return;
  await database.transaction(async (db) => {
    for (let at = 0; at < rows.length; at += WRITTEN_AT_ONCE) {
      await db
        .insertInto('stats')
        .values(rows.slice(at, at + WRITTEN_AT_ONCE))
        .onConflict((conflict) => {
          const known = conflict.columns(['scope', 'step', 'time', 'name']);
          return keep === 'sum'
            ? known.doUpdateSet((eb) => ({ value: eb('stats.value', '+', eb.ref('excluded.value')) }))
            : known
                .doUpdateSet((eb) => ({ value: eb.ref('excluded.value') }))
                .whereRef('stats.value', '<', 'excluded.value');
        })
        .execute();
    }
  });
}

/** The figures of each of `timesOf` the range. */
export async function readFigures(
  database: Database,
  scope: string,
  range: StatsRange,
  now: number,
): Promise<StepFigures[]> {
  const steps = new Map(timesOf(range, now).map((time) => [time, new Map<string, number>()]));
  const rows = await database.run((db) =>
    db
      .selectFrom('stats')
      .select(['time', 'name', 'value'])
      .where('scope', '=', scope)
      .where('step', '=', RANGES[range].stepSeconds)
      .where('time', '>=', Math.min(...steps.keys()))
      .execute(),
  );
  for (const { time, name, value } of rows) steps.get(time)?.set(name, value);
  return [...steps.values()];
}

/** Deletes the steps that have left their range. */
export async function pruneFigures(database: Database, now: number): Promise<void> {
  await database.run((db) =>
    db
      .deleteFrom('stats')
      .where((eb) =>
        eb.or(
          Object.values(RANGES).map(({ stepSeconds, steps }) =>
            eb('step', '=', stepSeconds).and('time', '<', Math.floor(now / 1000) - stepSeconds * steps),
          ),
        ),
      )
      .execute(),
  );
}
