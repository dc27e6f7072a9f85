import { EventEmitter } from 'node:events';
import type { Expression, ExpressionBuilder, Kysely, Selectable, SelectQueryBuilder, SqlBool } from 'kysely';
import type { Size } from '../domain/machine.ts';
import { ancestorOf, type EndReason, resourcesOf, Sandbox, type StatusChange } from '../domain/sandbox.ts';
import { teamIdOf } from '../domain/teams.ts';
import { isIntent } from '../domain/transitions.ts';
import { deleteBefore } from './batches.ts';
import type { Database } from './database.ts';
import { countRows, type Cursor, type ListFilter, type ListQuery, listRows, pairsOf } from './sandbox-lists.ts';
import type { Tables } from './tables.ts';

export interface IndexedSandbox extends Sandbox {
  /** In milliseconds. */
  endedAt?: number;
}

type Row = Selectable<Tables['sandboxes']>;
export type StateCount = Pick<Row, 'team_id' | 'state'> & { count: number };
type Rows = ExpressionBuilder<Tables, 'sandboxes'>;

export const sandboxOf = ({ facts, status }: Pick<Row, 'facts' | 'status'>): Sandbox =>
  Sandbox.parse({ facts: JSON.parse(facts) as unknown, status: JSON.parse(status) as unknown });

const statusColumns = (
  { status }: Pick<StatusChange, 'status'>,
  endedAt: number,
): Pick<Row, 'revision' | 'state' | 'host' | 'status' | 'ended_at' | 'end_reason'> => ({
  revision: status.revision,
  state: status.state,
  host: status.host,
  status: JSON.stringify(status),
  ended_at: status.state === 'ended' ? endedAt : null,
  end_reason: status.end?.reason ?? null,
});

const sizeColumns = ({ cpuCount, memoryMiB }: Size): Pick<Row, 'cpus' | 'memory_mib'> => ({
  cpus: cpuCount,
  memory_mib: memoryMiB,
});

/**
 * The rows that a change may overwrite. An end is final. An API server writes an outcome at the revision of its intent,
 * so at one revision the outcome wins.
 */
function behind(eb: Rows, { startedAt, status: { state, revision } }: StatusChange): Expression<SqlBool> {
  return eb.and([
    eb('sandboxes.started_at', '=', Date.parse(startedAt)),
    eb('sandboxes.ended_at', 'is', null),
    ...(state === 'ended' ? [] : [eb('sandboxes.revision', isIntent(state) ? '<' : '<=', revision)]),
  ]);
}

const running = (db: Kysely<Tables>): SelectQueryBuilder<Tables, 'sandboxes', object> =>
  db.selectFrom('sandboxes').where('ended_at', 'is', null).where('state', '=', 'running');

/**
 * The sandbox index: each workflow's latest status, by which the API reads. Writes may come twice, and in any order. Only
 * the write that ends a sandbox's row emits `end`.
 */
export class SandboxIndex extends EventEmitter<{ end: [teamId: string, reason: EndReason, at: number] }> {
  readonly #database: Database;

  constructor(database: Database) {
    super();
    this.#database = database;
  }

  /** Also after its end. */
  async find(id: string): Promise<Sandbox | undefined> {
    const row = await this.#database.run((db) =>
      db.selectFrom('sandboxes').select(['facts', 'status']).where('id', '=', id).executeTakeFirst(),
    );
    return row && sandboxOf(row);
  }

  async list(query: ListQuery): Promise<{ sandboxes: IndexedSandbox[]; next?: Cursor }> {
    const rows = await this.#database.run((db) => listRows(db, query));
    const page = rows.slice(0, query.limit);
    const last = rows.length > page.length ? page.at(-1) : undefined;
    const sandboxes = page.map((row) => ({ ...sandboxOf(row), endedAt: row.ended_at ?? undefined }));
    return { sandboxes, next: last && { time: last.started_at, id: last.id } };
  }

  count(filter: ListFilter): Promise<number> {
    return this.#database.run((db) => countRows(db, filter));
  }

  /** Those of these sandboxes that others have started from. */
  async withDescendants(ids: string[]): Promise<Set<string>> {
    const rows = await this.#database.run((db) =>
      db
        .selectFrom('sandboxes')
        .select((eb) => [
          'id',
          eb
            .selectFrom('sandboxes as below')
            .select('below.id')
            .whereRef('below.ancestor_id', '=', 'sandboxes.id')
            // Without an order, PostgreSQL hopes to meet one early in a scan of the table.
            .orderBy('below.started_at')
            .limit(1)
            .as('below'),
        ])
        .where('id', 'in', ids)
        .execute(),
    );
    return new Set(rows.flatMap(({ id, below }) => (below === null ? [] : id)));
  }

  /** When each of these ended, in milliseconds: Infinity if it has not. One that has no row is left out. */
  async endTimes(ids: string[]): Promise<Map<string, number>> {
    const rows = await this.#database.run((db) =>
      db.selectFrom('sandboxes').select(['id', 'ended_at']).where('id', 'in', ids).execute(),
    );
    return new Map(rows.map(({ id, ended_at }) => [id, ended_at ?? Infinity]));
  }

  /** In milliseconds. Undefined if no sandbox has ended. */
  async lastEnd(): Promise<number | undefined> {
    const last = await this.#database.run((db) =>
      db
        .selectFrom('sandboxes')
        .select('ended_at')
        .where('ended_at', 'is not', null)
        .orderBy('ended_at', 'desc')
        .limit(1)
        .executeTakeFirst(),
    );
    return last?.ended_at ?? undefined;
  }

  async runningOn(host: string): Promise<string[]> {
    const rows = await this.#database.run((db) => running(db).select('id').where('host', '=', host).execute());
    return rows.map(({ id }) => id);
  }

  /** By team. One that has none running is left out. */
  async countRunning(): Promise<Map<string, number>> {
    const rows = await this.#database.run((db) =>
      running(db)
        .select(({ fn }) => ['team_id', fn.countAll<number>().as('count')])
        .groupBy('team_id')
        .execute(),
    );
    return new Map(rows.map(({ team_id, count }) => [team_id, count]));
  }

  /** The sandboxes that have not ended, the newest first. */
  async openIds(): Promise<string[]> {
    const rows = await this.#database.run((db) =>
      db.selectFrom('sandboxes').select('id').where('ended_at', 'is', null).orderBy('started_at', 'desc').execute(),
    );
    return rows.map(({ id }) => id);
  }

  /** Those of these sandboxes that run and are that team's, each with its host. */
  async runningAmong(teamId: string, ids: string[]): Promise<Pick<Row, 'id' | 'host'>[]> {
    if (ids.length === 0) return [];
    return this.#database.run((db) =>
      running(db).select(['id', 'host']).where('id', 'in', ids).where('team_id', '=', teamId).execute(),
    );
  }

  /** The team's sandboxes that have not ended and that mount this volume. */
  async mounting(teamId: string, volumeId: string): Promise<string[]> {
    const rows = await this.#database.run((db) =>
      db
        .selectFrom('sandboxes')
        .select(['facts', 'status'])
        .where('team_id', '=', teamId)
        .where('ended_at', 'is', null)
        .where('facts', 'like', `%${volumeId}%`)
        .orderBy('id')
        .execute(),
    );
    // The id may also stand in the metadata.
    return rows
      .map(sandboxOf)
      .flatMap(({ facts }) => (facts.volumeMounts?.some((mount) => mount.volumeId === volumeId) ? facts.id : []));
  }

  /** How many open sandboxes are in each state. */
  async counts(): Promise<Map<string, number>> {
    const rows = await this.#database.run((db) =>
      db
        .selectFrom('sandboxes')
        .select(({ fn }) => ['state', fn.countAll<number>().as('count')])
        .where('ended_at', 'is', null)
        .groupBy('state')
        .execute(),
    );
    return new Map(rows.map(({ state, count }) => [state, count]));
  }

  /** The open sandboxes by team and state. With a limit, only so many are looked at. */
  countOpen({ teamId, limit }: { teamId?: string; limit?: number } = {}): Promise<StateCount[]> {
    return this.#database.run((db) => {
      let open = db.selectFrom('sandboxes').select(['team_id', 'state']).where('ended_at', 'is', null);
      if (teamId !== undefined) open = open.where('team_id', '=', teamId);
      return db
        .selectFrom((limit === undefined ? open : open.limit(limit)).as('open'))
        .select(({ fn }) => ['team_id', 'state', fn.countAll<number>().as('count')])
        .groupBy(['team_id', 'state'])
        .execute();
    });
  }

  /** The revision of each open sandbox. */
  async revisions(): Promise<Map<string, number>> {
    const rows = await this.#database.run((db) =>
      db.selectFrom('sandboxes').select(['id', 'revision']).where('ended_at', 'is', null).execute(),
    );
    return new Map(rows.map(({ id, revision }) => [id, revision]));
  }

  /** Adds the sandbox, or brings its row up to date. */
  async put({ facts, status }: Sandbox, endedAt = Date.now()): Promise<void> {
    const { id, startedAt } = facts;
    const started_at = Date.parse(startedAt);
    const row = {
      started_at,
      team_id: teamIdOf(facts),
      template_id: facts.templateId,
      ancestor_id: ancestorOf(facts) ?? null,
      facts: JSON.stringify(facts),
      ...sizeColumns(resourcesOf({ facts, status })),
    };
    const columns = { ...row, ...statusColumns({ status }, endedAt) };
    const upsert = (db: Kysely<Tables>): Promise<object | undefined> =>
      db
        .insertInto('sandboxes')
        .values({ id, ...columns })
        .onConflict((conflict) =>
          conflict
            .column('id')
            .doUpdateSet(columns)
            .where((eb) => eb.or([eb('sandboxes.started_at', '<', started_at), behind(eb, { id, startedAt, status })])),
        )
        .returning('id')
        .executeTakeFirst();
    const pairs = pairsOf(facts.metadata).map((pair) => ({ sandbox_id: id, started_at, pair }));
    const withPairs = async (db: Kysely<Tables>): Promise<object | undefined> => {
      const written = await upsert(db);
      await db
        .insertInto('sandbox_metadata')
        .values(pairs)
        .onConflict((conflict) => conflict.doNothing())
        .execute();
      return written;
    };
    const changed = await (pairs.length === 0 ? this.#database.run(upsert) : this.#database.transaction(withPairs));
    if (changed && status.state === 'ended' && status.end) this.emit('end', row.team_id, status.end.reason, endedAt);
  }

  /** Brings a sandbox's row up to date. False if there is none. */
  update(change: StatusChange): Promise<boolean> {
    const { id, startedAt } = change;
    return this.#database.run(async (db) => {
      const changed = await db
        .updateTable('sandboxes')
        .set({ ...statusColumns(change, Date.now()), ...(change.status.size && sizeColumns(change.status.size)) })
        .where('id', '=', id)
        .where((eb) => behind(eb, change))
        .returning('team_id')
        .executeTakeFirst();
      const { state, end } = change.status;
      if (changed && state === 'ended' && end) this.emit('end', changed.team_id, end.reason, Date.now());
      const ahead = db.selectFrom('sandboxes').select('id').where('id', '=', id);
      return Boolean(changed ?? (await ahead.where('started_at', '>=', Date.parse(startedAt)).executeTakeFirst()));
    });
  }

  async remove(id: string): Promise<void> {
    await this.#database.run((db) => db.deleteFrom('sandboxes').where('id', '=', id).execute());
  }

  /** Deletes the sandboxes that ended before that time. */
  prune(before: number): Promise<void> {
    return deleteBefore(this.#database, { table: 'sandboxes', key: 'id', time: 'ended_at' }, before);
  }
}
