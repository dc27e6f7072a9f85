import { type Kysely, type RawBuilder, sql } from 'kysely';
import { resourcesOf } from '../domain/sandbox.ts';
import { DEFAULT_TEAM_ID } from '../domain/teams.ts';
import type { ColumnTypes, Engine } from './engine.ts';
import { OPEN } from './runs.ts';
import { sandboxOf } from './sandboxes.ts';

type Migration = (db: Kysely<unknown>, types: ColumnTypes, engine: Engine) => Promise<void>;

/** In the order of their names. One that has been released never changes. */
export const MIGRATIONS: Record<string, Migration> = {
  '001-meta': (db, { text }) =>
    db.schema
      .createTable('meta')
      .addColumn('key', text, (column) => column.primaryKey())
      .addColumn('value', text, (column) => column.notNull())
      .execute(),

  async '002-sandboxes'({ schema }, { text, integer }) {
    await schema
      .createTable('sandboxes')
      .addColumn('id', text, (column) => column.primaryKey())
      .addColumn('started_at', integer, (column) => column.notNull())
      .addColumn('template_id', text, (column) => column.notNull())
      .addColumn('revision', integer, (column) => column.notNull())
      .addColumn('state', text, (column) => column.notNull())
      .addColumn('host', text, (column) => column.notNull())
      .addColumn('ended_at', integer)
      .addColumn('status', text, (column) => column.notNull())
      .addColumn('facts', text, (column) => column.notNull())
      .execute();
    // Partial, so that a list costs no more as ended sandboxes pile up.
    for (const first of [[], ['state'], ['template_id'], ['host', 'state']]) {
      await schema
        .createIndex(['sandboxes_open', ...first].join('_'))
        .on('sandboxes')
        .columns([...first, 'started_at', 'id'])
        .where(sql.ref('ended_at'), 'is', null)
        .execute();
    }
    await schema
      .createIndex('sandboxes_ended')
      .on('sandboxes')
      .column('ended_at')
      .where('ended_at', 'is not', null)
      .execute();
    await schema
      .createTable('sandbox_metadata')
      .addColumn('sandbox_id', text, (column) => column.notNull().references('sandboxes.id').onDelete('cascade'))
      .addColumn('started_at', integer, (column) => column.notNull())
      .addColumn('pair', text, (column) => column.notNull())
      .addPrimaryKeyConstraint('sandbox_metadata_key', ['sandbox_id', 'started_at', 'pair'])
      .execute();
    await schema.createIndex('sandbox_metadata_pair').on('sandbox_metadata').column('pair').execute();
  },

  '003-hosts': (db, { text, integer }) =>
    db.schema
      .createTable('hosts')
      .addColumn('name', text, (column) => column.primaryKey())
      .addColumn('revision', integer, (column) => column.notNull())
      .addColumn('record', text, (column) => column.notNull())
      .execute(),

  '004-load': (db, { integer }) =>
    db.schema
      .createTable('load_steps')
      .addColumn('time', integer, (column) => column.primaryKey())
      .addColumn('running', integer, (column) => column.notNull())
      .addColumn('started', integer, (column) => column.notNull())
      .execute(),

  async '005-ended'(db, { text }) {
    await db.schema.alterTable('sandboxes').addColumn('end_reason', text).execute();
    for (const reason of ['killed', 'timeout', 'out-of-memory', 'machine-failed', 'host-lost', 'start-failed']) {
      await sql`update sandboxes set end_reason = ${reason} where status like ${`%"reason":"${reason}"%`}`.execute(db);
    }
    for (const first of [[], ['end_reason'], ['template_id']]) {
      await db.schema
        .createIndex(['sandboxes_past', ...first].join('_'))
        .on('sandboxes')
        .columns([...first, 'started_at', 'id'])
        .where(sql.ref('ended_at'), 'is not', null)
        .execute();
    }
  },

  async '006-teams'(db, { text, integer }) {
    const { schema } = db;
    for (const [name, type, value] of [
      ['team_id', text, DEFAULT_TEAM_ID],
      ['cpus', integer, 0],
      ['memory_mib', integer, 0],
    ] as const) {
      await schema
        .alterTable('sandboxes')
        .addColumn(name, type, (column) => column.notNull().defaultTo(value))
        .execute();
    }
    const open = sql<{
      id: string;
      facts: string;
      status: string;
    }>`select id, facts, status from sandboxes where ended_at is null`;
    for (const { id, facts, status } of (await open.execute(db)).rows) {
      const { cpuCount, memoryMiB } = resourcesOf(sandboxOf({ facts, status }));
      await sql`update sandboxes set cpus = ${cpuCount}, memory_mib = ${memoryMiB} where id = ${id}`.execute(db);
    }
    // The second also answers a quota's sums by itself.
    for (const [name, ended, columns] of [
      ['open_team', 'is', ['started_at', 'id']],
      ['open_team_state', 'is', ['state', 'started_at', 'id', 'cpus', 'memory_mib']],
      ['past_team', 'is not', ['started_at', 'id']],
      ['past_team_end_reason', 'is not', ['end_reason', 'started_at', 'id']],
    ] as const) {
      await schema
        .createIndex(`sandboxes_${name}`)
        .on('sandboxes')
        .columns(['team_id', ...columns])
        .where(sql.ref('ended_at'), ended, null)
        .execute();
    }
    await schema
      .createTable('reservations')
      .addColumn('id', text, (column) => column.notNull())
      .addColumn('sandbox_id', text, (column) => column.notNull())
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('cpus', integer, (column) => column.notNull())
      .addColumn('memory_mib', integer, (column) => column.notNull())
      .addColumn('expires_at', integer, (column) => column.notNull())
      .addPrimaryKeyConstraint('reservations_key', ['id', 'sandbox_id'])
      .execute();
    await schema
      .createTable('team_load')
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('time', integer, (column) => column.notNull())
      .addColumn('running', integer, (column) => column.notNull())
      .addColumn('started', integer, (column) => column.notNull())
      .addPrimaryKeyConstraint('team_load_key', ['team_id', 'time'])
      .execute();
    await schema.createIndex('team_load_time').on('team_load').column('time').execute();
    await sql`insert into team_load select ${sql.lit(DEFAULT_TEAM_ID)}, time, running, started from load_steps`.execute(
      db,
    );
    await schema.dropTable('load_steps').execute();
  },

  async '007-usage'({ schema }, { text, integer }) {
    await schema
      .createTable('usage_sandboxes')
      .addColumn('uid', text, (column) => column.primaryKey())
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('key_name', text)
      .addColumn('template_id', text, (column) => column.notNull())
      .addColumn('template_name', text)
      .addColumn('ended_at', integer)
      .addColumn('end_reason', text)
      .execute();
    await schema
      .createTable('usage_metadata')
      .addColumn('uid', text, (column) => column.notNull().references('usage_sandboxes.uid').onDelete('cascade'))
      .addColumn('name', text, (column) => column.notNull())
      .addColumn('value', text, (column) => column.notNull())
      .addPrimaryKeyConstraint('usage_metadata_key', ['uid', 'name'])
      .execute();
    await schema
      .createTable('runs')
      .addColumn('uid', text, (column) => column.notNull().references('usage_sandboxes.uid').onDelete('cascade'))
      .addColumn('run', integer, (column) => column.notNull())
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('started_at', integer, (column) => column.notNull())
      .addColumn('ended_at', integer, (column) => column.notNull())
      .addColumn('cpus', integer, (column) => column.notNull())
      .addColumn('memory_mib', integer, (column) => column.notNull())
      .addPrimaryKeyConstraint('runs_key', ['uid', 'run'])
      .execute();
    for (const table of ['usage_sandboxes', 'runs']) {
      for (const first of [[], ['team_id']]) {
        await schema
          .createIndex([table, ...first, 'ended'].join('_'))
          .on(table)
          .columns([...first, 'ended_at'])
          .where('ended_at', 'is not', null)
          .execute();
      }
    }
    await schema
      .createTable('audit_log')
      .addColumn('id', text, (column) => column.primaryKey())
      .addColumn('at', integer, (column) => column.notNull())
      .addColumn('key_name', text, (column) => column.notNull())
      .addColumn('entry', text, (column) => column.notNull())
      .execute();
    await schema.createIndex('audit_log_at').on('audit_log').columns(['at', 'id']).execute();
    await schema.createIndex('audit_log_key').on('audit_log').columns(['key_name', 'at', 'id']).execute();
  },

  async '008-events'({ schema }, { text, integer }) {
    await schema
      .createTable('events')
      .addColumn('id', text, (column) => column.primaryKey())
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('sandbox_id', text, (column) => column.notNull())
      .addColumn('type', text, (column) => column.notNull())
      .addColumn('at', integer, (column) => column.notNull())
      .addColumn('revision', integer, (column) => column.notNull())
      .addColumn('due_at', integer)
      .addColumn('event', text, (column) => column.notNull())
      .execute();
    for (const first of [['team_id'], ['team_id', 'sandbox_id']]) {
      await schema
        .createIndex(['events', ...first].join('_'))
        .on('events')
        .columns([...first, 'at', 'revision', 'id'])
        .execute();
    }
    await schema.createIndex('events_at').on('events').columns(['at']).execute();
    await schema.createIndex('events_due').on('events').columns(['due_at']).where('due_at', 'is not', null).execute();
    await schema
      .createTable('webhook_attempts')
      .addColumn('event_id', text, (column) => column.notNull().references('events.id').onDelete('cascade'))
      .addColumn('id', text, (column) => column.notNull())
      .addColumn('webhook_id', text, (column) => column.notNull())
      .addColumn('event_at', integer, (column) => column.notNull())
      .addColumn('event_type', text, (column) => column.notNull())
      .addColumn('at', integer, (column) => column.notNull())
      .addColumn('status', text, (column) => column.notNull())
      .addColumn('duration_ms', integer, (column) => column.notNull())
      .addColumn('attempt', text, (column) => column.notNull())
      .addPrimaryKeyConstraint('webhook_attempts_key', ['event_id', 'id'])
      .execute();
    await schema
      .createIndex('webhook_attempts_event')
      .on('webhook_attempts')
      .columns(['webhook_id', 'event_at', 'event_id'])
      .execute();
    await schema.createIndex('webhook_attempts_at').on('webhook_attempts').columns(['webhook_id', 'at']).execute();
  },

  async '009-stored-objects'({ schema }, { text, integer }) {
    await schema
      .createTable('stored_objects')
      .addColumn('team_id', text, (column) => column.notNull())
      .addColumn('key', text, (column) => column.notNull())
      .addColumn('bytes', integer, (column) => column.notNull())
      .addColumn('template_id', text, (column) => column.notNull())
      .addColumn('public_since', integer)
      .addColumn('written_at', integer, (column) => column.notNull())
      .addPrimaryKeyConstraint('stored_objects_key', ['team_id', 'key'])
      .execute();
    await schema
      .createIndex('stored_objects_public')
      .on('stored_objects')
      .columns(['key', 'public_since'])
      .where('public_since', 'is not', null)
      .execute();
  },

  async '011-console'(db, { text, integer }) {
    const { schema } = db;
    await schema.alterTable('sandboxes').addColumn('ancestor_id', text).execute();
    for (let after: string | undefined = ''; after !== undefined;) {
      const forks: RawBuilder<{ id: string; facts: string; status: string }> = sql`select id, facts, status
        from sandboxes where id > ${after} and facts like '%"parent":%' order by id limit 1000`;
      const { rows } = await forks.execute(db);
      for (const row of rows) {
        await sql`update sandboxes set ancestor_id = ${sandboxOf(row).facts.parent ?? null} where id = ${row.id}`.execute(
          db,
        );
      }
      after = rows.at(-1)?.id;
    }
    await schema
      .createIndex('sandboxes_ancestor')
      .on('sandboxes')
      .columns(['ancestor_id', 'started_at', 'id'])
      .where(sql.ref('ancestor_id'), 'is not', null)
      .execute();
    await schema.dropIndex('sandbox_metadata_pair').execute();
    await schema
      .createIndex('sandbox_metadata_pair_started')
      .on('sandbox_metadata')
      .columns(['pair', 'started_at', 'sandbox_id'])
      .execute();
    await schema
      .createTable('stats')
      .addColumn('step', integer, (column) => column.notNull())
      .addColumn('scope', text, (column) => column.notNull())
      .addColumn('time', integer, (column) => column.notNull())
      .addColumn('name', text, (column) => column.notNull())
      .addColumn('value', integer, (column) => column.notNull())
      .addPrimaryKeyConstraint('stats_key', ['scope', 'step', 'time', 'name'])
      .execute();
    await schema.createIndex('stats_time').on('stats').columns(['step', 'time']).execute();
    await schema
      .createTable('failed_uploads')
      .addColumn('snapshot_id', text, (column) => column.primaryKey())
      .addColumn('host', text, (column) => column.notNull())
      .addColumn('team_id', text)
      .addColumn('sandbox_id', text)
      .addColumn('error', text, (column) => column.notNull())
      .addColumn('failed_at', integer, (column) => column.notNull())
      .execute();
    await schema.createIndex('failed_uploads_team').on('failed_uploads').columns(['team_id', 'snapshot_id']).execute();
  },

  async '012-usage-days'(db, { text, integer }, engine) {
    const { schema } = db;
    for (const name of ['key_name', 'template_id', 'template_name']) {
      await schema.alterTable('runs').addColumn(name, text).execute();
    }
    await sql`update runs set (key_name, template_id, template_name) =
      (select key_name, template_id, template_name from usage_sandboxes where uid = runs.uid)`.execute(db);
    for (const first of [[], ['team_id']]) {
      await schema
        .createIndex(['runs', ...first, 'overnight'].join('_'))
        .on('runs')
        .columns([...first, 'ended_at'])
        .where(sql<boolean>`started_at / 86400000 <> ended_at / 86400000`)
        .execute();
    }
    const figures = sql`team_id ${text} not null, template_name ${text}, end_reason ${text} not null,
      cpus ${integer} not null, memory_mib ${integer} not null, count ${integer} not null, ms ${integer} not null`;
    for (const statement of [
      sql`create table usage_changes (at ${integer} not null, cause ${text} not null, key_name ${text},
        template_id ${text} not null, ${figures})`,
      sql`create index usage_changes_at on usage_changes (at)`,
      sql`create table usage_days (kind ${text} not null, day ${integer} not null, value ${text} not null, ${figures},
        primary key (kind, day, team_id, value, end_reason, cpus, memory_mib))`,
      sql`create index usage_days_team on usage_days (team_id, kind, day)`,
      sql`create index usage_days_empty on usage_days (day) where count = 0 and ms = 0`,
    ]) {
      await statement.execute(db);
    }
    // It has no key, and PostgreSQL's logical replication would then refuse its deletes.
    if (engine.migration) await sql`alter table usage_changes replica identity full`.execute(db);

    const counted = {
      runs(row: RawBuilder<unknown>, sign: RawBuilder<unknown>) {
        const [start, end] = [sql`${row}.started_at`, sql`${row}.ended_at`];
        const count = sql`(case when ${end} > ${start} and ${start} / 86400000 = ${end} / 86400000 then ${sign} else 0 end)`;
        return sql`'', ${row}.cpus, ${row}.memory_mib, ${count}, ${count} * (${end} - ${start})`;
      },
      usage_sandboxes: (row: RawBuilder<unknown>, sign: RawBuilder<unknown>) =>
        sql`${row}.end_reason, 0, 0, ${sign}, 0`,
    };
    for (const [table, figuresOf] of Object.entries(counted)) {
      function note(cause: string, name: string, from = sql``): RawBuilder<unknown> {
        const row = sql.raw(name);
        return sql`insert into usage_changes select ${row}.ended_at, ${sql.lit(cause)}, ${row}.key_name, ${row}.template_id,
          ${row}.team_id, ${row}.template_name, ${figuresOf(row, sql.lit(name === 'old' ? -1 : 1))}
          ${from} where ${row}.ended_at < ${sql.lit(OPEN)};`;
      }
      await note('insert', table, sql`from ${sql.table(table)}`).execute(db);
      for (const [cause, rows] of Object.entries({ insert: ['new'], update: ['old', 'new'], delete: ['old'] })) {
        const notes = rows.map((row) => note(cause, row));
        const steps = engine.createTrigger({
          name: `${table}_${cause}`,
          event: sql`after ${sql.raw(cause)} on ${sql.table(table)}`,
          statements: sql.join(notes, sql` `),
        });
        for (const step of steps) await step.execute(db);
      }
    }
  },
};
