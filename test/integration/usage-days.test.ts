// Usage of many runs, and each day's totals: one contract for both engines.
import * as fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { OPEN, pruneUsage } from '../../db/runs.ts';
import { updateUsageDays } from '../../db/usage-days.ts';
import { sumUsage } from '../../db/usage.ts';
import { randomId } from '../../domain/ids.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { withEngines } from '../support/engines.ts';
import {
  emptyDatabase,
  event,
  factsWith,
  killed,
  ms,
  OTHER_TEAM,
  paused,
  setHour,
  TEMPLATE,
} from '../support/usage.ts';

const { ENGINES } = withEngines();

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  const empty = async () => emptyDatabase(await ENGINES[engine]());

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
    const { database, record, usage, count } = await empty();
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

    expect(await count('usage_days')).toBeGreaterThan(30);
    await pruneUsage(database, ms(999));
    await updateUsageDays(database);
    expect([await count('usage_days'), await count('usage_changes')]).toEqual([0, 0]);
  });
});
