import { afterAll, beforeAll } from 'vitest';
import { TestPostgres } from './postgres.ts';
import { folderWith } from './setup.ts';

/** Runs PostgreSQL for the calling file's tests. `ENGINES` gives the settings of a new, empty database on each engine. */
export function withEngines() {
  let postgres;
  beforeAll(async () => void (postgres = await TestPostgres.start()));
  afterAll(() => postgres?.destroy());
  const ENGINES = {
    SQLite: async () => ({ home: await folderWith() }),
    PostgreSQL: async () => ({ home: '/nonexistent', databaseUrl: await postgres.createDatabase() }),
  };
  return { ENGINES, postgres: () => postgres };
}
