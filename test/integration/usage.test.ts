// Usage from events and memos: one contract for both engines.
import { describe, expect, test } from 'vitest';
import { pruneEvents } from '../../db/events.ts';
import { openRuns, pruneUsage } from '../../db/runs.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { uidOf } from '../../domain/sandbox.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { recordLoss, recordMemo } from '../../fleet/event-recorder.ts';
import { Indexer } from '../../fleet/indexer.ts';
import { withEngines } from '../support/engines.ts';
import {
  emptyDatabase,
  event,
  factsWith,
  iso,
  killed,
  ms,
  OTHER_TEAM,
  paused,
  setHour,
  statusOf,
  TEMPLATE,
} from '../support/usage.ts';

const { ENGINES } = withEngines();

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  const empty = async () => emptyDatabase(await ENGINES[engine]());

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
    const { database, record, usage, feed, count } = await empty();
    await record(factsWith({ metadata: { a: 'b' } }), event('created', 0, 0), killed(1, 0));
    await record(factsWith(), event('created', 0, 0), paused(1, 0), event('resumed', 2, 2));
    await pruneUsage(database, ms(20));
    expect((await usage()).map(({ runs, sandboxHours, ended }) => [runs, sandboxHours, ended])).toEqual([[1, 22, {}]]);
    expect(await count('usage_metadata')).toBe(0);
    setHour(7 * 24 + 1.5);
    expect(await feed()).toMatchObject([{ type: 'sandbox.lifecycle.resumed' }]);
    await pruneEvents(database);
    expect(await count('events')).toBe(1);
  });
});
