import { type Dialect, PostgresDialect, type PostgresPoolClient, sql } from 'kysely';
import pg from 'pg';
import { messageOf } from '../util/errors.ts';
import { type Engine, EngineFailure } from './engine.ts';

const CONNECTIONS = 10;
const CONNECT_TIMEOUT_MS = 5_000;
/** After this long, a connection is dropped, so that one to a server that has vanished frees its place. */
const STATEMENT_TIMEOUT_MS = 10_000;
/** By SQLSTATE: the connection, a standby, a session's timeout, a deadlock, resources, a shutdown and I/O. */
const FAILURES = /^(08|25006|25P03|40|53|57|58)/;

/** Node reports a name whose addresses all refuse as an AggregateError with no message. */
const failureOf = (cause: unknown): EngineFailure =>
  new EngineFailure(messageOf(cause instanceof AggregateError ? cause.errors[0] : cause), { cause });

/** A connection that has failed does not go back to the pool. */
function guarded(client: pg.PoolClient): PostgresPoolClient {
  let failure: EngineFailure | undefined;
  async function query(text: string, parameters: unknown[]): Promise<pg.QueryResult> {
    if (failure) throw failure;
    try {
      return await client.query(text, parameters);
    } catch (error) {
      if (error instanceof pg.DatabaseError && !FAILURES.test(error.code ?? '')) throw error;
      throw (failure = failureOf(error));
    }
  }
  // Kysely's type also has a form for cursors, which it uses only if it is given their class.
  return { query: query as unknown as PostgresPoolClient['query'], release: () => client.release(failure) };
}

function dialectOf(url: string, timeoutMs: number): Dialect {
  const types = new pg.TypeOverrides();
  types.setTypeParser(pg.types.builtins.INT8, Number);
  // The type of a sum.
  types.setTypeParser(pg.types.builtins.NUMERIC, Number);
  const pool = new pg.Pool({
    connectionString: url,
    fallback_application_name: 'aenv',
    types,
    max: CONNECTIONS,
    idleTimeoutMillis: 60_000,
    keepAlive: true,
    keepAliveInitialDelayMillis: 10_000,
    connectionTimeoutMillis: CONNECT_TIMEOUT_MS,
    query_timeout: timeoutMs,
    // With these, an API server that hangs or vanishes holds no lock for long.
    // eslint-disable-next-line @typescript-eslint/no-misused-promises -- The pool awaits it, though its type says not.
    onConnect: (client) =>
      client.query(
        `set statement_timeout = ${timeoutMs}; set idle_in_transaction_session_timeout = ${STATEMENT_TIMEOUT_MS}`,
      ),
  });
  // The query that meets a broken connection reports it. Without a listener, the event would end the process.
  pool.on('error', () => undefined).on('connect', (client) => client.on('error', () => undefined));
  const connect = (): Promise<PostgresPoolClient> =>
    pool.connect().then(guarded, (cause: unknown) => Promise.reject(failureOf(cause)));
  return new PostgresDialect({ pool: { connect, end: () => pool.end(), options: {} } });
}

export function postgresEngine(url: string): Engine {
  const { host, pathname } = new URL(url);
  return {
    name: `postgres://${host}${pathname}`,
    connections: CONNECTIONS,
    types: { text: sql`text collate "C"`, integer: sql`bigint` },
    createTrigger: ({ name, event, statements }) => [
      sql`create or replace function ${sql.id(name)}() returns trigger language plpgsql
        as $$ begin ${statements} return null; end $$`,
      sql`create trigger ${sql.id(name)} ${event} for each row execute function ${sql.id(name)}()`,
    ],
    dialect: () => dialectOf(url, STATEMENT_TIMEOUT_MS),
    migration: {
      dialect: () => dialectOf(url, 0),
      currentSchema: sql`select current_schema() as name, has_schema_privilege(current_schema(), 'create') as writable`,
    },
  };
}
