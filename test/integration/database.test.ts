// One contract for both engines.
import { mkdirSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { execa } from 'execa';
import { sql } from 'kysely';
import { describe, expect, onTestFinished, test } from 'vitest';
import { Database, sqlitePath } from '../../db/database.ts';
import { bindFleet, getMeta, setMeta } from '../../db/meta.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { withEngines } from '../support/engines.ts';
import { folderWith } from '../support/setup.ts';
import { POSTGRES_PASSWORD } from '../support/toolchain.ts';

const UNAVAILABLE = { kind: 'unavailable', message: expect.stringContaining('database') };

const { ENGINES, postgres } = withEngines();

async function opened(settings) {
  const database = await Database.open(settings);
  onTestFinished(() => database.close());
  return database;
}

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  const empty = async () => opened(await ENGINES[engine]());

  test('what was written is there after a restart', async () => {
    const settings = await ENGINES[engine]();
    const first = await Database.open(settings);
    for (const value of ['old', "it's new"]) await first.run((db) => setMeta(db, 'key', value));
    await first.close();
    expect(await (await opened(settings)).run((db) => getMeta(db, 'key'))).toBe("it's new");
  });

  test('a transaction that fails leaves nothing, and its error is not an outage', async () => {
    const database = await empty();
    const insert = (db) => db.insertInto('meta').values({ key: 'twice', value: '' }).execute();
    const error = await database.transaction((db) => insert(db).then(() => insert(db))).catch((thrown) => thrown);
    expect([error.message, error.kind]).toEqual([expect.stringMatching(/unique/i), undefined]);
    expect(await database.run((db) => getMeta(db, 'twice'))).toBeUndefined();
  });

  test('integers, counts and sums are numbers', async () => {
    const large = Number.MAX_SAFE_INTEGER;
    const query = sql`select max(n) as most, count(*) as count, sum(n) as sum from (select cast(${large} as bigint) as n) t`;
    const { rows } = await (await empty()).run((db) => query.execute(db));
    expect(rows).toEqual([{ most: large, count: 1, sum: large }]);
  });

  test('text is ordered by its bytes', async () => {
    const database = await empty();
    const keys = ['B', '_', 'a', 'a-b', 'aa', 'z', 'é', '\uffee', '😀'];
    await Promise.all(keys.toReversed().map((key) => database.run((db) => setMeta(db, key, ''))));
    const rows = await database.run((db) => db.selectFrom('meta').select('key').orderBy('key').execute());
    expect(rows.map(({ key }) => key)).toEqual(keys);
  });

  test("a newer release's database is refused", async () => {
    const settings = await ENGINES[engine]();
    const future = sql`insert into aenv_migrations values ('999-future', ${new Date().toISOString()})`;
    await (await opened(settings)).run((db) => future.execute(db));
    await expect(Database.open(settings)).rejects.toThrow(/was written by a newer aenv; run that release/);
  });

  test("another fleet's database is refused", async () => {
    const database = await empty();
    const bind = (secret, id) => bindFleet(database, new ClusterSecret(secret.repeat(32)), { id });
    await Promise.all([bind('a', 'ours'), bind('a', 'ours')]);
    await expect(bind('b', 'ours')).rejects.toThrow(/belongs to another cluster secret or Temporal namespace/);
    await expect(bind('a', 'theirs')).rejects.toThrow(/belongs to another/);
  });
});

describe('only SQLite', () => {
  test('its files are private, and a commit is synced', async () => {
    const settings = await ENGINES.SQLite();
    const database = await opened(settings);
    await database.run((db) => setMeta(db, 'key', 'value'));
    const folder = dirname(sqlitePath(settings.home));
    expect(readdirSync(folder).map((name) => statSync(join(folder, name)).mode & 0o777)).toEqual([0o600, 0o600, 0o600]);
    const { rows } = await database.run((db) => sql`select * from pragma_journal_mode, pragma_synchronous`.execute(db));
    expect(rows).toEqual([{ journal_mode: 'wal', synchronous: 2 }]);
  });

  test('a full file is an outage that passes', async () => {
    const database = await opened(await ENGINES.SQLite());
    const limit = (pages) => database.run((db) => sql`pragma max_page_count = ${sql.lit(pages)}`.execute(db));
    const write = () => database.transaction((db) => setMeta(db, 'large', 'x'.repeat(1e6)));
    await limit(1);
    await expect(write()).rejects.toMatchObject(UNAVAILABLE);
    await limit(1e6);
    await write();
  });

  test('a damaged file is named', async () => {
    const { home } = await ENGINES.SQLite();
    mkdirSync(dirname(sqlitePath(home)));
    writeFileSync(sqlitePath(home), 'x'.repeat(4096));
    await expect(Database.open({ home })).rejects.toThrow(
      `${sqlitePath(home)} cannot be used (file is not a database)`,
    );
  });

  test('it prints no warning', async () => {
    const program = `const { Database } = await import(process.argv[1]);
      await (await Database.open({ home: process.argv[2] })).close();`;
    const module = join(import.meta.dirname, '../../db/database.ts');
    const { stderr } = await execa(process.execPath, [
      '--input-type=module',
      '-e',
      program,
      module,
      await folderWith(),
    ]);
    expect(stderr).toBe('');
  });
});

describe('only PostgreSQL', () => {
  test('servers that start at once all migrate it', async () => {
    const settings = await ENGINES.PostgreSQL();
    const all = await Promise.all(Array.from({ length: 6 }, () => opened(settings)));
    await Promise.all(all.map((database) => database.ping()));
  });

  test('a wrong password is reported, and not shown', async () => {
    const databaseUrl = postgres().url.replace(POSTGRES_PASSWORD, 'not-the-password');
    const { message } = await Database.open({ home: '', databaseUrl }).catch((error) => error);
    expect(message).toMatch(/password authentication failed.*check AENV_DATABASE_URL/);
    expect(message).not.toContain('not-the-password');
  });

  test.for([
    ['stop', 'start'],
    ['hang', 'resume'],
  ])('after a %s every call fails, and after a %s they work', async ([fault, repair]) => {
    const database = await opened(await ENGINES.PostgreSQL());
    await database.ping();
    await postgres()[fault]();
    const writes = Array.from({ length: 40 }, (_, n) => database.transaction((db) => setMeta(db, `key${n}`, '')));
    const outcomes = await Promise.allSettled(writes);
    await postgres()[repair]();
    expect(outcomes).toMatchObject(writes.map(() => ({ reason: UNAVAILABLE })));
    await expect.poll(() => database.ping().then(() => true)).toBe(true);
    // One that was still waiting for a connection is never sent.
    expect(await database.run((db) => getMeta(db, 'key39'))).toBeUndefined();
  });
});
