import type { HostReport, Space } from '../domain/hosts/host.ts';
import { CLIENT_STATE, EndReason, SandboxState } from '../domain/sandbox.ts';
import {
  type Activity,
  type HostStats,
  RANGES,
  type SandboxStats,
  type StateCounts,
  type StatsRange,
} from '../domain/stats.ts';
import type { Database } from './database.ts';
import type { SandboxIndex, StateCount } from './sandboxes.ts';
import { addFigures, type Figure, pruneFigures, readFigures, type StepFigures, timesOf } from './series.ts';

/** The scope of all teams together. A team's is its id. */
const ALL_TEAMS = 'teams';
/** The scope of what the sampler finds for the fleet as a whole. Each sample writes a backlog, if only 0. */
const FLEET = 'fleet';
const hostScope = (name: string): string => `host/${name}`;

/** Up to so many open sandboxes are counted at a read. More are taken from the latest sample. */
const COUNTED_LIVE = 500;
/** Each bucket of latencies ends this much higher than the one before. */
const BUCKET_RATIO = 1.25;
const STARTS = 'started/';
/** A share is stored as a whole number of these. */
const PARTS = 1_000;

function countsOf(rows: StateCount[]): StateCounts {
  const counts = { running: 0, suspended: 0, paused: 0 };
  for (const row of rows) {
    const state = SandboxState.parse(row.state);
    const shown = state === 'suspended' || state === 'waking' ? 'suspended' : CLIENT_STATE[state];
    if (shown) counts[shown] += row.count;
  }
  return counts;
}

const countsIn = (step: StepFigures): StateCounts => ({
  running: step.get('running') ?? 0,
  suspended: step.get('suspended') ?? 0,
  paused: step.get('paused') ?? 0,
});

function activityOf(steps: StepFigures[]): Activity {
  const sums: StepFigures = new Map();
  for (const [name, value] of steps.flatMap((step) => [...step])) sums.set(name, (sums.get(name) ?? 0) + value);
  const buckets = [...sums]
    .flatMap(([name, count]) => (name.startsWith(STARTS) ? { bucket: Number(name.slice(STARTS.length)), count } : []))
    .sort((a, b) => a.bucket - b.bucket);
  const started = buckets.reduce((sum, { count }) => sum + count, 0);
  function percentile(share: number): number {
    let below = 0;
    const { bucket = 0 } = buckets.find(({ count }) => (below += count) >= share * started) ?? {};
    return Math.round(BUCKET_RATIO ** (bucket + 0.5));
  }
  const ended = EndReason.options.flatMap((reason) => (sums.has(reason) ? [[reason, sums.get(reason)] as const] : []));
  return {
    started,
    latencyMs: started > 0 ? { p50: percentile(0.5), p99: percentile(0.99) } : null,
    ended: Object.fromEntries(ended),
  };
}

const usedParts = ({ totalBytes, freeBytes }: Space): number =>
  Math.round(PARTS * Math.max(0, 1 - freeBytes / Math.max(totalBytes, 1)));

/** Each team's starts, ends and open sandboxes over the last week, and each host's memory and disk. */
export class Stats {
  readonly #database: Database;
  readonly #index: Pick<SandboxIndex, 'countOpen'>;
  /** What this API server has seen and not yet written, added up by the shortest step. */
  #pending = new Map<string, Figure>();
  #flushed: Promise<unknown> = Promise.resolve();

  constructor(database: Database, index: Pick<SandboxIndex, 'countOpen'>) {
    this.#database = database;
    this.#index = index;
  }

  noteStart(teamId: string, latencyMs: number, at = Date.now()): void {
    this.#count(teamId, STARTS + String(Math.floor(Math.log(Math.max(latencyMs, 1)) / Math.log(BUCKET_RATIO))), at);
  }

  noteEnd(teamId: string, reason: EndReason, at: number): void {
    this.#count(teamId, reason, at);
  }

  /** Writes what has been noted. A write that seems to fail may have been made, so it is not repeated. */
  flush(): Promise<void> {
    const write = (): Promise<void> => {
      const figures = [...this.#pending.values()];
      this.#pending = new Map();
      return addFigures(this.#database, figures, 'sum');
    };
    const written = this.#flushed.then(write);
    this.#flushed = written.catch(() => undefined);
    return written;
  }

  /** Records the open sandboxes, and what the hosts have reported, by their names. One API server at a time calls it. */
  async sample(
    reports: Map<string, Pick<HostReport, 'localSnapshotCount' | 'memory' | 'disk'>>,
    at = Date.now(),
  ): Promise<void> {
    const open = await this.#index.countOpen();
    const figures = [[ALL_TEAMS, open] as const, ...Map.groupBy(open, (row) => row.team_id)].flatMap(([scope, rows]) =>
      Object.entries(countsOf(rows)).flatMap(([name, value]) => (value > 0 ? { scope, name, at, value } : [])),
    );
    let backlog = 0;
    for (const [host, { localSnapshotCount, memory, disk }] of reports) {
      backlog += localSnapshotCount;
      for (const [name, space] of Object.entries({ memory, disk }))
        if (space) figures.push({ scope: hostScope(host), name, at, value: usedParts(space) });
    }
    await addFigures(this.#database, [...figures, { scope: FLEET, name: 'backlog', at, value: backlog }], 'peak');
    await pruneFigures(this.#database, at);
  }

  /** Of one team, or of all. */
  async ofSandboxes(teamId: string | undefined, range: StatsRange, now = Date.now()): Promise<SandboxStats> {
    await this.flush();
    const [steps, sampled] = await this.#read(teamId, range, now);
    return {
      now: await this.#present(teamId, now),
      total: activityOf(steps),
      stepSeconds: RANGES[range].stepSeconds,
      steps: timesOf(range, now).map((timestampUnix, at) => {
        const step = steps[at] ?? new Map<string, number>();
        return { timestampUnix, ...activityOf([step]), most: sampled[at] ? countsIn(step) : null };
      }),
    };
  }

  async ofHosts(names: string[], range: StatsRange, now = Date.now()): Promise<HostStats> {
    const read = (scope: string): Promise<StepFigures[]> => readFigures(this.#database, scope, range, now);
    const percentsOf = (steps: StepFigures[], name: string): (number | null)[] =>
      steps.map((step) => step.get(name)).map((parts) => (parts === undefined ? null : (100 * parts) / PARTS));
    const hosts = names.map(async (id) => {
      const steps = await read(hostScope(id));
      return { id, memoryUsedPct: percentsOf(steps, 'memory'), diskUsedPct: percentsOf(steps, 'disk') };
    });
    const [fleet, listed] = await Promise.all([read(FLEET), Promise.all(hosts)]);
    return {
      stepSeconds: RANGES[range].stepSeconds,
      timestampsUnix: timesOf(range, now),
      backlog: fleet.map((step) => step.get('backlog') ?? null),
      hosts: listed,
    };
  }

  /** The steps, and whether each has been sampled. */
  async #read(teamId: string | undefined, range: StatsRange, now: number): Promise<[StepFigures[], boolean[]]> {
    const read = (scope: string): Promise<StepFigures[]> => readFigures(this.#database, scope, range, now);
    const [steps, fleet] = await Promise.all([read(teamId ?? ALL_TEAMS), read(FLEET)]);
    return [steps, fleet.map((step) => step.size > 0)];
  }

  async #present(teamId: string | undefined, now: number): Promise<StateCounts> {
    const some = await this.#index.countOpen({ teamId, limit: COUNTED_LIVE + 1 });
    if (some.reduce((sum, { count }) => sum + count, 0) <= COUNTED_LIVE) return countsOf(some);
    const [steps, sampled] = await this.#read(teamId, '15m', now);
    const latest = steps[sampled.lastIndexOf(true)];
    return latest ? countsIn(latest) : countsOf(await this.#index.countOpen({ teamId }));
  }

  #count(teamId: string, name: string, at: number): void {
    const step = Math.floor(at / 1000 / RANGES['15m'].stepSeconds);
    for (const scope of [teamId, ALL_TEAMS]) {
      const key = `${scope} ${step} ${name}`;
      this.#pending.set(key, { scope, name, at, value: (this.#pending.get(key)?.value ?? 0) + 1 });
    }
  }
}
