// The outbox of events, webhooks' attempts and the audit log: one contract for both engines.
import { randomUUID } from 'node:crypto';
import { describe, expect, test } from 'vitest';
import { listAuditEntries, pruneAuditLog, putAuditEntry } from '../../db/audit.ts';
import { claimEvents, markDispatched, pruneEvents } from '../../db/events.ts';
import { deliveryStats, listDeliveries, putAttempt } from '../../db/webhook-attempts.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { withEngines } from '../support/engines.ts';
import { emptyDatabase, event, factsWith, iso, ms, setHour } from '../support/usage.ts';

const { ENGINES } = withEngines();

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  const empty = async () => emptyDatabase(await ENGINES[engine]());

  test('an event is claimed by one at a time, until it has been dispatched', async () => {
    const { database, record } = await empty();
    await record(factsWith(), ...[0, 1, 2, 3, 4, 5].map((hour) => event('updated', hour, 0)));
    const claim = async (limit) => (await claimEvents(database, limit, 60_000)).map(({ id }) => id);
    const claimed = [...(await Promise.all([claim(2), claim(2), claim(2)])).flat(), ...(await claim(9))];
    expect([claimed.length, new Set(claimed).size, await claim(9)]).toEqual([6, 6, []]);
    await markDispatched(database, claimed.slice(1));
    setHour(25);
    expect(await claim(9)).toEqual([claimed[0]]);
  });

  test("a webhook's attempts are paged by event, filtered, counted by the hour, and expire", async () => {
    const { database, record, feed } = await empty();
    await record(factsWith(), ...Array.from({ length: 13 }, (_, hour) => event(hour ? 'updated' : 'created', hour, 0)));
    const [events, webhookId] = [await feed(), randomUUID()];
    const attempt = (of, hour, more) =>
      putAttempt(database, of, {
        ...{ id: randomUUID(), teamId: DEFAULT_TEAM_ID, webhookId, eventId: of.id, sandboxId: of.sandbox_id },
        ...{ eventType: of.type, status: 'success', durationMs: 10, requestUrl: '', requestHeaders: '{}' },
        ...{ timestamp: iso(hour), responseBody: '\0', ...more },
      });
    for (const each of events) await attempt(each, 21);
    await attempt(events[0], 20.5, { status: 'failed', durationMs: 150 });
    await attempt(events[1], 21, { webhookId: randomUUID() });
    const list = (query) => listDeliveries(database, webhookId, { orderAsc: true, limit: 99, ...query });
    const idsOf = ({ deliveries }) => deliveries.map(({ eventId }) => eventId);

    const first = await list({ orderAsc: false, limit: 12 });
    const last = await list({ orderAsc: false, limit: 12, after: first.next });
    expect([[...idsOf(first), ...idsOf(last)].reverse(), last.next]).toEqual([events.map(({ id }) => id), undefined]);
    expect(last.deliveries[0].attempts.map(({ status }) => status)).toEqual(['failed', 'success']);
    expect(JSON.parse(last.deliveries[0].attempts[0].requestBody)).toEqual(events[0]);
    for (const filter of [{ statuses: ['failed'] }, { types: ['sandbox.lifecycle.created'] }, { end: ms(21) }]) {
      expect(idsOf(await list(filter))).toEqual([events[0].id]);
    }

    const stats = (start) => deliveryStats(database, webhookId, { start: ms(start), end: ms(24) });
    expect(await stats(0)).toEqual({
      ...{ total: 14, failed: 1, durationMs: { minimum: 10, average: 20, maximum: 150 } },
      buckets: [
        { timestamp: iso(20), total: 1, failed: 1, durationMs: { minimum: 150, average: 150, maximum: 150 } },
        { timestamp: iso(21), total: 13, failed: 0, durationMs: { minimum: 10, average: 10, maximum: 10 } },
      ],
    });
    expect(await stats(22)).toEqual({
      total: 0,
      failed: 0,
      durationMs: { minimum: 0, average: 0, maximum: 0 },
      buckets: [],
    });
    setHour(7 * 24 + 11.5);
    expect([idsOf(await list()), (await stats(0)).total]).toEqual([[events[12].id], 1]);
    await pruneEvents(database);
    expect(await database.run((db) => db.selectFrom('webhook_attempts').select('id').execute())).toHaveLength(1);
  });

  test('the audit log is paged, filtered and pruned', async () => {
    const { database } = await empty();
    const entries = [3, 2, 1].map((hour) => ({
      ...{ timestamp: iso(hour), key: `key${hour % 2}`, team: 'default', teamID: DEFAULT_TEAM_ID },
      ...{ action: 'POST /keys', subject: '\0', details: {}, failed: false },
    }));
    for (const entry of [...entries, ...entries]) await putAuditEntry(database, entry.timestamp, entry);
    const list = (query) => listAuditEntries(database, { limit: 2, ...query });
    const first = await list();
    expect([first.entries, await list({ after: first.next })]).toEqual([
      entries.slice(0, 2),
      { entries: [entries[2]] },
    ]);
    expect(await list({ key: 'key1' })).toEqual({ entries: [entries[0], entries[2]] });
    expect(await list({ since: ms(2), until: ms(3) })).toEqual({ entries: [entries[1]] });
    await pruneAuditLog(database, ms(3));
    expect(await list()).toEqual({ entries: [entries[0]] });
  });
});
