// Sandboxes' events by the hour, and a database to record them in.
import { randomUUID } from 'node:crypto';
import { onTestFinished, vi } from 'vitest';
import { Database } from '../../db/database.ts';
import { listEvents } from '../../db/events.ts';
import { sumUsage } from '../../db/usage.ts';
import { randomId } from '../../domain/ids.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { recordEvents } from '../../fleet/event-recorder.ts';

const T0 = Date.parse('2030-01-01T00:00:00Z');
export const ms = (hour) => T0 + hour * 3_600_000;
export const iso = (hour) => new Date(ms(hour)).toISOString();
export const [TEMPLATE, OTHER_TEAM] = [randomId(), randomUUID()];

export const factsWith = (facts) => ({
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
export const event = (type, hour, run, more) => ({
  type,
  at: iso(hour),
  revision: hour + 1,
  runStartedAt: run === undefined ? undefined : iso(run),
  ...more,
});
export const paused = (hour, run) => event('paused', hour, run, { endsRun: true });
export const killed = (hour, run, more) =>
  event('killed', hour, run, { endsRun: true, end: { reason: 'killed' }, ...more });
export const statusOf = (state, run, more) => ({
  revision: 50,
  state,
  endAt: iso(1000),
  host: 'host-a',
  snapshot: { id: TEMPLATE, host: 'host-a' },
  runStartedAt: run === undefined ? undefined : iso(run),
  ...more,
});
export const setHour = (hour) => vi.setSystemTime(ms(hour));

/** A new database, with the clock at hour 24. */
export async function emptyDatabase(settings) {
  const database = await Database.open(settings);
  setHour(24);
  onTestFinished(() => (vi.useRealTimers(), database.close()));
  const usage = (query) => sumUsage(database, { by: 'team', since: ms(0), until: ms(24), ...query });
  return {
    database,
    usage,
    count: async (table) => (await database.run((db) => db.selectFrom(table).selectAll().execute())).length,
    record: (facts, ...events) => recordEvents(database, facts, events),
    hours: async () => (await usage())[0]?.sandboxHours,
    feed: (query) => listEvents(database, { teamId: DEFAULT_TEAM_ID, orderAsc: true, offset: 0, limit: 99, ...query }),
  };
}
