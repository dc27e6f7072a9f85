import type { Expression, ExpressionBuilder, Kysely, Selectable, SelectQueryBuilder, SqlBool } from 'kysely';
import type { Size } from '../domain/machine.ts';
import { metadataHashes } from '../domain/metadata.ts';
import {
  CLIENT_STATE,
  type ClientState,
  type EndReason,
  resourcesOf,
  Sandbox,
  SandboxState,
  type StatusChange,
} from '../domain/sandbox.ts';
import { teamIdOf } from '../domain/teams.ts';
import { isIntent } from '../domain/transitions.ts';
import type { Database } from './database.ts';
import type { Tables } from './tables.ts';

/** The planner picks the rarest of so many pairs to begin with. It takes long to order more joins. */
const JOINED_PAIRS = 4;
const DELETED_AT_ONCE = 500;

/** A place in the order of sandboxes. */
export interface Cursor {
  time: number;
  id: string;
}

export interface ListQuery {
  /** Absent for all teams. */
  teamId?: string;
  states: ClientState[];
  /** Adds the sandboxes that ended in that time, which is inclusive and in milliseconds. */
  ended?: { from: number; to?: number; reasons?: EndReason[] };
  templateId?: string;
  metadata: Record<string, string>;
  /** Inclusive, in milliseconds. */
  startedAfter?: number;
  order: 'asc' | 'desc';
  /** Absent for all of them. */
  limit?: number;
  after?: Cursor;
}

export interface IndexedSandbox extends Sandbox {
  /** In milliseconds. */
  endedAt?: number;
}

type Row = Selectable<Tables['sandboxes']>;
type Rows = ExpressionBuilder<Tables, 'sandboxes'>;

/** Hashed, because PostgreSQL indexes no long text, and stores no NUL. 128 bits never collide. */
const pairsOf = (metadata: Record<string, string>): string[] => metadataHashes(metadata, 32);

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

function hasPairs(eb: Rows, pairs: string[]): Expression<SqlBool> {
  const own = eb
    .selectFrom('sandbox_metadata as m')
    .whereRef('m.sandbox_id', '=', 'sandboxes.id')
    .whereRef('m.started_at', '=', 'sandboxes.started_at');
  const joined = pairs.slice(0, JOINED_PAIRS).map((pair) => eb.exists(own.where('m.pair', '=', pair).select('m.pair')));
  const rest = pairs.slice(JOINED_PAIRS);
  if (rest.length === 0) return eb.and(joined);
  const found = own.where('m.pair', 'in', rest).select(({ fn }) => fn.countAll<number>().as('count'));
  return eb.and([...joined, eb(found, '=', rest.length)]);
}

function isListed(eb: Rows, { states: wanted, ended }: ListQuery): Expression<SqlBool> {
  const states = SandboxState.options.filter((state) => wanted.some((name) => name === CLIENT_STATE[state]));
  const kinds = states.length > 0 ? [eb.and([eb('ended_at', 'is', null), eb('state', 'in', states)])] : [];
  if (!ended) return eb.or(kinds);
  const { from, to = Number.MAX_SAFE_INTEGER, reasons } = ended;
  const inTime = [eb('ended_at', 'is not', null), eb.between('ended_at', from, to)];
  return eb.or([...kinds, eb.and([...inTime, ...(reasons ? [eb('end_reason', 'in', reasons)] : [])])]);
}

/** The sandbox index: each workflow's latest status, by which the API reads. Writes may come twice, and in any order. */
export class SandboxIndex {
  readonly #database: Database;

  constructor(database: Database) {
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
    const { teamId, templateId, startedAfter, order, limit, after } = query;
    const rows = await this.#database.run((db) => {
      let select = db
        .selectFrom('sandboxes')
        .select(['id', 'started_at', 'ended_at', 'facts', 'status'])
        .where((eb) => isListed(eb, query))
        .where((eb) => hasPairs(eb, pairsOf(query.metadata)))
        .orderBy('started_at', order)
        .orderBy('id', order);
      if (teamId !== undefined) select = select.where('team_id', '=', teamId);
      if (templateId !== undefined) select = select.where('template_id', '=', templateId);
      if (startedAfter !== undefined) select = select.where('started_at', '>=', startedAfter);
      if (after) {
        select = select.where((eb) =>
          eb(eb.refTuple('started_at', 'id'), order === 'asc' ? '>' : '<', eb.tuple(after.time, after.id)),
        );
      }
      return (limit === undefined ? select : select.limit(limit + 1)).execute();
    });
    const page = rows.slice(0, limit);
    const last = rows.length > page.length ? page.at(-1) : undefined;
    const sandboxes = page.map((row) => ({ ...sandboxOf(row), endedAt: row.ended_at ?? undefined }));
    return { sandboxes, next: last && { time: last.started_at, id: last.id } };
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
      facts: JSON.stringify(facts),
      ...sizeColumns(resourcesOf({ facts, status })),
    };
    const columns = { ...row, ...statusColumns({ status }, endedAt) };
    const upsert = async (db: Kysely<Tables>): Promise<void> => {
      await db
        .insertInto('sandboxes')
        .values({ id, ...columns })
        .onConflict((conflict) =>
          conflict
            .column('id')
            .doUpdateSet(columns)
            .where((eb) => eb.or([eb('sandboxes.started_at', '<', started_at), behind(eb, { id, startedAt, status })])),
        )
        .execute();
    };
    const pairs = pairsOf(facts.metadata).map((pair) => ({ sandbox_id: id, started_at, pair }));
    if (pairs.length === 0) return this.#database.run(upsert);
    await this.#database.transaction(async (db) => {
      await upsert(db);
      await db
        .insertInto('sandbox_metadata')
        .values(pairs)
        .onConflict((conflict) => conflict.doNothing())
        .execute();
    });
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
        .returning('id')
        .executeTakeFirst();
      const ahead = db.selectFrom('sandboxes').select('id').where('id', '=', id);
      return Boolean(changed ?? (await ahead.where('started_at', '>=', Date.parse(startedAt)).executeTakeFirst()));
    });
  }

  async remove(id: string): Promise<void> {
    await this.#database.run((db) => db.deleteFrom('sandboxes').where('id', '=', id).execute());
  }

  /** Deletes the sandboxes that ended before that time, a few at once, so that no other write waits long. */
  async prune(before: number): Promise<void> {
    const deleteSome = (db: Kysely<Tables>): Promise<unknown[]> => {
      const old = db.selectFrom('sandboxes').select('id').where('ended_at', '<', before).limit(DELETED_AT_ONCE);
      return db.deleteFrom('sandboxes').where('id', 'in', old).where('ended_at', '<', before).returning('id').execute();
    };
    while ((await this.#database.run(deleteSome)).length === DELETED_AT_ONCE);
  }
}
