// A server's SQLite database as SQL text, which is small and can be searched.
import { mkdirSync } from 'node:fs';
import { dirname } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { sqlitePath } from '../../db/database.ts';

function insertsOf(db, table) {
  const columns = db.prepare('select name from pragma_table_info(?)').all(table);
  const values = columns.map(({ name }) => `quote("${name}")`).join(` || ',' || `);
  const rows = db.prepare(`select ${values} as text from "${table}"`).all();
  return rows.map(({ text }) => `INSERT INTO "${table}" VALUES(${text})`);
}

/** It reads in one transaction, so the server may go on writing. */
export function dumpDatabase(home) {
  const db = new DatabaseSync(sqlitePath(home), { readOnly: true });
  try {
    db.exec('begin');
    const schema = db.prepare(
      "select type, name, sql from sqlite_schema where name not glob 'sqlite_*' order by rowid",
    );
    const statementsOf = ({ type, name, sql }) => [sql, ...(type === 'table' ? insertsOf(db, name) : [])];
    return `${schema.all().flatMap(statementsOf).join(';\n')};\n`;
  } finally {
    db.close();
  }
}

export function loadDatabase(text, home) {
  mkdirSync(dirname(sqlitePath(home)));
  const db = new DatabaseSync(sqlitePath(home), { enableForeignKeyConstraints: false });
  try {
    db.exec(`begin; ${text} commit`);
  } finally {
    db.close();
  }
}
