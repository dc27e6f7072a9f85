import { EventEmitter } from 'node:events';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Kysely, sql } from 'kysely';
import pLimit, { type LimitFunction } from 'p-limit';
import type { Settings } from '../config/settings/schema.ts';
import { AenvError } from '../domain/errors.ts';
import { messageOf } from '../util/errors.ts';
import { type Engine, EngineFailure } from './engine.ts';
import { checkMigratable, migrate } from './migrator.ts';
import { postgresEngine } from './postgres.ts';
import { sqliteEngine } from './sqlite.ts';
import type { Tables } from './tables.ts';

/** A call fails once the database has finished no call for this long. So a queue that moves is not an outage. */
const SILENCE_MS = 3_000;

/** PostgreSQL if there is a URL, and otherwise SQLite in the home. */
export type DatabaseSettings = Pick<Settings, 'home' | 'databaseUrl'>;

export type Work<T> = (db: Kysely<Tables>) => Promise<T>;

export function requireFleetDatabase({ databaseUrl }: DatabaseSettings): void {
  if (databaseUrl !== undefined) return;
  const step = 'make an empty PostgreSQL database, and set AENV_DATABASE_URL to it on every API server';
  throw new AenvError('invalid', `A fleet needs a database: ${step}. The first start fills it.`);
}

export const sqlitePath = (home: string): string => join(home, 'db', 'aenv.db');

/** Its message reaches API clients, so only its cause says where the database is and what it answered. */
export class DatabaseOutage extends AenvError {
  constructor(cause: EngineFailure) {
    super('unavailable', 'The database is unavailable; try again shortly.', { cause });
  }
}

/** aenv's database. While it is down or hung, calls fail quickly with a `DatabaseOutage`; it reconnects by itself. */
export class Database extends EventEmitter<{ call: [seconds: number, outcome: 'ok' | 'failed'] }> {
  /** Its path, or its URL without credentials. */
  readonly name: string;
  readonly #db: Kysely<Tables>;
  readonly #slots: LimitFunction;
  #answeredAt = 0;

  private constructor(engine: Engine) {
    super();
    this.name = engine.name;
    this.#db = new Kysely({ dialect: engine.dialect() });
    this.#slots = pLimit(engine.connections);
  }

  /** Connects, and brings the schema up to date. */
  static open(settings: DatabaseSettings): Promise<Database> {
    return Database.#connect(settings, migrate);
  }

  /** Fails as `open` would, but changes nothing. Returns the database's name. */
  static async check(settings: DatabaseSettings): Promise<string> {
    const database = await Database.#connect(settings, async (engine, db) => {
      await sql`select 1`.execute(db);
      await checkMigratable(engine, db);
    });
    await database.close();
    return database.name;
  }

  static async #connect({ home, databaseUrl }: DatabaseSettings, prepare: typeof migrate): Promise<Database> {
    const engine = databaseUrl === undefined ? sqliteEngine(sqlitePath(home)) : postgresEngine(databaseUrl);
    const database = new Database(engine);
    try {
      await prepare(engine, database.#db);
    } catch (cause) {
      await database.close();
      if (cause instanceof AenvError) throw cause;
      const remedy = databaseUrl === undefined ? 'check the file and its disk' : 'check AENV_DATABASE_URL';
      const message = `The database ${engine.name} cannot be used (${messageOf(cause)}); ${remedy}.`;
      throw new AenvError(cause instanceof EngineFailure ? 'unavailable' : 'failed', message, { cause });
    }
    return database;
  }

  /**
   * Runs `work`, which holds a connection's place: it should do nothing but query, and must not call this class again.
   * After a `DatabaseOutage`, a write may have been made, or may yet be.
   */
  run<T>(work: Work<T>): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const begunAt = performance.now();
    const report = (outcome: 'ok' | 'failed') => () => this.emit('call', (performance.now() - begunAt) / 1000, outcome);
    promise.then(report('ok'), report('failed'));
    let isAbandoned = false;
    const stopWatching = this.#onSilence(() => {
      isAbandoned = true;
      reject(new DatabaseOutage(new EngineFailure(`it has not answered for ${SILENCE_MS / 1000} s`)));
    });
    void this.#slots(async () => {
      if (isAbandoned) return;
      try {
        resolve(await work(this.#db));
        this.#answeredAt = performance.now();
      } catch (error) {
        reject(error instanceof EngineFailure ? new DatabaseOutage(error) : error);
      } finally {
        stopWatching();
      }
    });
    return promise;
  }

  /** As `run`, and all of `work` takes effect or none. */
  transaction<T>(work: Work<T>): Promise<T> {
    return this.run((db) => db.transaction().execute(work));
  }

  async ping(): Promise<void> {
    await this.run((db) => sql`select 1 from meta limit 1`.execute(db));
  }

  /** A database that hangs does not hold up a stop. */
  async close(): Promise<void> {
    await Promise.race([this.#db.destroy(), sleep(SILENCE_MS, undefined, { ref: false })]);
  }

  /** Returns what ends the watch. */
  #onSilence(giveUp: () => void): () => void {
    let isOver = false;
    let timer: NodeJS.Timeout;
    // After the event loop's poll, so that an answer that came while this process was busy counts.
    const checkIn = (ms: number): void => void (timer = setTimeout(() => setImmediate(check), ms));
    const check = (): void => {
      if (isOver) return;
      const left = this.#answeredAt + SILENCE_MS - performance.now();
      if (left > 0) checkIn(left);
      else giveUp();
    };
    checkIn(SILENCE_MS);
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }
}
