// Long work in short statements. SQLite has one connection, and PostgreSQL a timeout, so no statement may take long.
import { type Expression, sql, type SqlBool } from 'kysely';
import type { Database } from './database.ts';
import type { Tables } from './tables.ts';

const DELETED_AT_ONCE = 500;
const READ_AT_ONCE = 10_000;
/** A row may still be given a time as old as this, and must not move from a later slice into one that has been read. */
export const UNSETTLED_MS = 60_000;

/** Deletes the rows whose `time` is before that. `key` is a column that tells them apart. */
export async function deleteBefore<Table extends keyof Tables>(
  database: Database,
  { table, key, time }: { table: Table } & Record<'key' | 'time', keyof Tables[Table] & string>,
  before: number,
): Promise<void> {
  const isOld = sql`${sql.ref(time)} < ${before}`;
  const some = sql`select ${sql.ref(key)} from ${sql.table(table)} where ${isOld} limit ${DELETED_AT_ONCE}`;
  const statement = sql`delete from ${sql.table(table)} where ${sql.ref(key)} in (${some}) and ${isOld}`;
  while ((await database.run((db) => statement.execute(db))).numAffectedRows);
}

export interface Span {
  table: keyof Tables;
  /** A column of times, which an index has in order among the rows that `where` chooses. */
  time: string;
  where: Expression<SqlBool>;
  /** Inclusive. */
  from: number;
  /** Exclusive. */
  to: number;
}

/** Conditions that each choose a bounded number of the span's rows, and together all of them, once. */
export async function* slicesOf(database: Database, span: Span): AsyncGenerator<Expression<SqlBool>> {
  const time = sql.ref(`${span.table}.${span.time}`);
  const between = (from: number, to: number): Expression<SqlBool> =>
    sql`${span.where} and ${time} >= ${from} and ${time} < ${to}`;
  const settled = Math.min(span.to, Date.now() - UNSETTLED_MS);
  for (let { from } = span; ;) {
    const last = sql<{ time: number }>`select ${time} as time from ${sql.table(span.table)}
      where ${between(from, settled)} order by ${time} limit 1 offset ${READ_AT_ONCE}`;
    const [row] = (await database.run((db) => last.execute(db))).rows;
    yield between(from, row ? row.time + 1 : span.to);
    if (!row) return;
    from = row.time + 1;
  }
}
