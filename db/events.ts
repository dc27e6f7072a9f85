// The event feed. It is also the outbox of webhooks: an event is due until its deliveries have been started.
import type { Kysely } from 'kysely';
import type { LifecycleEvent } from '../domain/events.ts';
import { EVENT_KEEP_MS, type EventType, FeedEvent, feedEventOf } from '../domain/feed.ts';
import type { SandboxFacts } from '../domain/sandbox.ts';
import { deleteBefore } from './batches.ts';
import type { Database } from './database.ts';
import type { Tables } from './tables.ts';

export interface FeedQuery {
  teamId: string;
  sandboxId?: string;
  types?: EventType[];
  orderAsc: boolean;
  offset: number;
  limit: number;
}

export const oldestKept = (): number => Date.now() - EVENT_KEEP_MS;

const eventIn = ({ event }: { event: string }): FeedEvent => FeedEvent.parse(JSON.parse(event));

/** Leaves out those that are known, or that have expired. */
export async function putEvents(db: Kysely<Tables>, facts: SandboxFacts, events: LifecycleEvent[]): Promise<void> {
  const rows = events
    .filter(({ at }) => Date.parse(at) >= oldestKept())
    .map((each) => {
      const event = feedEventOf(facts, each);
      const { id, type, sandbox_id, sandbox_team_id: team_id } = event;
      const [at, { revision }] = [Date.parse(each.at), each];
      return { id, team_id, sandbox_id, type, at, revision, due_at: Date.now(), event: JSON.stringify(event) };
    });
  if (rows.length === 0) return;
  await db
    .insertInto('events')
    .values(rows)
    .onConflict((conflict) => conflict.doNothing())
    .execute();
}

export async function listEvents(database: Database, query: FeedQuery): Promise<FeedEvent[]> {
  const { teamId, sandboxId, types, offset, limit } = query;
  const order = query.orderAsc ? 'asc' : 'desc';
  const rows = await database.run((db) => {
    let select = db.selectFrom('events').select('event').where('team_id', '=', teamId).where('at', '>=', oldestKept());
    if (sandboxId !== undefined) select = select.where('sandbox_id', '=', sandboxId);
    if (types?.length) select = select.where('type', 'in', types);
    return select
      .orderBy('at', order)
      .orderBy('revision', order)
      .orderBy('id', order)
      .limit(limit)
      .offset(offset)
      .execute();
  });
  return rows.map(eventIn);
}

/** Takes events that are due. Unless they are marked as dispatched, they are due again after `leaseMs`. */
export async function claimEvents(database: Database, limit: number, leaseMs: number): Promise<FeedEvent[]> {
  const now = Date.now();
  const rows = await database.run((db) =>
    db
      .updateTable('events')
      .set({ due_at: now + leaseMs })
      .where('id', 'in', db.selectFrom('events').select('id').where('due_at', '<=', now).orderBy('due_at').limit(limit))
      .where('due_at', '<=', now)
      .returning('event')
      .execute(),
  );
  return rows.map(eventIn);
}

export async function markDispatched(database: Database, ids: string[]): Promise<void> {
  if (ids.length === 0) return;
  await database.run((db) => db.updateTable('events').set({ due_at: null }).where('id', 'in', ids).execute());
}

/** The attempts at their deliveries go with them. */
export const pruneEvents = (database: Database): Promise<void> =>
  deleteBefore(database, { table: 'events', key: 'id', time: 'at' }, oldestKept());
