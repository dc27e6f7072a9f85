// One contract for both engines.
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { Database } from '../../db/database.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { LoadHistory } from '../../db/load.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { Stats } from '../../db/stats.ts';
import { randomId } from '../../domain/ids.ts';
import { Random } from '../chaos/random.ts';
import { takeTurn } from '../../db/meta.ts';
import { addCrowd, crowdId, RARE_TEMPLATE, USUAL_TEMPLATE } from '../support/crowd.ts';
import { withEngines } from '../support/engines.ts';

const { ENGINES } = withEngines();

const T0 = Date.parse('2030-01-01T00:00:00Z');
const TEMPLATES = [randomId(), randomId()];
const EVERYTHING = { states: ['running', 'paused'], metadata: {}, order: 'asc' };

const statusAt = (revision, state) => ({
  revision,
  state,
  endAt: new Date(T0 + revision).toISOString(),
  host: 'host-a',
  snapshot: { id: TEMPLATES[0], host: 'host-a' },
});

const sandboxWith = ({ state = 'running', time = T0, ...facts } = {}) => ({
  facts: {
    id: randomId(),
    templateId: TEMPLATES[0],
    startedAt: new Date(time).toISOString(),
    resources: { cpuCount: 1, memoryMiB: 512, diskMiB: 1024 },
    metadata: {},
    onTimeout: 'kill',
    ...facts,
  },
  status: statusAt(1, state),
});

const idsOf = (sandboxes) => sandboxes.map(({ facts }) => facts.id);

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  async function empty() {
    const database = await Database.open(await ENGINES[engine]());
    onTestFinished(() => database.close());
    const index = new SandboxIndex(database);
    return {
      database,
      index,
      listed: async (query) => idsOf((await index.list({ ...EVERYTHING, ...query })).sandboxes),
    };
  }

  test('what runs is found by its host and by its id', async () => {
    const { index } = await empty();
    const all = ['running', 'running', 'paused', 'ended'].map((state) => sandboxWith({ state }));
    for (const sandbox of all) await index.put(sandbox);
    const [stays, moves] = idsOf(all);
    await index.update({ ...all[1].facts, status: { ...statusAt(2, 'running'), host: 'host-b' } });
    expect([await index.runningOn('host-a'), await index.runningOn('host-b')]).toEqual([[stays], [moves]]);
    expect(await index.runningAmong(DEFAULT_TEAM_ID, idsOf(all).slice(1))).toEqual([{ id: moves, host: 'host-b' }]);
  });

  test('of those who ask at once for a turn, one gets it, and another once the interval is over', async () => {
    const { database } = await empty();
    const turns = await Promise.all([1, 2, 3].map(() => takeTurn(database, 'chore', 3_600_000)));
    expect([turns.sort(), await takeTurn(database, 'chore', 0)]).toEqual([[false, false, true], true]);
  });

  test('writes in any order, repeated and at once, leave the latest status', async () => {
    const { index } = await empty();
    const random = new Random('orders');
    // The second `paused` and `running` are what an API server writes at the revision of the intent.
    const life = [
      [0, 'starting'],
      [0, 'running'],
      [1, 'running'],
      [2, 'pausing'],
      [2, 'paused'],
      [3, 'paused'],
      [4, 'resuming'],
      [4, 'running'],
      [1, 'ended'],
    ].map(([revision, state]) => statusAt(revision, state));
    for (let round = 0; round < 27; round++) {
      const { facts } = sandboxWith({ metadata: round % 2 ? { a: 'b' } : {} });
      const statuses = life.slice(0, 1 + (round % life.length));
      const writes = [...statuses, ...statuses].map((status) => ({ status, turn: random.between(0, 3) }));
      const write = async ({ status }) =>
        (random.between(0, 1) && (await index.update({ ...facts, status }))) || index.put({ facts, status });
      for (const turn of [0, 1, 2, 3]) await Promise.all(writes.filter((each) => each.turn === turn).map(write));
      expect(await index.find(facts.id)).toEqual({ facts, status: statuses.at(-1) });
    }
  });

  test('an update says whether the sandbox has a row, and a later sandbox with the same id replaces it', async () => {
    const { index, listed } = await empty();
    const first = sandboxWith({ state: 'ended', metadata: { life: 'first' } });
    const second = sandboxWith({ id: first.facts.id, time: T0 + 1, metadata: { life: 'second' } });
    const update = ({ facts, status }) => index.update({ ...facts, status });
    expect(await update(first)).toBe(false);
    await index.put(first);
    expect([await update(first), await update(second)]).toEqual([true, false]);
    for (const sandbox of [second, first]) await index.put(sandbox);
    expect([await update(first), await index.find(first.facts.id)]).toEqual([true, second]);
    expect([
      await listed({ metadata: first.facts.metadata }),
      await listed({ metadata: second.facts.metadata }),
    ]).toEqual([[], [second.facts.id]]);
  });

  test('every filter, order and page size gives what a scan does', async () => {
    const { index } = await empty();
    const random = new Random('lists');
    const clientState = {
      running: 'running',
      suspended: 'running',
      pausing: 'running',
      paused: 'paused',
      resuming: 'paused',
    };
    const all = Array.from({ length: 60 }, () =>
      sandboxWith({
        state: random.pick([...Object.keys(clientState), 'starting', 'ended']),
        time: T0 + random.between(0, 9),
        templateId: random.pick(TEMPLATES),
        metadata: { a: random.pick(['x', 'X']), b: random.pick(['', 'y']) },
      }),
    );
    await Promise.all(all.map((sandbox) => index.put(sandbox)));
    const keyOf = ({ facts }) => facts.startedAt + facts.id;
    all.sort((a, b) => (keyOf(a) < keyOf(b) ? -1 : 1));

    for (let round = 0; round < 40; round++) {
      const query = {
        states: random.pick([['running'], ['paused'], ['running', 'paused']]),
        templateIds: random.pick([undefined, ...TEMPLATES.map((id) => [id])]),
        metadata: random.pick([{}, {}, { a: 'x' }, { a: 'X', b: '' }, { c: '' }]),
        startedAfter: random.pick([undefined, T0 + 5]),
        order: random.pick(['asc', 'desc']),
        limit: random.pick([undefined, 1, 3, 100]),
      };
      const expected = all.filter(
        ({ facts, status }) =>
          query.states.includes(clientState[status.state]) &&
          (query.templateIds?.includes(facts.templateId) ?? true) &&
          Date.parse(facts.startedAt) >= (query.startedAfter ?? 0) &&
          Object.entries(query.metadata).every(([key, value]) => facts.metadata[key] === value),
      );
      const found = [];
      for (let page = { next: undefined }, isFirst = true; isFirst || page.next; isFirst = false) {
        page = await index.list({ ...query, after: page.next });
        expect(isFirst || page.sandboxes.length > 0).toBe(true);
        found.push(...page.sandboxes);
      }
      expect(found, JSON.stringify(query)).toEqual(query.order === 'asc' ? expected : expected.toReversed());
    }
    const paused = all.filter(({ status }) => status.state === 'paused').length;
    const counts = await index.counts();
    expect([counts.get('paused'), counts.get('ended')]).toEqual([paused, undefined]);
  });

  test('among ended sandboxes too, whichever part of a filter is rarest, lists and counts give what a scan does', async () => {
    const { database, index } = await empty();
    await addCrowd(database, 1_200, T0);
    const from = 0;
    const all = (await index.list({ ...EVERYTHING, ended: { from } })).sandboxes;
    expect(all).toHaveLength(1_200);
    const random = new Random('leads');
    for (let round = 0; round < 60; round++) {
      const reasons = random.pick([undefined, ['out-of-memory'], ['killed', 'timeout', 'killed']]);
      const filter = {
        ...random.pick([
          { states: [], ended: { from: random.pick([from, T0 - 86_400_000]), reasons } },
          { states: ['paused'], ended: { from } },
          { states: ['running'] },
        ]),
        teamId: random.pick([undefined, DEFAULT_TEAM_ID]),
        templateIds: random.pick([undefined, [RARE_TEMPLATE], [USUAL_TEMPLATE], [crowdId('unused'), RARE_TEMPLATE]]),
        ancestorId: random.pick([undefined, undefined, undefined, crowdId(0)]),
        metadata: random.pick([{}, { run: 'first' }, { run: 'first', trial: '3' }]),
        startedBefore: random.pick([undefined, T0 - 3_600_000]),
      };
      const { states, ended, templateIds, ancestorId, metadata, startedBefore = Infinity } = filter;
      const expected = all.filter(
        ({ facts, status: { state, end }, endedAt }) =>
          (end ? endedAt >= ended?.from && (ended.reasons?.includes(end.reason) ?? true) : states.includes(state)) &&
          (templateIds?.includes(facts.templateId) ?? true) &&
          (ancestorId ?? facts.parent) === facts.parent &&
          Date.parse(facts.startedAt) <= startedBefore &&
          Object.entries(metadata).every(([key, value]) => facts.metadata[key] === value),
      );
      const first = await index.list({ ...filter, order: 'desc', limit: 3 });
      const second = first.next && (await index.list({ ...filter, order: 'desc', limit: 3, after: first.next }));
      const found = idsOf([...first.sandboxes, ...(second?.sandboxes ?? [])]);
      expect([found, await index.count(filter)], JSON.stringify(filter)).toEqual([
        idsOf(expected.toReversed().slice(0, 6)),
        expected.length,
      ]);
    }
  });

  test("figures add up all API servers' starts and ends, keep peaks, and expire with their range", async () => {
    const { database, index } = await empty();
    const [one, other] = [new Stats(database, index), new Stats(database, index)];
    index.on('end', (...end) => one.noteEnd(...end));
    const [ending, staying] = [sandboxWith(), sandboxWith({ state: 'paused' })];
    for (const sandbox of [ending, staying]) await index.put(sandbox);
    const now = Date.now();
    const host = (freeBytes) => new Map([['a', { localSnapshotCount: 3, memory: { totalBytes: 100, freeBytes } }]]);
    await one.sample(host(25), now);
    const status = { ...statusAt(2, 'ended'), end: { reason: 'host-lost' } };
    await Promise.all([index.update({ ...ending.facts, status }), index.put({ ...ending, status })]);
    await other.sample(host(75), now);
    for (const ms of [100, 100, 100]) one.noteStart(DEFAULT_TEAM_ID, ms, now);
    other.noteStart('another', 5_000, now);
    await other.flush();

    const { now: counts, total, steps } = await one.ofSandboxes(undefined, '1h');
    expect([counts, total.started, total.ended]).toEqual([
      { running: 0, suspended: 0, paused: 1 },
      4,
      { 'host-lost': 1 },
    ]);
    const errors = [total.latencyMs.p50 / 100, total.latencyMs.p99 / 5_000].map((ratio) => Math.abs(ratio - 1));
    expect(Math.max(...errors)).toBeLessThan(0.12);
    expect(steps.flatMap(({ most }) => most ?? [])).toEqual([{ running: 1, suspended: 0, paused: 1 }]);
    expect((await one.ofSandboxes('another', '1h')).total).toMatchObject({ started: 1 });
    const { backlog, hosts } = await one.ofHosts(['a'], '24h', now);
    expect([backlog, hosts[0].memoryUsedPct, hosts[0].diskUsedPct].map((list) => list.at(-1))).toEqual([3, 75, null]);

    await one.sample(new Map(), now + 2 * 86_400_000);
    const startsIn = async (range) => (await one.ofSandboxes(undefined, range, now)).total.started;
    expect([await startsIn('24h'), await startsIn('7d')]).toEqual([0, 4]);
  });

  test('of many open sandboxes, the counts are those of the latest sample', async () => {
    const { database, index } = await empty();
    await addCrowd(database, 3_000);
    const stats = new Stats(database, index);
    await stats.sample(new Map());
    await index.put(sandboxWith());
    expect((await stats.ofSandboxes(DEFAULT_TEAM_ID, '1h')).now).toEqual({ running: 300, suspended: 0, paused: 300 });
  });

  test('any text is metadata, and each of many pairs must match', async () => {
    const { index, listed } = await empty();
    const odd = { "'; drop table sandboxes; --": '%', 'nul\0': '\ud800', long: 'é'.repeat(10_000), '': '' };
    const many = Object.fromEntries(Array.from({ length: 128 }, (_, at) => [`k${at}`, String(at)]));
    const [a, b] = [sandboxWith({ metadata: odd }), sandboxWith({ metadata: many })];
    for (const sandbox of [a, b]) await index.put(sandbox);
    expect(await index.find(a.facts.id)).toEqual(a);
    expect([await listed({ metadata: odd }), await listed({ metadata: many })]).toEqual([[a.facts.id], [b.facts.id]]);
    for (const key of ['k0', 'k127']) expect(await listed({ metadata: { ...many, [key]: 'other' } })).toEqual([]);
  });

  test('pruning deletes only sandboxes that ended long ago, with their metadata', async () => {
    const { database, index } = await empty();
    const [old, recent, open] = ['ended', 'ended', 'paused'].map((state) =>
      sandboxWith({ state, metadata: { a: 'b' } }),
    );
    await Promise.all([index.put(old, T0 + 1), index.put(recent, T0 + 9), index.put(open)]);
    await index.prune(T0 + 5);
    expect(await Promise.all(idsOf([old, recent, open]).map((id) => index.find(id)))).toEqual([
      undefined,
      recent,
      open,
    ]);
    const pairs = await database.run((db) => db.selectFrom('sandbox_metadata').select('sandbox_id').execute());
    expect(pairs.map((row) => row.sandbox_id).sort()).toEqual(idsOf([recent, open]).sort());
    expect(await index.revisions()).toEqual(new Map([[open.facts.id, 1]]));
  });
});

test.for(Object.keys(ENGINES))(
  "%s: a step of load has its peak and all API servers' starts, and is kept for a day",
  async (engine) => {
    const database = await Database.open(await ENGINES[engine]());
    onTestFinished(() => database.close());
    expect(await new SandboxIndex(database).countRunning()).toEqual(new Map());
    const [one, other] = [7, 3].map(
      (count) =>
        new LoadHistory(database, {
          countRunning: async () =>
            new Map([
              ['a', count],
              ['b', 1],
            ]),
        }),
    );
    for (const history of [one, one, other]) history.noteStart('a');
    vi.spyOn(database, 'run').mockRejectedValueOnce(new Error('down'));
    await expect(one.sample(T0)).rejects.toThrow('down');
    await one.sample(T0);
    await other.sample(T0 + 4_999);
    await other.sample(T0 + 5_000);
    const time = T0 / 1000;
    const steps = [
      { time, running: 7, started: 3 },
      { time: time + 5, running: 3, started: 0 },
    ];
    expect([
      await one.read('a', {}),
      await one.read('a', { start: time + 1 }),
      await one.read('a', { end: time }),
    ]).toEqual([steps, [steps[1]], [steps[0]]]);
    await one.sample(T0 + 86_405_000);
    expect(await one.read('a', { end: time + 5 })).toEqual([steps[1]]);
  },
);
