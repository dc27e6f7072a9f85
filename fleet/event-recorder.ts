import type { Kysely } from 'kysely';
import type { Database } from '../db/database.ts';
import { putEvents } from '../db/events.ts';
import { addSandbox, cutRuns, endSandbox, OPEN, putRun, type Run, runOf } from '../db/runs.ts';
import type { Tables } from '../db/tables.ts';
import type { LifecycleEvent } from '../domain/events.ts';
import {
  CLIENT_STATE,
  ENDED_BY_OPERATOR,
  resourcesOf,
  type Sandbox,
  type SandboxFacts,
  type SandboxStatus,
} from '../domain/sandbox.ts';

/** How a sandbox's workflow closed. */
export interface Closing {
  at: number;
  /** It was given no chance to tell of its end. */
  terminated: boolean;
}

const touchesRun = ({ type, endsRun = false }: LifecycleEvent): boolean =>
  type === 'created' || type === 'resumed' || endsRun;

/** Whether its latest run is going on, or went on until its end. Only a paused sandbox has `keptMemory`. */
export const isInRun = ({ state, runStartedAt, keptMemory }: SandboxStatus): boolean =>
  state === 'ended' ? runStartedAt !== undefined && keptMemory === undefined : CLIENT_STATE[state] === 'running';

/** Runs never overlap. An earlier one may have lost its end, or be this one, from when its start was unknown. */
const cutEarlierRuns = (db: Kysely<Tables>, facts: SandboxFacts, { run }: Run): Promise<void> =>
  cutRuns(db, facts, { run, at: run });

const closeRuns = (db: Kysely<Tables>, facts: SandboxFacts, at: number): Promise<void> =>
  cutRuns(db, facts, { run: OPEN, at }, true);

/**
 * A create, a pause or a resume is answered once the host confirms, so an end can reach the workflow before that outcome
 * does. This gives the events of both, if the sandbox's row shows an outcome that `ending` does not know of.
 */
export function withOvertaken(ending: LifecycleEvent, row: SandboxStatus): LifecycleEvent[] | undefined {
  const { state, revision, runStartedAt, size } = row;
  if (revision !== ending.revision - 1) return undefined;
  const run = { runStartedAt, size };
  if (state === 'paused' && ending.endsRun) {
    return [
      { type: 'paused', at: ending.at, revision, ...run, endsRun: true },
      { ...ending, endsRun: undefined },
    ];
  }
  if (state !== 'running' || ending.endsRun || runStartedAt === undefined) return undefined;
  const type = revision === 0 ? 'created' : 'resumed';
  return [
    { type, at: runStartedAt, revision, ...run },
    { ...ending, ...run, endsRun: true },
  ];
}

/** Stores a sandbox's events in the feed, and what they mean for usage. They may come twice. */
export async function recordEvents(database: Database, facts: SandboxFacts, events: LifecycleEvent[]): Promise<void> {
  if (!events.some((event) => touchesRun(event) || event.end)) {
    return database.run((db) => putEvents(db, facts, events));
  }
  await database.transaction(async (db) => {
    const isNew = await addSandbox(db, facts);
    for (const event of events) {
      const run = { run: runOf(event), at: Date.parse(event.at), size: event.size ?? facts.resources };
      if (touchesRun(event)) await putRun(db, facts, run, event.endsRun);
      if (touchesRun(event) && !isNew) await cutEarlierRuns(db, facts, run);
      if (event.end && !event.endsRun) await closeRuns(db, facts, run.at);
      if (event.end) await endSandbox(db, facts, run.at, event.end.reason);
    }
    await putEvents(db, facts, events);
  });
}

/**
 * Makes up for events that never came, from what a workflow's memo shows: after a termination, an upgrade, or the loss
 * of the database. The memo may be stale, so this changes nothing that an event has said.
 */
export async function recordMemo(database: Database, sandbox: Sandbox, closing?: Closing): Promise<void> {
  const { facts, status } = sandbox;
  if (!closing && (status.state === 'starting' || status.state === 'ended')) return;
  const run = { run: runOf(status), at: closing?.at ?? Date.now(), size: resourcesOf(sandbox) };
  const inRun = isInRun(status);
  await database.transaction(async (db) => {
    const isNew = await addSandbox(db, facts);
    if (inRun && (isNew || run.run > 0)) {
      await putRun(db, facts, run);
      await cutEarlierRuns(db, facts, run);
    }
    // When it was paused is not known, but it was before its TTL ran out.
    if (!inRun) await cutRuns(db, facts, { run: run.run + 1, at: Math.min(run.at, Date.parse(status.endAt)) }, true);
    if (!closing) return;
    await closeRuns(db, facts, run.at);
    const { end = ENDED_BY_OPERATOR, revision, runStartedAt, size } = status;
    if (!(await endSandbox(db, facts, run.at, end.reason)) || !closing.terminated) return;
    const at = new Date(run.at).toISOString();
    await putEvents(db, facts, [
      { type: 'killed', at, revision: revision + 1, runStartedAt, size, end, endsRun: inRun },
    ]);
  });
}

/** For a sandbox that Temporal does not know, whose hours would otherwise grow for ever. */
export const recordLoss = (database: Database, facts: SandboxFacts): Promise<void> =>
  database.run((db) => closeRuns(db, facts, Date.now()));
