import type { Dialect, Expression, RawBuilder } from 'kysely';

/** The column types that behave alike on both engines. */
export interface ColumnTypes {
  /** Compared and ordered by its UTF-8 bytes. PostgreSQL takes no NUL in it, so store a user's text as JSON. */
  text: Expression<unknown>;
  /** 64 bits, read as a number. */
  integer: Expression<unknown>;
}

/** Runs `statements` for each row that `event` changes. They call it `old` and `new`. */
export interface Trigger {
  name: string;
  /** As in `after insert on runs`. */
  event: RawBuilder<unknown>;
  /** Each ends with a semicolon. */
  statements: RawBuilder<unknown>;
}

/** What differs between SQLite and PostgreSQL. */
export interface Engine {
  /** For messages, so without credentials. */
  name: string;
  connections: number;
  types: ColumnTypes;
  createTrigger(trigger: Trigger): RawBuilder<unknown>[];
  dialect(): Dialect;
  /** On an engine that several servers share. Its statements have no timeout, since a migration may take long. */
  migration?: { dialect(): Dialect; currentSchema: RawBuilder<{ name: string | null; writable: boolean | null }> };
}

/** The database failed, and not the query, so the same query may succeed later. */
export class EngineFailure extends Error {}
