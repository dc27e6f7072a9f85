import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  type Client,
  WorkflowExecutionAlreadyStartedError,
  WorkflowFailedError,
  type WorkflowHandle,
  WorkflowNotFoundError,
} from '@temporalio/client';
import type { UpdateDefinition } from '@temporalio/common';
import { AenvError } from '../domain/errors.ts';
import { FINAL_REVISION } from '../domain/host.ts';
import type { Done } from '../domain/host-requests.ts';
import { isId, SANDBOX_WORKFLOW, sandboxWorkflowId } from '../domain/names.ts';
import { CLIENT_STATE, Sandbox } from '../domain/sandbox.ts';
import { within } from '../temporal/deadline.ts';
import {
  firstStart,
  killSignal,
  type PauseRequest,
  pauseUpdate,
  type Reply,
  type SandboxInput,
  startedUpdate,
  startOptions,
  startRequestOf,
  wakeUpdate,
} from '../workflows/sandbox/messages.ts';
import type { AnsweredChanges } from './answered-changes.ts';
import type { HeadStart } from './head-start.ts';
import type { Routes } from './routes-cache.ts';
import { UpdateQueue } from './update-queue.ts';

/** Clients give up after 60 s unless told otherwise, and a large fork or snapshot may need longer. */
const CALL_TIMEOUT_MS = 600_000;
const READ_TIMEOUT_MS = 15_000;
const SETTLE_TIMEOUT_MS = 15_000;

interface Description {
  sandbox: Sandbox;
  open: boolean;
  /** The activities that its workflow is waiting for, and whether it has a task to do. */
  awaits: string[];
  deciding: boolean;
}

/** Between two tries of a call to a host, a workflow asks whether that host is lost. */
const awaitsHost = ({ awaits }: Description, activity: string): boolean =>
  awaits.includes(activity) || awaits.includes('isHostLost');

/** A start is answered once its machine runs, a moment before the workflow has heard of that. */
function mayHaveStarted(found: Description): boolean {
  const { state } = found.sandbox.status;
  return state === 'starting' || (state === 'paused' && (found.deciding || awaitsHost(found, 'startMachine')));
}

/** So is a pause, once its snapshot is saved. */
const mayHaveStopped = (found: Description): boolean =>
  found.sandbox.status.state === 'running' && (found.deciding || awaitsHost(found, 'captureMachine'));

export const sandboxNotFound = (id: string): AenvError =>
  new AenvError('not-found', `Sandbox ${id.slice(0, 64)} was not found.`);

export interface SandboxesOptions {
  client: Client;
  routes: Routes;
  headStart: HeadStart;
  changes: AnsweredChanges;
}

/** The front door's side of the sandbox workflow. */
export class Sandboxes {
  readonly #options: SandboxesOptions;
  readonly #updates = new UpdateQueue();

  constructor(options: SandboxesOptions) {
    this.#options = options;
  }

  /**
   * Answers once the sandbox runs. For an id that exists, it answers as it did the first time. The host makes the
   * machine while Temporal records the start, and lets it run once that is durable.
   */
  async create(input: SandboxInput): Promise<Reply> {
    const { client, headStart } = this.#options;
    const { facts, status } = input;
    const request = startRequestOf(facts, status.egress, {
      ...firstStart(input),
      epoch: 1,
      snapshotId: status.snapshot.id,
    });
    const failed = new AbortController();
    void headStart.expect(status.host, request, failed.signal);
    try {
      await within(this.#options.client, READ_TIMEOUT_MS, () =>
        client.workflow.start(SANDBOX_WORKFLOW, startOptions(input)),
      );
    } catch (error) {
      failed.abort();
      if (error instanceof WorkflowExecutionAlreadyStartedError) return this.started(facts.id);
      throw error;
    }
    const started = await headStart.start(status.host, request);
    if (!started) return this.started(facts.id).finally(() => failed.abort());
    return this.#running(input, status.host, started);
  }

  /** As `send`, for a call that may start a machine. Once the workflow has decided that, the host's word is enough. */
  sendStarting<Request>(id: string, update: UpdateDefinition<Reply, [Request]>, request: Request): Promise<Reply> {
    const { headStart, routes } = this.#options;
    return this.#updates.merged(id, [update.name, request], () => {
      const requestId = randomUUID();
      return this.#updates.orSooner(id, this.#update(id, update, request, requestId), async (signal) => {
        const described = this.#lastKnown(id);
        const host = routes.get(id) ?? (await described)?.status.host;
        const started = host === undefined ? undefined : await headStart.expect(host, { id, requestId }, signal);
        const sandbox = started && (await described);
        return sandbox && host !== undefined ? this.#running(sandbox, host, started) : undefined;
      });
    });
  }

  /** Says whether the sandbox ran until now. Once the workflow has decided on the pause, the host's word is enough. */
  pause(id: string, request: PauseRequest): Promise<boolean> {
    const { headStart, routes, changes } = this.#options;
    return this.#updates.merged(id, ['whether it paused', request], () => {
      const requestId = randomUUID();
      const answer = this.#update(id, pauseUpdate, request, requestId).then(({ changed }) => changed);
      return this.#updates.orSooner(id, answer, async (signal) => {
        const host = routes.get(id) ?? (await this.#lastKnown(id))?.status.host;
        const stopped = host === undefined ? undefined : await headStart.outcome(host, { id, requestId }, signal);
        if (!stopped) return undefined;
        changes.note({ id, ...stopped });
        return true;
      });
    });
  }

  /** Waits for a sandbox that another workflow has started. */
  async started(id: string): Promise<Reply> {
    try {
      const update = (): Promise<Reply> =>
        this.#handle(id).executeUpdate(startedUpdate, { updateId: startedUpdate.name });
      return await this.#seen(await within(this.#options.client, CALL_TIMEOUT_MS, update));
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return this.#startOfClosed(id);
      throw error;
    }
  }

  /** A sandbox that clients can see. This read is never out of date, and needs a worker only after a start or a pause. */
  async find(id: string): Promise<Sandbox | undefined> {
    const { headStart } = this.#options;
    // A host that still has the machine has answered no pause, so a long capture holds up no read.
    const isBehind = async (found: Description): Promise<boolean> =>
      mayHaveStarted(found) || (mayHaveStopped(found) && !(await headStart.hasMachine(found.sandbox.status.host, id)));
    const found = await this.#settled(id, isBehind);
    if (!found) return undefined;
    const { state } = found.sandbox.status;
    if (found.behind && (state !== 'paused' || awaitsHost(found, 'startMachine'))) {
      const doing = state === 'running' ? 'waiting for its host' : 'starting';
      throw new AenvError('unavailable', `Sandbox ${id} is ${doing}; try again shortly.`);
    }
    return CLIENT_STATE[state] ? found.sandbox : undefined;
  }

  async get(id: string): Promise<Sandbox> {
    const sandbox = await this.find(id);
    if (!sandbox) throw sandboxNotFound(id);
    return sandbox;
  }

  /** The host of a sandbox that clients see as running, once it has a machine there. */
  async awake(id: string): Promise<string | undefined> {
    const before = (await this.#settled(id, (found) => mayHaveStarted(found) || mayHaveStopped(found)))?.sandbox;
    const status =
      before?.status.state === 'suspended' ? (await this.sendStarting(id, wakeUpdate, {})).status : before?.status;
    return status?.state === 'running' || status?.state === 'starting' ? status.host : undefined;
  }

  /** Whether the sandbox exists, or did: `refused` if it ended only because no host would take it. */
  async standing(id: string): Promise<'new' | 'refused' | 'made'> {
    const sandbox = (await this.#describe(id))?.sandbox;
    if (!sandbox) return 'new';
    const kind = sandbox.status.end?.kind;
    return kind === 'exhausted' || kind === 'unavailable' ? 'refused' : 'made';
  }

  send<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    requestId: string = randomUUID(),
  ): Promise<Reply> {
    return this.#updates.merged(id, [update.name, request], () => this.#update(id, update, request, requestId));
  }

  /** Answers once the machine is gone and the workflow has closed. */
  async kill(id: string): Promise<void> {
    await this.#updates.beforeKill(id);
    await this.#call(id, async (handle) => {
      await handle.signal(killSignal);
      await handle.result().catch((error: unknown) => {
        // It has ended, if for another reason.
        if (!(error instanceof WorkflowFailedError)) throw error;
      });
    });
    const { routes, changes } = this.#options;
    await changes.record({ id, revision: FINAL_REVISION }, routes.get(id));
    routes.forget(id);
  }

  async #update<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    updateId: string,
  ): Promise<Reply> {
    const send = (): Promise<Reply> =>
      this.#call(id, (handle) => handle.executeUpdate(update, { args: [request], updateId }));
    return this.#seen(await this.#updates.inTurn(id, send));
  }

  #lastKnown(id: string): Promise<Sandbox | undefined> {
    return this.#describe(id).then(
      (found) => found?.sandbox,
      () => undefined,
    );
  }

  #running({ facts, status }: Sandbox, host: string, { revision }: Done): Reply {
    this.#options.routes.set(facts.id, host);
    this.#options.changes.note({ id: facts.id, revision });
    return { changed: true, facts, status: { ...status, revision, state: 'running', host } };
  }

  async #startOfClosed(id: string): Promise<Reply> {
    const sandbox = (await this.#describe(id))?.sandbox;
    if (!sandbox) throw sandboxNotFound(id);
    const { end } = sandbox.status;
    if (end?.reason === 'start-failed')
      throw new AenvError(end.kind ?? 'failed', `Sandbox ${id} did not start: ${end.detail}`);
    return { changed: false, ...sandbox };
  }

  /** The open workflow, once its memo is no longer behind its host, or when that has taken too long. */
  async #settled(
    id: string,
    isBehind: (found: Description) => boolean | Promise<boolean>,
  ): Promise<(Description & { behind: boolean }) | undefined> {
    const deadline = Date.now() + SETTLE_TIMEOUT_MS;
    for (let delay = 5; ; delay = Math.min(2 * delay, 200)) {
      const found = await this.#describe(id);
      if (!found?.open) return undefined;
      const behind = await isBehind(found);
      if (!behind || Date.now() > deadline) return { ...found, behind };
      await sleep(delay);
    }
  }

  async #describe(id: string): Promise<Description | undefined> {
    if (!isId(id)) return undefined;
    try {
      const { memo, status, raw } = await within(this.#options.client, READ_TIMEOUT_MS, () =>
        this.#handle(id).describe(),
      );
      return {
        sandbox: Sandbox.parse(memo),
        open: status.name === 'RUNNING' || status.name === 'CONTINUED_AS_NEW',
        awaits: raw.pendingActivities?.map(({ activityType }) => activityType?.name ?? '') ?? [],
        deciding: Boolean(raw.pendingWorkflowTask),
      };
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return undefined;
      throw error;
    }
  }

  async #call<T>(id: string, call: (handle: WorkflowHandle) => Promise<T>): Promise<T> {
    if (!isId(id)) throw sandboxNotFound(id);
    try {
      return await within(this.#options.client, CALL_TIMEOUT_MS, () => call(this.#handle(id)));
    } catch (error) {
      throw error instanceof WorkflowNotFoundError ? sandboxNotFound(id) : error;
    }
  }

  async #seen(reply: Reply): Promise<Reply> {
    const { facts, status } = reply;
    this.#options.routes.set(facts.id, status.host);
    await this.#options.changes.record({ id: facts.id, revision: status.revision }, status.host);
    return reply;
  }

  #handle(id: string): WorkflowHandle {
    return this.#options.client.workflow.getHandle(sandboxWorkflowId(id));
  }
}
