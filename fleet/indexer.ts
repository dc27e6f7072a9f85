import { setTimeout as sleep } from 'node:timers/promises';
import type { Client, WorkflowExecutionInfo } from '@temporalio/client';
import type { Logger } from 'pino';
import { pruneAuditLog } from '../db/audit.ts';
import type { Database } from '../db/database.ts';
import { pruneEvents } from '../db/events.ts';
import { getMeta, setMeta } from '../db/meta.ts';
import { openRuns, pruneUsage, runOf } from '../db/runs.ts';
import type { SandboxIndex } from '../db/sandboxes.ts';
import { updateUsageDays } from '../db/usage-days.ts';
import { AenvError } from '../domain/errors.ts';
import type { WithEvents } from '../domain/events.ts';
import { SANDBOX_WORKFLOW, sandboxWorkflowId } from '../domain/names.ts';
import { ENDED_BY_OPERATOR, Sandbox, type SandboxFacts, type StatusChange, uidOf } from '../domain/sandbox.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import { failureOf } from '../temporal/failures.ts';
import { describeIfKnown } from '../temporal/open-workflows.ts';
import { forEach, inParallel } from '../util/streams.ts';
import { rest } from '../util/timers.ts';
import { isInRun, recordEvents, recordLoss, recordMemo, withOvertaken } from './event-recorder.ts';
import type { HostRegistry } from './registry.ts';

const DESCRIBE_TIMEOUT_MS = 15_000;
const TERMINATED_INTERVAL_MS = 5_000;
/** Longer than Temporal's list lags, or its clock differs from ours. */
const LIST_LAG_MS = 60_000;
const RECONCILE_INTERVAL_MS = 3_600_000;
/** An ended sandbox's row outlasts its record, so that its id is not given out again before that is collected. */
const ROW_OUTLASTS_MS = 86_400_000;

/** Has `open` once the index has had every open sandbox, and `all` once it has had the ended ones too. */
const BUILT = 'sandbox-index';

export interface IndexerOptions {
  client: Client;
  index: SandboxIndex;
  registry: HostRegistry;
  database: Database;
  recordKeepMs: number;
  usageKeepMs: number;
  logger: Logger;
}

type Execution = Pick<WorkflowExecutionInfo, 'memo' | 'status' | 'closeTime'>;

const closeTimeOf = ({ status, closeTime }: Execution): Date | undefined =>
  status.name === 'CONTINUED_AS_NEW' ? undefined : closeTime;

function sandboxIn(execution: Execution): Sandbox {
  const { facts, status } = Sandbox.parse(execution.memo);
  if (!closeTimeOf(execution)) return { facts, status };
  return { facts, status: { ...status, state: 'ended', end: status.end ?? ENDED_BY_OPERATOR } };
}

/** Derives the sandbox index, usage and events from Temporal: where a workflow's own writes do not reach, and when the database is new. */
export class Indexer {
  readonly #options: IndexerOptions;
  readonly #stopped = new AbortController();
  /** A database from a backup lacks the sandboxes that have ended since. Undefined once they are added. */
  #lastEndAtStart: number | undefined;

  constructor(options: IndexerOptions) {
    this.#options = options;
  }

  /** The sandbox as its workflow has recorded it, also after its end. This needs neither a worker nor the database. */
  async describe(id: string): Promise<Sandbox | undefined> {
    const execution = await this.#describe(id);
    return execution && sandboxIn(execution);
  }

  /** The sandboxes that Temporal lists as starting, and that the index does not have yet. */
  async starting(): Promise<SandboxFacts[]> {
    const listed = this.#list(`ExecutionStatus = 'Running' AND ${SEARCH_ATTRIBUTES.state.name} = 'starting'`);
    const all: SandboxFacts[] = [];
    for await (const execution of listed) all.push(sandboxIn(execution).facts);
    const indexed = all.length > 0 ? await this.#options.index.endTimes(all.map(({ id }) => id)) : undefined;
    return all.filter(({ id }) => !indexed?.has(id));
  }

  /** When each of these ended: Infinity if it has not, and 0 if that was so long ago that nothing knows of it. */
  async endTimes(ids: string[]): Promise<Map<string, number>> {
    const times = await this.#options.index.endTimes(ids);
    // The index lacks a sandbox that is starting, and may have been restored from a backup.
    const unlisted = ids.filter((id) => !times.has(id));
    await inParallel(unlisted, async (id) => {
      const execution = await this.#describe(id);
      times.set(id, execution ? (closeTimeOf(execution)?.getTime() ?? Infinity) : 0);
    });
    return times;
  }

  /** Writes a change. Its events, and a sandbox that has no row yet, need the facts, which the caller may not have. */
  async record({ events = [], ...change }: StatusChange & WithEvents, facts?: SandboxFacts): Promise<void> {
    const { index, database } = this.#options;
    const ending = events.find(({ end }) => end);
    const row = ending && (await index.find(change.id));
    const both = row?.facts.startedAt === change.startedAt && ending && withOvertaken(ending, row.status);
    // Before the row is overwritten, since a retry could not tell any more.
    if (both) await recordEvents(database, row.facts, both);
    const hasRow = await index.update(change);
    if (hasRow && events.length === 0) return;
    const known = facts ?? (await (hasRow ? index.find(change.id) : this.describe(change.id)))?.facts;
    if (known?.startedAt !== change.startedAt) return;
    if (!hasRow) await index.put({ facts: known, status: change.status });
    if (events.length > 0) await recordEvents(database, known, events);
  }

  /** Brings one row up to date with its workflow. */
  async refresh(id: string): Promise<void> {
    const { index, database } = this.#options;
    // Read first, so that this cannot be the row of a workflow that starts after the look at Temporal.
    const row = await index.find(id);
    if (row?.status.state === 'ended') return;
    const execution = await this.#describe(id);
    if (execution) return this.#put(execution);
    if (!row) return;
    await recordLoss(database, row.facts);
    // Not marked as ended, which is final: this server may have been pointed at the wrong namespace.
    await index.remove(id);
  }

  /** Resolves once the index has every open sandbox. That takes time only with a new database. */
  async build(): Promise<void> {
    const { database, index, logger } = this.#options;
    this.#lastEndAtStart = (await index.lastEnd()) ?? 0;
    if (await database.run((db) => getMeta(db, BUILT))) return;
    let count = 0;
    await forEach(this.#list("ExecutionStatus = 'Running'"), this.#stopped.signal, async ({ memo }) => {
      if (count++ === 0) logger.info('Building the sandbox index from Temporal.');
      await this.refresh(Sandbox.parse(memo).facts.id);
    });
    await database.run((db) => setMeta(db, BUILT, 'open'));
  }

  /** Until `stop`, follows the workflows that operators terminate, and repairs and prunes the index now and then. */
  watch(): void {
    let since = Date.now();
    void this.#repeat('look for terminated sandboxes', async () => {
      const begunAt = Date.now();
      await this.#putAll(
        `ExecutionStatus = 'Terminated' AND CloseTime > '${new Date(since - LIST_LAG_MS).toISOString()}'`,
      );
      since = begunAt;
      return TERMINATED_INTERVAL_MS;
    });
    let passes = 0;
    void this.#repeat('compare the sandbox index with Temporal', async () => {
      await this.reconcile();
      // The second pass finds what Temporal did not list yet at our start.
      return passes++ === 0 ? LIST_LAG_MS : RECONCILE_INTERVAL_MS;
    });
    void this.#repeat('compare the hosts with their records', async () => {
      await sleep(RECONCILE_INTERVAL_MS, undefined, { signal: this.#stopped.signal });
      await this.#options.registry.reconcile();
      return 0;
    });
  }

  /** Repairs what differs, as after a restore of the database. Only those sandboxes cost a call. */
  async reconcile(): Promise<void> {
    const { index, database, recordKeepMs, usageKeepMs } = this.#options;
    const { signal } = this.#stopped;
    const unlisted = await index.revisions();
    const runs = await openRuns(database);
    await forEach(this.#list("ExecutionStatus = 'Running'"), signal, async (execution) => {
      const { facts, status } = sandboxIn(execution);
      const revision = unlisted.get(facts.id) ?? -1;
      unlisted.delete(facts.id);
      const run = isInRun(status) ? runOf(status) : undefined;
      if (revision < status.revision || runs.get(uidOf(facts)) !== run) await this.refresh(facts.id);
    });
    await inParallel(unlisted.keys(), (id) => this.refresh(id));
    const since = (await database.run((db) => getMeta(db, BUILT))) === 'all' ? this.#lastEndAtStart : 0;
    if (since !== undefined) {
      const closed = `CloseTime > '${new Date(Math.max(since - LIST_LAG_MS, LIST_LAG_MS)).toISOString()}'`;
      await this.#putAll(`ExecutionStatus != 'Running' AND ExecutionStatus != 'ContinuedAsNew' AND ${closed}`);
      await database.run((db) => setMeta(db, BUILT, 'all'));
      this.#lastEndAtStart = undefined;
    }
    await index.prune(Date.now() - recordKeepMs - ROW_OUTLASTS_MS);
    await pruneEvents(database);
    for (const prune of [pruneUsage, pruneAuditLog]) await prune(database, Date.now() - usageKeepMs);
    await updateUsageDays(database);
  }

  stop(): void {
    this.#stopped.abort();
  }

  async *#list(condition: string): AsyncGenerator<Execution> {
    const query = `WorkflowType = '${SANDBOX_WORKFLOW}' AND ${condition}`;
    for await (const execution of this.#options.client.workflow.list({ query })) {
      // A workflow that was started by hand has no such memo, and is no sandbox.
      if (Sandbox.safeParse(execution.memo).success) yield execution;
    }
  }

  async #put(execution: Execution): Promise<void> {
    const { index, database } = this.#options;
    const memo = Sandbox.parse(execution.memo);
    const at = closeTimeOf(execution)?.getTime();
    const terminated = execution.status.name === 'TERMINATED' || !memo.status.end;
    // First, since nothing looks again at a sandbox whose row has ended.
    await recordMemo(database, memo, at === undefined ? undefined : { at, terminated });
    await index.put(sandboxIn(execution), at);
  }

  #putAll(condition: string): Promise<void> {
    return forEach(this.#list(condition), this.#stopped.signal, (execution) => this.#put(execution));
  }

  #describe(id: string): Promise<Execution | undefined> {
    return describeIfKnown(this.#options.client, sandboxWorkflowId(id), DESCRIBE_TIMEOUT_MS);
  }

  /** `work` says how long to wait before its next turn. */
  async #repeat(what: string, work: () => Promise<number>): Promise<void> {
    const { signal } = this.#stopped;
    while (!signal.aborted) {
      const delay = await work().catch((err: unknown) => {
        // An outage has been reported by others.
        this.#options.logger[signal.aborted || failureOf(err) instanceof AenvError ? 'debug' : 'warn'](
          { err },
          `could not ${what}`,
        );
        return TERMINATED_INTERVAL_MS;
      });
      await rest(delay, signal);
    }
  }
}
