import { AuditEntry } from '../domain/audit.ts';
import { deleteBefore } from './batches.ts';
import type { Database } from './database.ts';
import type { Cursor } from './sandbox-lists.ts';

export interface AuditQuery {
  /** Inclusive, in milliseconds. */
  since?: number;
  /** Exclusive. */
  until?: number;
  key?: string;
  limit: number;
  after?: Cursor;
}

/** A write with the same id may come twice. */
export async function putAuditEntry(database: Database, id: string, entry: AuditEntry): Promise<void> {
  await database.run((db) =>
    db
      .insertInto('audit_log')
      .values({ id, at: Date.parse(entry.timestamp), key_name: entry.key, entry: JSON.stringify(entry) })
      .onConflict((conflict) => conflict.doNothing())
      .execute(),
  );
}

/** The newest first. */
export async function listAuditEntries(
  database: Database,
  { since = 0, until = Number.MAX_SAFE_INTEGER, key, limit, after }: AuditQuery,
): Promise<{ entries: AuditEntry[]; next?: Cursor }> {
  const rows = await database.run((db) => {
    let select = db.selectFrom('audit_log').selectAll().where('at', '>=', since).where('at', '<', until);
    if (key !== undefined) select = select.where('key_name', '=', key);
    if (after) select = select.where((eb) => eb(eb.refTuple('at', 'id'), '<', eb.tuple(after.time, after.id)));
    return select
      .orderBy('at', 'desc')
      .orderBy('id', 'desc')
      .limit(limit + 1)
      .execute();
  });
  const last = rows.length > limit ? rows[limit - 1] : undefined;
  const entries = rows.slice(0, limit).map(({ entry }) => AuditEntry.parse(JSON.parse(entry)));
  return { entries, next: last && { time: last.at, id: last.id } };
}

export const pruneAuditLog = (database: Database, before: number): Promise<void> =>
  deleteBefore(database, { table: 'audit_log', key: 'id', time: 'at' }, before);
