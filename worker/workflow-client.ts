import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import type { UpdateDefinition } from '@temporalio/common';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import { AenvError } from '../domain/errors.ts';
import { sandboxWorkflowId } from '../domain/names.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import { type Entry, isBuild } from '../host/sandboxes/ledger.ts';
import type { Supervisor } from '../host/sandboxes/supervisor.ts';
import { within } from '../temporal/deadline.ts';
import { failureOf } from '../temporal/failures.ts';
import { signalIfOpen } from '../temporal/open-workflows.ts';
import { acrossRuns } from '../temporal/updates.ts';
import { messageOf } from '../util/errors.ts';
import { rest } from '../util/timers.ts';
import {
  machineDiedSignal,
  machineMissingSignal,
  moveUpdate,
  type Reply,
  type SuspendRequest,
  suspendUpdate,
  wakeUpdate,
} from '../workflows/sandbox/messages.ts';

const RETRY_MS = 1_000;
const CALL_TIMEOUT_MS = 10_000;
const SUSPEND_TIMEOUT_MS = 120_000;
const MOVE_TIMEOUT_MS = 1_200_000;
const PARALLEL_CALLS = 4;

export interface WorkflowClientOptions {
  client: Client;
  supervisor: Supervisor;
  logger: Logger;
}

/** What a host says to the workflows that own its machines. */
export class WorkflowClient {
  /** How many moves are under way. */
  moving = 0;
  readonly #client: Client;
  readonly #supervisor: Supervisor;
  readonly #logger: Logger;
  readonly #stopped = new AbortController();
  #reporting = false;

  constructor({ client, supervisor, logger }: WorkflowClientOptions) {
    this.#client = client;
    this.#supervisor = supervisor;
    this.#logger = logger;
  }

  /** Reports deaths until `stop`. */
  watch(): void {
    this.#supervisor.on('death', () => void this.#reportDeaths());
    void this.#reportDeaths();
  }

  stop(): void {
    this.#stopped.abort();
  }

  async suspend(id: string, request: SuspendRequest): Promise<void> {
    await this.#update(id, suspendUpdate, request, SUSPEND_TIMEOUT_MS);
  }

  /** Has every running sandbox suspended, and returns how many still run. */
  async suspendAll(): Promise<number> {
    const running = this.#supervisor.entries().filter(({ machine }) => machine);
    await this.#forEach(running, 'suspend', async (entry) => {
      const { id } = entry;
      // A build starts its step again.
      if (isBuild(entry))
        return this.#supervisor.abandon(id, { reason: 'machine-failed', detail: 'The server stopped.' });
      await this.#supervisor.setWakeAtStart(id, true);
      await this.suspend(id, { reason: 'the server is stopping' });
    });
    return this.#supervisor.running().length;
  }

  /** The ledger waits for no disk, so a power cut may have taken all trace of a machine. */
  async reportMissing(host: string): Promise<void> {
    const { host: hostAttribute, state } = SEARCH_ATTRIBUTES;
    const query = `ExecutionStatus = 'Running' AND ${hostAttribute.name} = '${host}' AND ${state.name} = 'running'`;
    const running = new Set(this.#supervisor.running().map(({ id }) => sandboxWorkflowId(id)));
    for await (const { workflowId } of this.#client.workflow.list({ query })) {
      if (!running.has(workflowId))
        await signalIfOpen(this.#client.workflow.getHandle(workflowId), machineMissingSignal.name);
    }
  }

  /** Wakes what `suspendAll` suspended in an earlier run. */
  async wakeAll(): Promise<void> {
    const suspended = this.#supervisor.entries().filter(({ wakeAtStart }) => wakeAtStart);
    if (suspended.length > 0) this.#logger.info(`Resuming ${suspended.length} sandboxes.`);
    await this.#forEach(suspended, 'resume', async ({ id }) => {
      await this.#update(id, wakeUpdate, {}, SUSPEND_TIMEOUT_MS);
      await this.#supervisor.setWakeAtStart(id, false);
    });
  }

  /** Has every running sandbox moved to another host, and returns why one could not be. A build is left to finish. */
  moveAll(from: string): Promise<string | undefined> {
    const running = this.#supervisor.entries().filter((entry) => entry.machine && !isBuild(entry));
    return this.#forEach(running, 'move', async ({ id }) => {
      this.moving++;
      await this.#update(id, moveUpdate, { from }, MOVE_TIMEOUT_MS).finally(() => this.moving--);
    });
  }

  #update<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    timeoutMs: number,
  ): Promise<Reply> {
    const handle = this.#client.workflow.getHandle(sandboxWorkflowId(id));
    return within(this.#client, timeoutMs, () => acrossRuns(() => handle.executeUpdate(update, { args: [request] })));
  }

  /** Returns the last problem. */
  async #forEach(entries: Entry[], action: string, work: (entry: Entry) => Promise<void>): Promise<string | undefined> {
    let problem: string | undefined;
    await pLimit(PARALLEL_CALLS).map(entries, async (entry) => {
      try {
        await work(entry);
      } catch (error) {
        const reason = failureOf(error);
        const ended = reason instanceof AenvError && reason.kind === 'not-found';
        if (ended || error instanceof WorkflowNotFoundError) return this.#supervisor.end(entry.id);
        problem = messageOf(reason);
        this.#logger.warn({ sandbox: entry.id, reason: problem }, `could not ${action} a sandbox`);
      }
    });
    return problem;
  }

  /** Empties the outbox. It is on disk, so a death that is not reported now is reported after the next start. */
  async #reportDeaths(): Promise<void> {
    if (this.#reporting) return;
    this.#reporting = true;
    while (this.#supervisor.deaths().length > 0 && !this.#stopped.signal.aborted) {
      for (const { owner, ...death } of this.#supervisor.deaths()) {
        try {
          const handle = this.#client.workflow.getHandle(owner);
          await within(this.#client, CALL_TIMEOUT_MS, () => signalIfOpen(handle, machineDiedSignal.name, death));
          await this.#supervisor.reported(death);
        } catch (error) {
          this.#logger.debug({ err: error, sandbox: death.id }, 'could not report a death yet');
          await rest(RETRY_MS, this.#stopped.signal);
        }
      }
    }
    this.#reporting = false;
  }
}
