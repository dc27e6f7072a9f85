import { Kysely, sql } from 'kysely';
import { Migrator } from 'kysely/migration';
import { AenvError } from '../domain/errors.ts';
import type { Engine } from './engine.ts';
import { MIGRATIONS } from './migrations.ts';
import type { Tables } from './tables.ts';

const MIGRATION_TABLE = 'aenv_migrations';

/** How many migrations are still to be made. Fails if the database has one that this release lacks. */
async function pendingMigrations(db: Kysely<Tables>, name: string): Promise<number> {
  const names = sql<{ name: string }>`select name from ${sql.table(MIGRATION_TABLE)}`;
  const { rows } = await names.execute(db).catch(() => ({ rows: [] }));
  if (rows.every((row) => Object.hasOwn(MIGRATIONS, row.name))) return Object.keys(MIGRATIONS).length - rows.length;
  const remedy = 'run that release, or restore a backup from before it';
  throw new AenvError('unsupported', `The database ${name} was written by a newer aenv; ${remedy}.`);
}

/** Fails if `migrate` would be refused. */
export async function checkMigratable({ name, migration }: Engine, db: Kysely<Tables>): Promise<void> {
  if ((await pendingMigrations(db, name)) === 0 || !migration) return;
  if ((await migration.currentSchema.execute(db)).rows[0]?.writable) return;
  throw new AenvError('invalid', `The account may not create tables in ${name}; make it the database's owner.`);
}

/** Brings the schema up to date in one transaction. Servers that start at once take turns, by the migrator's lock. */
export async function migrate(engine: Engine, usual: Kysely<Tables>): Promise<void> {
  const { types, migration } = engine;
  const db = migration ? new Kysely<Tables>({ dialect: migration.dialect() }) : usual;
  try {
    const steps = Object.entries(MIGRATIONS).map(
      ([key, step]) => [key, { up: (within: Kysely<unknown>) => step(within, types, engine) }] as const,
    );
    const { error } = await new Migrator({
      db,
      provider: { getMigrations: () => Promise.resolve(Object.fromEntries(steps)) },
      migrationTableName: MIGRATION_TABLE,
      migrationLockTableName: `${MIGRATION_TABLE}_lock`,
      // Otherwise it would take another schema's tables for its own.
      migrationTableSchema: (await migration?.currentSchema.execute(db))?.rows[0]?.name ?? undefined,
    }).migrateToLatest();
    if (error === undefined) return;
    await checkMigratable(engine, db);
    throw error as Error;
  } finally {
    if (db !== usual) await db.destroy();
  }
}
