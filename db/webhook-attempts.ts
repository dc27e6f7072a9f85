import { type Kysely, sql } from 'kysely';
import type { EventType, FeedEvent } from '../domain/feed.ts';
import { Attempt, type AttemptStatus, type DeliveryStats, type DeliveryView } from '../domain/webhooks.ts';
import { slicesOf } from './batches.ts';
import type { Database } from './database.ts';
import { oldestKept } from './events.ts';
import type { Cursor } from './sandbox-lists.ts';
import type { Tables } from './tables.ts';

const HOUR_MS = 3_600_000;
const MAX_REQUEST_BODY = 64 << 10;
/** A page ends early once its bodies and headers are this long. */
const PAGE_LENGTH = 8 << 20;
const EVENTS_AT_ONCE = 10;

/** Of attempts, in milliseconds. The end is exclusive. */
export interface Window {
  start: number;
  end: number;
}

export interface DeliveryQuery extends Partial<Window> {
  statuses?: AttemptStatus[];
  types?: EventType[];
  orderAsc: boolean;
  limit: number;
  after?: Cursor;
}

/** The request's body is the event's, which is stored once. Fails if the database has lost that. */
export async function putAttempt(
  database: Database,
  event: FeedEvent,
  attempt: Omit<Attempt, 'requestBody'>,
): Promise<void> {
  const row = {
    event_id: event.id,
    id: attempt.id,
    webhook_id: attempt.webhookId,
    event_at: Date.parse(event.timestamp),
    event_type: event.type,
    at: Date.parse(attempt.timestamp),
    status: attempt.status,
    duration_ms: attempt.durationMs,
    attempt: JSON.stringify(attempt),
  };
  await database.run((db) => db.insertInto('webhook_attempts').values(row).execute());
}

function matching(db: Kysely<Tables>, webhookId: string, query: DeliveryQuery) {
  const { start = 0, end = Number.MAX_SAFE_INTEGER, statuses, types } = query;
  let select = db
    .selectFrom('webhook_attempts')
    .where('webhook_id', '=', webhookId)
    .where('event_at', '>=', oldestKept());
  if (statuses?.length) select = select.where('status', 'in', statuses);
  if (types?.length) select = select.where('event_type', 'in', types);
  return select.where('webhook_attempts.at', '>=', start).where('webhook_attempts.at', '<', end);
}

/** The attempts that match, by event, in the order of the events. */
export async function listDeliveries(
  database: Database,
  webhookId: string,
  query: DeliveryQuery,
): Promise<{ deliveries: DeliveryView[]; next?: Cursor }> {
  const { orderAsc, limit, after } = query;
  const order = orderAsc ? 'asc' : 'desc';
  const events = await database.run((db) => {
    let select = matching(db, webhookId, query).select(['event_at as time', 'event_id as id']).distinct();
    if (after) {
      select = select.where((eb) =>
        eb(eb.refTuple('event_at', 'event_id'), orderAsc ? '>' : '<', eb.tuple(after.time, after.id)),
      );
    }
    return select
      .orderBy('event_at', order)
      .orderBy('event_id', order)
      .limit(limit + 1)
      .execute();
  });
  const deliveries: DeliveryView[] = [];
  let [read, length] = [0, 0];
  while (read < Math.min(limit, events.length) && length < PAGE_LENGTH) {
    const ids = events.slice(read, Math.min(limit, read + EVENTS_AT_ONCE)).map(({ id }) => id);
    read += ids.length;
    const rows = await database.run((db) =>
      matching(db, webhookId, query)
        .innerJoin('events', 'events.id', 'event_id')
        .select(['event_id', 'attempt', 'event'])
        .where('event_id', 'in', ids)
        .orderBy('webhook_attempts.at')
        .execute(),
    );
    length += rows.reduce((sum, { attempt, event }) => sum + attempt.length + event.length, 0);
    for (const id of ids) {
      const attempts = rows
        .filter(({ event_id }) => event_id === id)
        .map(({ attempt, event }) =>
          Attempt.parse({ ...JSON.parse(attempt), requestBody: event.slice(0, MAX_REQUEST_BODY) }),
        );
      const [first] = attempts;
      if (first) deliveries.push({ eventId: id, eventType: first.eventType, sandboxId: first.sandboxId, attempts });
    }
  }
  return { deliveries, next: read < events.length ? events[read - 1] : undefined };
}

type Sums = Record<'hour' | 'total' | 'failed' | 'minimum' | 'maximum' | 'duration', number>;

function figuresOf(parts: Sums[]): Omit<DeliveryStats, 'buckets'> {
  const all = (name: keyof Sums): number[] => (parts.length > 0 ? parts.map((part) => part[name]) : [0]);
  const sum = (name: keyof Sums): number => all(name).reduce((a, b) => a + b);
  const [minimum, maximum] = [Math.min(...all('minimum')), Math.max(...all('maximum'))];
  const average = sum('duration') / (sum('total') || 1);
  return { total: sum('total'), failed: sum('failed'), durationMs: { minimum, average, maximum } };
}

export async function deliveryStats(database: Database, webhookId: string, window: Window): Promise<DeliveryStats> {
  const parts: Sums[] = [];
  const span = { time: 'at', where: sql<boolean>`webhook_id = ${webhookId}`, from: window.start, to: window.end };
  for await (const slice of slicesOf(database, { table: 'webhook_attempts', ...span })) {
    const query = sql<Sums>`select at / ${sql.lit(HOUR_MS)} as hour, count(*) as total,
      count(*) filter (where status = 'failed') as failed,
      min(duration_ms) as minimum, max(duration_ms) as maximum, sum(duration_ms) as duration
      from webhook_attempts where ${slice} and event_at >= ${oldestKept()} group by 1 order by 1`;
    parts.push(...(await database.run((db) => query.execute(db))).rows);
  }
  const buckets = [...new Set(parts.map(({ hour }) => hour))].map((hour) => ({
    timestamp: new Date(hour * HOUR_MS).toISOString(),
    ...figuresOf(parts.filter((part) => part.hour === hour)),
  }));
  return { ...figuresOf(parts), buckets };
}
