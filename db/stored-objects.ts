import type { ExpressionBuilder, Expression, SqlBool } from 'kysely';
import type { Database } from './database.ts';
import type { Tables } from './tables.ts';

/** So that no other write waits long. */
const AT_ONCE = 500;
const NEVER = Number.MAX_SAFE_INTEGER;

/** Stands for a team in the rows of what is nobody's cost, such as `base`. */
export const PLATFORM = 'platform';

/** The key of a team's one row for all of its volumes, which are not in the store and have no template. */
export const VOLUMES = 'volumes';

/** Why a team keeps an object of the store. */
export interface Hold {
  templateId: string;
  /** In milliseconds, if that template is public. Of the teams that hold the object, the first to publish it pays. */
  publicSince?: number;
}

export interface StoredObject extends Hold {
  key: string;
  bytes: number;
}

export interface StoredBytes {
  teamId: string;
  templateId?: string;
  bytes: number;
}

function* batchesOf<T>(items: T[]): Generator<T[]> {
  for (let at = 0; at < items.length; at += AT_ONCE) yield items.slice(at, at + AT_ONCE);
}

function isPaidFor(eb: ExpressionBuilder<Tables, 'stored_objects'>): Expression<SqlBool> {
  const published = eb
    .selectFrom('stored_objects as first')
    .select('first.key')
    .whereRef('first.key', '=', 'stored_objects.key')
    .where('first.public_since', '<', eb.fn.coalesce('stored_objects.public_since', eb.lit(NEVER)));
  return eb.not(eb.exists(published));
}

const COLUMNS = ['key', 'bytes', 'template_id', 'public_since'] as const;

const objectOf = (row: Pick<Tables['stored_objects'], (typeof COLUMNS)[number]>): [string, StoredObject] => [
  row.key,
  { key: row.key, bytes: row.bytes, templateId: row.template_id, publicSince: row.public_since ?? undefined },
];

/** The layers and VMM states that each team holds, with a row for each team and object. */
export class StoredObjects {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  /** By team and template, for one team or for all. */
  async usage(teamId?: string): Promise<StoredBytes[]> {
    const rows = await this.#database.run((db) =>
      db
        .selectFrom('stored_objects')
        .select(({ fn }) => ['team_id as teamId', 'template_id as templateId', fn.sum<number>('bytes').as('bytes')])
        .where('team_id', teamId === undefined ? '!=' : '=', teamId ?? PLATFORM)
        .where('bytes', '>', 0)
        .where(isPaidFor)
        .groupBy(['team_id', 'template_id'])
        .execute(),
    );
    return rows.map((row) => ({ ...row, templateId: row.templateId || undefined }));
  }

  async total(teamId: string): Promise<number> {
    const { bytes } = await this.#database.run((db) =>
      db
        .selectFrom('stored_objects')
        .select(({ fn }) => fn.sum<number | null>('bytes').as('bytes'))
        .where('team_id', '=', teamId)
        .where(isPaidFor)
        .executeTakeFirstOrThrow(),
    );
    return bytes ?? 0;
  }

  async teamIds(): Promise<string[]> {
    const rows = await this.#database.run((db) =>
      db.selectFrom('stored_objects').select('team_id').distinct().execute(),
    );
    return rows.map(({ team_id }) => team_id);
  }

  async all(teamId: string): Promise<Map<string, StoredObject>> {
    const found = new Map<string, StoredObject>();
    for (let after: string | undefined = ''; after !== undefined;) {
      const page: [string, StoredObject][] = await this.#page(teamId, after);
      for (const [key, object] of page) found.set(key, object);
      after = page.at(AT_ONCE - 1)?.[0];
    }
    return found;
  }

  async among(teamId: string, keys: string[]): Promise<Map<string, StoredObject>> {
    const found: [string, StoredObject][] = [];
    for (const batch of batchesOf(keys)) {
      const rows = await this.#database.run((db) =>
        db
          .selectFrom('stored_objects')
          .select(COLUMNS)
          .where('team_id', '=', teamId)
          .where('key', 'in', batch)
          .execute(),
      );
      found.push(...rows.map(objectOf));
    }
    return new Map(found);
  }

  async put(teamId: string, objects: StoredObject[]): Promise<void> {
    // In one order, so that two API servers cannot deadlock.
    for (const batch of batchesOf(objects.toSorted((a, b) => (a.key < b.key ? -1 : 1)))) {
      const rows = batch.map(({ key, bytes, templateId, publicSince = null }) => ({
        team_id: teamId,
        key,
        bytes,
        template_id: templateId,
        public_since: publicSince,
        written_at: Date.now(),
      }));
      await this.#database.run((db) =>
        db
          .insertInto('stored_objects')
          .values(rows)
          .onConflict((conflict) =>
            conflict.columns(['team_id', 'key']).doUpdateSet((eb) => ({
              template_id: eb.ref('excluded.template_id'),
              public_since: eb.ref('excluded.public_since'),
              written_at: eb.ref('excluded.written_at'),
            })),
          )
          .execute(),
      );
    }
  }

  async setVolumeBytes(teamId: string, bytes: number): Promise<void> {
    if (bytes === 0) return this.remove(teamId, [VOLUMES], NEVER);
    const row = { team_id: teamId, key: VOLUMES, bytes, template_id: '', written_at: Date.now() };
    await this.#database.run((db) =>
      db
        .insertInto('stored_objects')
        .values(row)
        .onConflict((conflict) => conflict.columns(['team_id', 'key']).doUpdateSet({ bytes }))
        .execute(),
    );
  }

  /** Spares the rows that have been written since `begunAt`, which a measurement from then may have missed. */
  async remove(teamId: string, keys: string[], begunAt: number): Promise<void> {
    for (const batch of batchesOf(keys)) {
      await this.#database.run((db) =>
        db
          .deleteFrom('stored_objects')
          .where('team_id', '=', teamId)
          .where('key', 'in', batch)
          .where('written_at', '<', begunAt)
          .execute(),
      );
    }
  }

  async #page(teamId: string, after: string): Promise<[string, StoredObject][]> {
    const rows = await this.#database.run((db) =>
      db
        .selectFrom('stored_objects')
        .select(COLUMNS)
        .where('team_id', '=', teamId)
        .where('key', '>', after)
        .orderBy('key')
        .limit(AT_ONCE)
        .execute(),
    );
    return rows.map(objectOf);
  }
}
