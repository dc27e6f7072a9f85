import { randomUUID } from 'node:crypto';
import {
  type Client,
  WorkflowExecutionAlreadyStartedError,
  WorkflowFailedError,
  type WorkflowHandle,
  WorkflowNotFoundError,
} from '@temporalio/client';
import type { UpdateDefinition } from '@temporalio/common';
import type { Database } from '../../db/database.ts';
import { AenvError } from '../../domain/errors.ts';
import type { AwaitedCall, Done, ReserveRequest } from '../../domain/hosts/requests.ts';
import { isId, SANDBOX_WORKFLOW, sandboxWorkflowId } from '../../domain/names.ts';
import { resourcesOf, type SandboxStatus } from '../../domain/sandbox.ts';
import { sizeAsked } from '../../domain/sizes.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { afterStart, afterStop } from '../../domain/transitions.ts';
import { within } from '../../temporal/deadline.ts';
import { acrossRuns } from '../../temporal/updates.ts';
import {
  killSignal,
  type PauseRequest,
  pauseUpdate,
  type Reply,
  type ResumeRequest,
  resumeUpdate,
  type RollbackRequest,
  rollbackUpdate,
  type SandboxInput,
  startedUpdate,
  statusUpdate,
  wakeUpdate,
} from '../../workflows/sandbox/messages.ts';
import { firstStart, startOptions, startRequestOf } from '../../workflows/sandbox/starting.ts';
import type { Keyring } from '../http/keyring.ts';
import type { RouteCache } from '../proxy/route-cache.ts';
import { unlessCheckFails } from '../../util/timers.ts';
import type { HeadStart } from './head-start.ts';
import { limitsSandboxes, type SandboxQuotas } from './quotas.ts';
import { type ReadOptions, sandboxNotFound, SandboxReads } from './reads.ts';
import { UpdateQueue } from './update-queue.ts';

const START_TIMEOUT_MS = 15_000;
/** Clients give up after 60 s unless told otherwise, and a large fork or snapshot may need longer. */
const CALL_TIMEOUT_MS = 600_000;
const DATABASE_CHECK_MS = 500;

export interface SandboxesOptions extends ReadOptions {
  client: Client;
  database: Database;
  routes: RouteCache;
  headStart: HeadStart;
  quotas: SandboxQuotas;
  keyring: Keyring;
}

/** How to hear from a host that it has done its part of an update, and what the sandbox's status is then. */
interface Shortcut {
  wait: (host: string, call: AwaitedCall, signal: AbortSignal) => Promise<Done | undefined>;
  outcome: (done: Done, host: string) => SandboxStatus;
}

/** The API server's client of the sandbox workflow. What a user's call has changed is in the index before its answer. */
export class Sandboxes extends SandboxReads {
  readonly #options: SandboxesOptions;
  readonly #updates = new UpdateQueue();

  constructor(options: SandboxesOptions) {
    super(options);
    this.#options = options;
  }

  /** The host makes the machine while Temporal records the start. See `HeadStart.reserve`. */
  reserve(host: string, request: ReserveRequest, signal: AbortSignal): Promise<string | undefined> {
    return this.#options.headStart.reserve(host, request, signal);
  }

  /** Answers once the sandbox runs. For an id that exists, it answers as it did the first time. */
  async create(input: SandboxInput): Promise<Reply> {
    const { client, headStart, index, routes } = this.#options;
    const { facts, status: intent } = input;
    const { host, snapshot } = intent;
    try {
      await within(client, START_TIMEOUT_MS, () => client.workflow.start(SANDBOX_WORKFLOW, startOptions(input)));
    } catch (error) {
      if (error instanceof WorkflowExecutionAlreadyStartedError) return this.started(facts.id);
      throw error;
    }
    this.owners.set(facts.id, teamIdOf(facts));
    const request = startRequestOf(facts, intent, { ...firstStart(input), epoch: 1, snapshotId: snapshot.id, intent });
    // A start hook comes first, and is the workflow's to call.
    const done = facts.hasHooks ? undefined : await headStart.start(host, request);
    if (!done) return this.started(facts.id);
    const status = afterStart(intent, { host, at: done.at }, input.start?.timeoutSeconds);
    routes.set(facts.id, host);
    await index.put({ facts, status });
    return { changed: true, facts, status };
  }

  /** Waits for a sandbox that another workflow has started. */
  async started(id: string): Promise<Reply> {
    const update = (): Promise<Reply> =>
      acrossRuns(() => this.#handle(id).executeUpdate(startedUpdate, { updateId: startedUpdate.name }));
    try {
      return await this.#indexed(await within(this.#options.client, CALL_TIMEOUT_MS, update));
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return this.#startOfClosed(id);
      throw error;
    }
  }

  async send<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    requestId: string = randomUUID(),
  ): Promise<Reply> {
    const send = (): Promise<Reply> => this.#update(id, update, request, requestId);
    return this.#indexed(await this.#updates.merged(id, [update.name, request], send));
  }

  async pause(id: string, request: PauseRequest): Promise<Reply> {
    const { memory = true, strict } = request;
    const reply = await this.#sendWithShortcut(id, pauseUpdate, request, {
      wait: (...call) => this.#options.headStart.pause(memory && !strict, ...call),
      outcome: ({ intent, snapshotId, unresponsive }, host) =>
        afterStop(intent, { id: snapshotId, host }, { keptMemory: memory, unresponsive }),
    });
    return this.#indexed(reply);
  }

  resume(id: string, request: ResumeRequest): Promise<Reply> {
    return this.#withinQuota(id, request.size, async () =>
      // The head start would restore the machine at the size that it had.
      request.size
        ? this.send(id, resumeUpdate, request)
        : this.#indexed(await this.#sendWithShortcut(id, resumeUpdate, request, this.#startShortcut(request))),
    );
  }

  rollBack(id: string, request: RollbackRequest): Promise<Reply> {
    return this.#withinQuota(id, undefined, () => this.send(id, rollbackUpdate, request));
  }

  /** Gives a suspended sandbox a machine, or with `resume` a paused one. This is for traffic, so only a quota needs the database. */
  wake(id: string, resume?: ResumeRequest): Promise<SandboxStatus> {
    const wake = async (): Promise<SandboxStatus> => {
      const reply = await (resume
        ? this.#sendWithShortcut(id, resumeUpdate, resume, this.#startShortcut(resume))
        : this.#sendWithShortcut(id, wakeUpdate, {}, this.#startShortcut()));
      await this.#indexed(reply).catch(() => undefined);
      return reply.status;
    };
    return resume ? this.#withinQuota(id, undefined, wake) : wake();
  }

  /** The status once the operations that are under way are over. */
  async settled(id: string, timeoutMs: number): Promise<SandboxStatus> {
    return (await this.#update(id, statusUpdate, {}, randomUUID(), timeoutMs)).status;
  }

  /** Answers once the machine is gone and the workflow has closed. */
  async kill(id: string, key: string): Promise<void> {
    const { indexer, routes } = this.#options;
    await this.#updates.beforeKill(id);
    await this.#call(id, CALL_TIMEOUT_MS, async (handle) => {
      await handle.signal(killSignal, { key });
      routes.forget(id);
      // The workflow closes once the index has its end, so never while the database is down.
      await this.#whileDatabaseIsUp(() => handle.result()).catch((error: unknown) => {
        if (!(error instanceof WorkflowFailedError)) throw error;
        // It has ended for another reason, which may be that an operator terminated it.
        return indexer.refresh(id);
      });
    });
  }

  /** For a call that would resume the sandbox. One that runs is reserved too, since a pause may get there first. */
  async #withinQuota<T>(id: string, wanted: ResumeRequest['size'], resume: () => Promise<T>): Promise<T> {
    const { keyring, quotas } = this.#options;
    const teamId = await this.teamIdOf(id);
    const team = teamId && (await keyring.findTeam(teamId));
    if (!team || !limitsSandboxes(team)) return resume();
    const { cpuCount, memoryMiB } = sizeAsked(wanted ?? {}, resourcesOf(await this.get(id)));
    // The workflow refuses a size that is not positive, and until then it must not make room for others.
    return quotas.reserving(team, [{ id, cpuCount: Math.max(cpuCount, 0), memoryMiB: Math.max(memoryMiB, 0) }], resume);
  }

  #startShortcut(resume?: ResumeRequest): Shortcut {
    return {
      wait: (...call) => this.#options.headStart.expect(...call),
      outcome: ({ intent, at }, host) => afterStart(intent, { host, at }, resume?.timeoutSeconds),
    };
  }

  /** Once the workflow has recorded its intent, the host's confirmation is as good as the workflow's reply. */
  #sendWithShortcut<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    { wait, outcome }: Shortcut,
  ): Promise<Reply> {
    return this.#updates.merged(id, [update.name, request], () => {
      const requestId = randomUUID();
      return this.#updates.orSooner(id, this.#update(id, update, request, requestId), async (signal) => {
        const known = this.lookUp(id).catch(() => undefined);
        const host = this.#options.routes.get(id) ?? (await known)?.status.host;
        if (host === undefined) return undefined;
        const done = await wait(host, { id, requestId }, signal);
        const facts = (await known)?.facts;
        return done && facts && { changed: true, facts, status: outcome(done, host) };
      });
    });
  }

  #update<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    updateId: string,
    timeoutMs = CALL_TIMEOUT_MS,
  ): Promise<Reply> {
    return this.#updates.inTurn(id, () =>
      this.#call(id, timeoutMs, (handle) =>
        acrossRuns(() => handle.executeUpdate(update, { args: [request], updateId })),
      ),
    );
  }

  async #indexed(reply: Reply): Promise<Reply> {
    const { facts, status } = reply;
    this.#options.routes.set(facts.id, status.host);
    await this.#options.indexer.record({ id: facts.id, startedAt: facts.startedAt, status });
    return reply;
  }

  async #startOfClosed(id: string): Promise<Reply> {
    const sandbox = await this.#options.indexer.describe(id);
    if (!sandbox) throw sandboxNotFound(id);
    const { end } = sandbox.status;
    if (end?.reason === 'start-failed')
      throw new AenvError(end.kind ?? 'failed', `Sandbox ${id} did not start: ${end.detail}`);
    return { changed: false, ...sandbox };
  }

  async #whileDatabaseIsUp(work: () => Promise<unknown>): Promise<void> {
    const { client, database } = this.#options;
    const over = new AbortController();
    const working = client.withAbortSignal(over.signal, work);
    await unlessCheckFails(working, DATABASE_CHECK_MS, () => database.ping()).finally(() => over.abort());
  }

  #handle(id: string): WorkflowHandle {
    return this.#options.client.workflow.getHandle(sandboxWorkflowId(id));
  }

  async #call<T>(id: string, timeoutMs: number, call: (handle: WorkflowHandle) => Promise<T>): Promise<T> {
    if (!isId(id)) throw sandboxNotFound(id);
    try {
      return await within(this.#options.client, timeoutMs, () => call(this.#handle(id)));
    } catch (error) {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
      // A workflow that was terminated has written no end. If this fails, the indexer finds it within seconds.
      await this.#options.indexer.refresh(id).catch(() => undefined);
      throw sandboxNotFound(id);
    }
  }
}
