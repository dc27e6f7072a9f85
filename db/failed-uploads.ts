// The snapshots whose uploads have failed, as their hosts last reported them.
import type { Database } from './database.ts';
import type { FailedUploadTable } from './tables.ts';

const WRITTEN_AT_ONCE = 1_000;

/** What a host in `silent` reported before stays. */
export async function replaceFailedUploads(
  database: Database,
  rows: FailedUploadTable[],
  silent: string[],
): Promise<void> {
  const any = await database.run((db) => db.selectFrom('failed_uploads').select('host').limit(1).executeTakeFirst());
  if (!any && rows.length === 0) return;
  await database.transaction(async (db) => {
    const all = db.deleteFrom('failed_uploads');
    await (silent.length > 0 ? all.where('host', 'not in', silent) : all).execute();
    for (let at = 0; at < rows.length; at += WRITTEN_AT_ONCE) {
      await db
        .insertInto('failed_uploads')
        .values(rows.slice(at, at + WRITTEN_AT_ONCE))
        .onConflict((conflict) => conflict.doNothing())
        .execute();
    }
  });
}

export interface FailedUploadQuery {
  /** Absent for all teams. */
  teamId?: string;
  /** The first id of the page. */
  from?: string;
  limit: number;
}

/** In the order of their ids. */
export function listFailedUploads(database: Database, query: FailedUploadQuery): Promise<FailedUploadTable[]> {
  const { teamId, from = '', limit } = query;
  return database.run((db) => {
    const all = db.selectFrom('failed_uploads').selectAll().where('snapshot_id', '>=', from);
    return (teamId === undefined ? all : all.where('team_id', '=', teamId))
      .orderBy('snapshot_id')
      .limit(limit)
      .execute();
  });
}

export async function forgetFailedUpload(database: Database, snapshotId: string): Promise<void> {
  await database.run((db) => db.deleteFrom('failed_uploads').where('snapshot_id', '=', snapshotId).execute());
}
