import { mkdir, writeFile } from 'node:fs/promises';
import { dirname, extname, join } from 'node:path';
import { Worker } from 'node:worker_threads';
import {
  CompiledQuery,
  type DatabaseConnection,
  type Dialect,
  type Driver,
  type QueryResult,
  sql,
  SqliteAdapter,
  SqliteIntrospector,
  SqliteQueryCompiler,
} from 'kysely';
import { messageOf } from '../util/errors.ts';
import { type Engine, EngineFailure } from './engine.ts';
import type { Reply, Request } from './sqlite-thread.ts';

const THREAD = join(import.meta.dirname, `sqlite-thread${extname(import.meta.filename)}`);
/** SQLite's primary result codes that blame the file or the machine. */
const FAILURES = { busy: 5, noMemory: 7, readOnly: 8, io: 10, corrupt: 11, full: 13, cannotOpen: 14, noDatabase: 26 };

/** One connection, in a thread of its own. It answers in the order of the questions. */
class ThreadConnection implements DatabaseConnection {
  readonly #thread: Worker;
  readonly #waiting: PromiseWithResolvers<Reply>[] = [];
  readonly #exited: Promise<unknown>;
  failure: EngineFailure | undefined;

  constructor(path: string) {
    this.#thread = new Worker(THREAD, { workerData: path, execArgv: ['--disable-warning=ExperimentalWarning'] })
      .on('message', (reply: Reply) => this.#waiting.shift()?.resolve(reply))
      .on('error', (cause) => this.#fail(new EngineFailure(messageOf(cause), { cause })))
      .on('exit', () => this.#fail(new EngineFailure('it is closed')));
    this.#exited = new Promise((resolve) => this.#thread.once('exit', resolve));
  }

  async executeQuery<Row>({ sql, parameters }: CompiledQuery): Promise<QueryResult<Row>> {
    if (this.failure) throw this.failure;
    this.#thread.postMessage({ sql, parameters } satisfies Request);
    const waiter = Promise.withResolvers<Reply>();
    this.#waiting.push(waiter);
    const reply = await waiter.promise;
    if ('result' in reply) return reply.result as QueryResult<Row>;
    const isFailure = Object.values(FAILURES).includes((reply.code ?? 0) & 0xff);
    throw isFailure ? new EngineFailure(reply.message) : new Error(reply.message);
  }

  streamQuery(): never {
    throw new Error('results are not streamed; read them in pages');
  }

  async close(): Promise<void> {
    this.#thread.postMessage('close' satisfies Request);
    await this.#exited;
  }

  #fail(failure: EngineFailure): void {
    this.failure ??= failure;
    for (const { reject } of this.#waiting.splice(0)) reject(this.failure);
  }
}

function threadDriver(path: string): Driver {
  let current: ThreadConnection | undefined;
  const statement = (text: string) => async (connection: DatabaseConnection) => {
    await connection.executeQuery(CompiledQuery.raw(text));
  };
  return {
    async init() {
      await mkdir(dirname(path), { recursive: true, mode: 0o700 });
      // SQLite gives its log the mode of this file.
      await writeFile(path, '', { flag: 'a', mode: 0o600 });
    },
    acquireConnection() {
      if (!current || current.failure) current = new ThreadConnection(path);
      return Promise.resolve(current);
    },
    beginTransaction: statement('begin immediate'),
    commitTransaction: statement('commit'),
    rollbackTransaction: statement('rollback'),
    releaseConnection: () => Promise.resolve(),
    destroy: async () => current?.close(),
  };
}

/** SQLite rolls a schema change back like any other, so a crash leaves no half of a migration. */
class TransactionalAdapter extends SqliteAdapter {
  override get supportsTransactionalDdl(): boolean {
    return true;
  }
}

export function sqliteEngine(path: string): Engine {
  const dialect = (): Dialect => ({
    createDriver: () => threadDriver(path),
    createAdapter: () => new TransactionalAdapter(),
    createQueryCompiler: () => new SqliteQueryCompiler(),
    createIntrospector: (db) => new SqliteIntrospector(db),
  });
  return {
    name: path,
    connections: 1,
    types: { text: sql`text`, integer: sql`integer` },
    createTrigger: ({ name, event, statements }) => [
      sql`create trigger ${sql.id(name)} ${event} begin ${statements} end`,
    ],
    dialect,
  };
}
