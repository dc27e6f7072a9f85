// Writes what usage is added up from. Each write may come twice, and in any order.
import { hash } from 'node:crypto';
import { type Kysely, type RawBuilder, sql } from 'kysely';
import type { Size } from '../domain/machine.ts';
import { type EndReason, type SandboxFacts, uidOf } from '../domain/sandbox.ts';
import { teamIdOf } from '../domain/teams.ts';
import { MAX_GROUP_LENGTH } from '../domain/usage.ts';
import { deleteBefore } from './batches.ts';
import type { Database } from './database.ts';
import type { Tables, UsageGroups } from './tables.ts';

type Db = Kysely<Tables>;

/** The end of a run that has none yet, so that one range of an index has all the runs that reach into a window. */
export const OPEN = Number.MAX_SAFE_INTEGER - 1;

export interface Run {
  /** `runOf` its status. */
  run: number;
  /** When it was seen. A run whose start is unknown counts from then. */
  at: number;
  size: Size;
}

/** What tells a sandbox's runs apart, and orders them: the start, or 0 if the run is older than the record of starts. */
export const runOf = ({ runStartedAt }: { runStartedAt?: string }): number =>
  runStartedAt === undefined ? 0 : Date.parse(runStartedAt);

/** The hosts' clocks give the starts and Temporal's the ends, so an end could come before its start. */
const notBeforeStart = (at: number): RawBuilder<number> =>
  sql<number>`case when runs.started_at > ${at} then runs.started_at else ${at} end`;

const groupsOf = (facts: SandboxFacts): UsageGroups => ({
  team_id: teamIdOf(facts),
  key_name: facts.key ?? null,
  template_id: facts.templateId,
  template_name: facts.templateName ?? null,
});

/** It comes before the sandbox's other writes. False if the sandbox was known. */
export async function addSandbox(db: Db, facts: SandboxFacts): Promise<boolean> {
  const uid = uidOf(facts);
  const added = await db
    .insertInto('usage_sandboxes')
    .values({ uid, ...groupsOf(facts) })
    .onConflict((conflict) => conflict.doNothing())
    .returning('uid')
    .executeTakeFirst();
  const pairs = Object.entries(facts.metadata).map(([name, value]) => ({
    uid,
    name: nameHash(name),
    value: JSON.stringify(value.slice(0, MAX_GROUP_LENGTH)),
  }));
  if (added && pairs.length > 0) await db.insertInto('usage_metadata').values(pairs).execute();
  return added !== undefined;
}

/** PostgreSQL indexes no long text, and stores no NUL. */
export const nameHash = (name: string): string => hash('sha256', JSON.stringify(name)).slice(0, 32);

/** With `ends`, the run ended `at`, whatever had been estimated. */
export async function putRun(db: Db, facts: SandboxFacts, { run, at, size }: Run, ends = false): Promise<void> {
  const started_at = run || at;
  await db
    .insertInto('runs')
    .values({
      uid: uidOf(facts),
      run,
      ...groupsOf(facts),
      started_at,
      ended_at: ends ? Math.max(started_at, at) : OPEN,
      cpus: size.cpuCount,
      memory_mib: size.memoryMiB,
    })
    .onConflict((conflict) =>
      ends ? conflict.columns(['uid', 'run']).doUpdateSet({ ended_at: notBeforeStart(at) }) : conflict.doNothing(),
    )
    .execute();
}

/** Estimates an end: `at`, for the runs before `run` that reach past it, or with `onlyOpen` for those that have none. */
export async function cutRuns(db: Db, facts: SandboxFacts, cut: Omit<Run, 'size'>, onlyOpen = false): Promise<void> {
  await db
    .updateTable('runs')
    .set({ ended_at: notBeforeStart(cut.at) })
    .where('uid', '=', uidOf(facts))
    .where('run', '<', cut.run)
    .where('ended_at', '>=', onlyOpen ? OPEN : cut.at)
    .execute();
}

/** False if its end was known. */
export async function endSandbox(db: Db, facts: SandboxFacts, at: number, reason: EndReason): Promise<boolean> {
  const { numUpdatedRows } = await db
    .updateTable('usage_sandboxes')
    .set({ ended_at: at, end_reason: reason })
    .where('uid', '=', uidOf(facts))
    .where('ended_at', 'is', null)
    .executeTakeFirstOrThrow();
  return numUpdatedRows > 0;
}

/** By the sandbox's uid. */
export async function openRuns(database: Database): Promise<Map<string, number>> {
  const rows = await database.run((db) =>
    db.selectFrom('runs').select(['uid', 'run']).where('ended_at', '=', OPEN).execute(),
  );
  return new Map(rows.map(({ uid, run }) => [uid, run]));
}

export async function pruneUsage(database: Database, before: number): Promise<void> {
  await deleteBefore(database, { table: 'usage_sandboxes', key: 'uid', time: 'ended_at' }, before);
  await deleteBefore(database, { table: 'runs', key: 'uid', time: 'ended_at' }, before);
}
