// Usage, the event feed, webhooks' attempts and the audit log: one contract for both engines.
import { randomUUID } from 'node:crypto';
import * as fc from 'fast-check';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { listAuditEntries, pruneAuditLog, putAuditEntry } from '../../db/audit.ts';
import { Database } from '../../db/database.ts';
import { claimEvents, listEvents, markDispatched, pruneEvents } from '../../db/events.ts';
import { OPEN, openRuns, pruneUsage } from '../../db/runs.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { updateUsageDays } from '../../db/usage-days.ts';
import { sumUsage } from '../../db/usage.ts';
import { deliveryStats, listDeliveries, putAttempt } from '../../db/webhook-attempts.ts';
import { randomId } from '../../domain/ids.ts';
import { uidOf } from '../../domain/sandbox.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { recordEvents, recordLoss, recordMemo } from '../../fleet/event-recorder.ts';
import { Indexer } from '../../fleet/indexer.ts';
import { withEngines } from '../support/engines.ts';

const { ENGINES } = withEngines();

const T0 = Date.parse('2030-01-01T00:00:00Z');
const ms = (hour) => T0 + hour * 3_600_000;
const iso = (hour) => new Date(ms(hour)).toISOString();
const [TEMPLATE, OTHER_TEAM] = [randomId(), randomUUID()];

const factsWith = (facts) => ({
  id: randomId(),
  key: 'ci',
  templateId: TEMPLATE,
  startedAt: iso(0),
  resources: { cpuCount: 2, memoryMiB: 512, diskMiB: 1024 },
  metadata: {},
  onTimeout: 'kill',
  ...facts,
});

/** An event at that hour, of the run that began at `run`. */
const event = (type, hour, run, more) => ({
  type,
  at: iso(hour),
  revision: hour + 1,
  runStartedAt: run === undefined ? undefined : iso(run),
  ...more,
});
const paused = (hour, run) => event('paused', hour, run, { endsRun: true });
const killed = (hour, run, more) => event('killed', hour, run, { endsRun: true, end: { reason: 'killed' }, ...more });
const statusOf = (state, run, more) => ({
  revision: 50,
  state,
  endAt: iso(1000),
  host: 'host-a',
  snapshot: { id: TEMPLATE, host: 'host-a' },
  runStartedAt: run === undefined ? undefined : iso(run),
  ...more,
});
const setHour = (hour) => vi.setSystemTime(ms(hour));

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  async function empty() {
    const database = await Database.open(await ENGINES[engine]());
    setHour(24);
    onTestFinished(() => (vi.useRealTimers(), database.close()));
    const usage = (query) => sumUsage(database, { by: 'team', since: ms(0), until: ms(24), ...query });
    return {
      database,
      usage,
      record: (facts, ...events) => recordEvents(database, facts, events),
      hours: async () => (await usage())[0]?.sandboxHours,
      feed: (query) =>
        listEvents(database, { teamId: DEFAULT_TEAM_ID, orderAsc: true, offset: 0, limit: 99, ...query }),
    };
  }

  test('hours are those of the runs, at the size of each, clipped to the window', async () => {
    const { record, usage } = await empty();
    const size = { cpuCount: 4, memoryMiB: 2048 };
    await record(factsWith(), event('created', 0, 0), paused(2, 0), event('resumed', 10, 10, { size }));
    const figures = async (since, until) =>
      (await usage({ since: ms(since), until: ms(until) })).map((row) => [
        row.runs,
        row.sandboxHours,
        row.cpuHours,
        row.memoryGiBHours,
      ]);
    expect(await figures(0, 24)).toEqual([[2, 16, 60, 29]]);
    expect(await figures(1.5, 11)).toEqual([[2, 1.5, 5, 2.25]]);
    expect(await figures(2, 10)).toEqual([]);
  });

  test('events count once, however often and in whatever order they come', async () => {
    const { record, usage, feed } = await empty();
    const life = [event('created', 0, 0), paused(1, 0), event('resumed', 5, 5), event('updated', 6, 5), killed(7, 5)];
    const [forward, backward, racing] = [factsWith(), factsWith(), factsWith({ metadata: { a: 'b' } })];
    for (const each of [...life, ...life]) await record(forward, each);
    for (const each of life.toReversed()) await record(backward, each);
    await Promise.all([1, 2, 3].map(() => record(racing, ...life)));
    expect(await usage()).toMatchObject([{ runs: 6, sandboxHours: 9, ended: { killed: 3 } }]);
    for (const { id } of [forward, backward, racing]) {
      expect((await feed({ sandboxId: id })).map(({ event_data }) => event_data.revision)).toEqual([1, 2, 6, 7, 8]);
    }
  });

  test('an id that is given again is another sandbox', async () => {
    const { record, usage, feed } = await empty();
    const first = factsWith();
    await record(first, event('created', 0, 0), killed(1, 0));
    await record({ ...first, startedAt: iso(5) }, event('created', 5, 5, { revision: 1 }), killed(7, 5));
    expect(await usage()).toMatchObject([{ sandboxHours: 3, ended: { killed: 2 } }]);
    expect(await feed()).toHaveLength(4);
  });

  test('an end without a run is counted in the window that it falls in', async () => {
    const { record, usage } = await empty();
    await record(factsWith(), event('killed', 3, undefined, { end: { reason: 'start-failed' } }));
    await record(
      factsWith(),
      event('created', 0, 0),
      paused(1, 0),
      event('killed', 9, 0, { end: { reason: 'expired' } }),
    );
    expect(await usage()).toMatchObject([{ runs: 1, sandboxHours: 1, ended: { 'start-failed': 1, expired: 1 } }]);
    expect((await usage({ since: ms(3), until: ms(9) })).map(({ runs, ended }) => [runs, ended])).toEqual([
      [0, { 'start-failed': 1 }],
    ]);
  });

  test('groups stay within a team, and any text can be a key or a value of metadata', async () => {
    const { record, usage } = await empty();
    const [name, odd] = ['a."b\0\'', '\0"\ud800é'];
    const all = [
      { metadata: { [name]: odd }, templateName: 'python' },
      { metadata: { [name]: odd, other: 'x' }, key: 'batch' },
      { metadata: { [name]: 'y'.repeat(9_000) }, key: undefined },
      { metadata: { other: odd } },
      { metadata: { [name]: odd }, teamId: OTHER_TEAM },
    ];
    for (const facts of all) await record(factsWith(facts), event('created', 0, 0), killed(1, 0));
    const groups = async (query) => new Map((await usage(query)).map((row) => [row.group, row.sandboxHours]));
    const teamId = DEFAULT_TEAM_ID;
    expect(await groups({ by: `metadata.${name}`, teamId })).toEqual(
      new Map([
        [odd, 2],
        ['y'.repeat(256), 1],
        [null, 1],
      ]),
    );
    expect(await groups({ by: 'key', teamId })).toEqual(
      new Map([
        ['ci', 2],
        ['batch', 1],
        [null, 1],
      ]),
    );
    expect(await usage({ by: 'template', teamId })).toMatchObject([
      { group: TEMPLATE, templateName: 'python', runs: 4 },
    ]);
    expect(await usage({ teamId: OTHER_TEAM })).toMatchObject([{ teamID: OTHER_TEAM, runs: 1, ended: { killed: 1 } }]);
    expect((await usage({ by: 'key' })).filter(({ group }) => group === 'ci')).toHaveLength(2);
  });

  test('more runs than one statement reads add up exactly', async () => {
    const { database, usage } = await empty();
    const rows = Array.from({ length: 21_000 }, (_, n) => ({
      uid: String(n),
      team_id: DEFAULT_TEAM_ID,
      template_id: TEMPLATE,
      // Some end in the same millisecond, also where a slice ends.
      ended_at: ms(2) + Math.floor(n / 7),
    }));
    for (let first = 0; first < rows.length; first += 3_000) {
      const some = rows.slice(first, first + 3_000);
      const sandboxes = some.map((row) => ({ ...row, end_reason: 'timeout' }));
      const runs = some.map((row) => ({
        ...row,
        run: 1,
        started_at: row.ended_at - 3_600_000,
        cpus: 1,
        memory_mib: 1,
      }));
      if (first === 0) Object.assign(runs[0], { started_at: ms(23), ended_at: OPEN });
      await database.run((db) => db.insertInto('usage_sandboxes').values(sandboxes).execute());
      await database.run((db) => db.insertInto('runs').values(runs).execute());
    }
    let statements = 0;
    database.on('call', () => statements++);
    expect(await usage()).toMatchObject([{ runs: 21_000, sandboxHours: 21_000, ended: { timeout: 21_000 } }]);
    expect(statements).toBe(12);

    setHour(25);
    const reports = await Promise.all([usage(), usage(), updateUsageDays(database)]);
    expect(reports.flat()).toMatchObject([
      { runs: 21_000, sandboxHours: 21_000, ended: { timeout: 21_000 } },
      { runs: 21_000, sandboxHours: 21_000, ended: { timeout: 21_000 } },
      undefined,
    ]);
    statements = 0;
    await usage();
    // Two for each of six parts, and two looks each at the changes and the version.
    expect(statements).toBe(16);
  });

  test('a run whose end comes late counts once, between whichever statements of a report it comes', async () => {
    const { database, record, usage } = await empty();
    setHour(100);
    let count = 0;
    for (const [length, isUpdated] of [
      [1, false],
      [1, true],
      [30, false],
      [30, true],
    ]) {
      for (let statement = 1; statement <= 16; statement++) {
        const facts = factsWith();
        await record(facts, event('created', 25, 25));
        let [seen, turn] = [0, Promise.resolve()];
        async function endLate() {
          await record(facts, paused(25 + length, 25));
          if (isUpdated) await updateUsageDays(database);
        }
        const interrupted = {
          run: (work) => (turn = turn.then(() => ++seen === statement && endLate()).then(() => database.run(work))),
          transaction: (work) => database.transaction(work),
        };
        const [{ runs }] = await sumUsage(interrupted, { by: 'team', since: ms(0), until: ms(100) });
        expect([runs, seen >= statement]).toEqual([++count, true]);
      }
    }
    expect(await usage({ until: ms(100) })).toMatchObject([{ sandboxHours: 32 * 1 + 32 * 30 }]);
  });

  test("the days' totals give what the runs themselves do, after late, repeated and corrected events and a pruning", async () => {
    const { database, record, usage } = await empty();
    setHour(130);
    const hour = fc.oneof(
      fc.nat(480).map((quarter) => quarter / 4),
      fc.nat(5).map((day) => day * 24),
    );
    const life = fc.record({
      facts: fc.record({
        teamId: fc.constantFrom(undefined, OTHER_TEAM),
        key: fc.constantFrom(undefined, 'ci', 'batch'),
        templateId: fc.constantFrom(TEMPLATE, randomId()),
        resources: fc.record({ cpuCount: fc.constantFrom(1, 3), memoryMiB: fc.constantFrom(512, 2048) }),
      }),
      start: hour,
      // Each end corrects the one before.
      lengths: fc.array(fc.constantFrom(0, 0.25, 2, 24, 30), { maxLength: 3 }),
      reason: fc.constantFrom(undefined, 'killed', 'timeout'),
    });
    const window = fc.record({
      by: fc.constantFrom('team', 'key', 'template'),
      teamId: fc.constantFrom(undefined, DEFAULT_TEAM_ID, OTHER_TEAM),
      since: hour.map((at) => ms(at - 48)),
      until: hour.map((at) => ms(at / 2 + 66)),
    });
    const sorted = (rows) => new Map(rows.map((row) => [`${row.teamID} ${row.group}`, row]));
    // Metadata has no totals, so each sandbox repeats its groups there. On the first day, no run is passed over either.
    async function fromRuns(query) {
      setHour(0);
      return usage({ ...query, by: `metadata.${query.by}` }).finally(() => setHour(130));
    }
    const round = fc.asyncProperty(
      fc.array(life, { maxLength: 5 }),
      fc.option(hour),
      window,
      async (lives, expired, query) => {
        for (const { facts, start, lengths, reason } of lives) {
          const sandbox = factsWith({
            ...facts,
            metadata: { template: facts.templateId, ...(facts.key && { key: facts.key }) },
          });
          await record(sandbox, event('created', start, start, { revision: 0 }));
          for (const [at, length] of lengths.entries()) {
            await record(sandbox, { ...paused(start + length, start), revision: at + 1 });
            if (at === 0) await updateUsageDays(database);
          }
          if (reason) await record(sandbox, killed(start + 1, start, { revision: 9, end: { reason } }));
        }
        if (expired !== null) await pruneUsage(database, ms(expired / 4));
        expect(sorted(await usage(query))).toEqual(sorted(await fromRuns(query)));
      },
    );
    await fc.assert(round, { seed: 20_270_102, numRuns: 60, endOnFailure: true });

    const count = async (table) => (await database.run((db) => db.selectFrom(table).selectAll().execute())).length;
    expect(await count('usage_days')).toBeGreaterThan(30);
    await pruneUsage(database, ms(999));
    await updateUsageDays(database);
    expect([await count('usage_days'), await count('usage_changes')]).toEqual([0, 0]);
  });

  test.for([
    { type: 'created', row: statusOf('running', 1, { revision: 0 }), known: {}, hours: 2 },
    { type: 'resumed', row: statusOf('running', 2, { revision: 4 }), known: { runStartedAt: iso(0) }, hours: 1 },
    {
      type: 'paused',
      row: statusOf('paused', 0, { revision: 2 }),
      known: { runStartedAt: iso(0), endsRun: true },
      hours: 3,
    },
  ])(
    '$type is told, though a kill reached the workflow before that answered outcome',
    async ({ type, row, known, hours }) => {
      const { database, usage, feed } = await empty();
      const [index, facts] = [new SandboxIndex(database), factsWith()];
      await index.put({ facts, status: row });
      const ending = { revision: row.revision + 1, end: { reason: 'killed' } };
      const events = [event('killed', 3, undefined, { ...ending, ...known })];
      const change = { id: facts.id, startedAt: facts.startedAt, status: statusOf('ended', undefined, ending), events };
      for (const _ of ['once', 'again']) await new Indexer({ index, database }).record(change);
      const told = await feed();
      expect(told.map((each) => each.type.split('.').at(-1))).toEqual([type, 'killed']);
      expect(told.filter(({ event_data }) => event_data.execution)).toHaveLength(1);
      expect(await usage()).toMatchObject([{ runs: 1, sandboxHours: hours, ended: { killed: 1 } }]);
    },
  );

  test('a terminated workflow ends its run, with one event', async () => {
    const { database, record, usage, feed } = await empty();
    const facts = factsWith();
    await record(facts, event('created', 0, 0));
    const terminate = () =>
      recordMemo(database, { facts, status: statusOf('running', 0) }, { at: ms(3), terminated: true });
    await Promise.all([terminate(), terminate()]);
    await record(facts, killed(3, 0));
    expect(await usage()).toMatchObject([{ runs: 1, sandboxHours: 3, ended: { killed: 1 } }]);
    expect((await feed({ types: ['sandbox.lifecycle.killed'] })).map(({ event_data }) => event_data)).toMatchObject([
      { kill_reason: 'admin', execution: { execution_time: 3 * 3_600_000, vcpu_count: 2 } },
    ]);
  });

  test('a run from before the upgrade counts from when it is found, or from its start once that is known', async () => {
    const { database, record, hours } = await empty();
    const [unknown, learnt] = [factsWith({ key: undefined }), factsWith({ key: undefined })];
    setHour(10);
    for (const facts of [unknown, learnt]) await recordMemo(database, { facts, status: statusOf('suspended') });
    setHour(24);
    await recordMemo(database, { facts: unknown, status: statusOf('running') });
    expect(await hours()).toBe(14 + 14);
    await record(unknown, paused(12));
    await record(learnt, paused(15, 4));
    expect([await hours(), await openRuns(database)]).toEqual([2 + 11, new Map()]);
  });

  test('a memo repairs what a restored database lacks, and a stale one changes nothing', async () => {
    const { database, record, hours, feed } = await empty();
    const facts = factsWith();
    const memo = (...status) => recordMemo(database, { facts, status: statusOf(...status) });
    await record(facts, event('created', 0, 0));
    await memo('paused', 0, { endAt: iso(5) });
    expect(await hours()).toBe(5);
    await record(facts, paused(2, 0));
    await memo('running', 20);
    for (const stale of ['running', 'paused']) await memo(stale, 0);
    await memo('running');
    expect([await hours(), await openRuns(database)]).toEqual([2 + 4, new Map([[uidOf(facts), ms(20)]])]);
    await recordLoss(database, facts);
    expect([await hours(), await openRuns(database)]).toEqual([2 + 4, new Map()]);

    const [end, closing] = [{ reason: 'timeout' }, { at: ms(9), terminated: false }];
    for (const keptMemory of [undefined, true]) {
      await recordMemo(database, { facts: factsWith(), status: statusOf('ended', 1, { end, keptMemory }) }, closing);
    }
    expect([await hours(), (await feed()).length]).toEqual([2 + 4 + 8, 2]);
  });

  test('what has expired is deleted, and a run that is open never is', async () => {
    const { database, record, usage, feed } = await empty();
    await record(factsWith({ metadata: { a: 'b' } }), event('created', 0, 0), killed(1, 0));
    await record(factsWith(), event('created', 0, 0), paused(1, 0), event('resumed', 2, 2));
    await pruneUsage(database, ms(20));
    expect((await usage()).map(({ runs, sandboxHours, ended }) => [runs, sandboxHours, ended])).toEqual([[1, 22, {}]]);
    const count = async (table) => (await database.run((db) => db.selectFrom(table).selectAll().execute())).length;
    expect(await count('usage_metadata')).toBe(0);
    setHour(7 * 24 + 1.5);
    expect(await feed()).toMatchObject([{ type: 'sandbox.lifecycle.resumed' }]);
    await pruneEvents(database);
    expect(await count('events')).toBe(1);
  });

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
