import { randomUUID } from 'node:crypto';
import {
  type Client,
  WithStartWorkflowOperation,
  WorkflowExecutionAlreadyStartedError,
  WorkflowFailedError,
  type WorkflowHandle,
  WorkflowNotFoundError,
} from '@temporalio/client';
import type { UpdateDefinition } from '@temporalio/common';
import { AenvError } from '../domain/errors.ts';
import { FINAL_REVISION } from '../domain/host.ts';
import { isId, SANDBOX_WORKFLOW, sandboxWorkflowId } from '../domain/names.ts';
import { CLIENT_STATE, Sandbox } from '../domain/sandbox.ts';
import {
  killSignal,
  type Reply,
  type SandboxInput,
  startedUpdate,
  startOptions,
  wakeUpdate,
} from '../workflows/sandbox/messages.ts';
import type { AnsweredChanges } from './answered-changes.ts';
import type { Routes } from './routes-cache.ts';

/** Clients give up after 60 s unless told otherwise, and a large fork or snapshot may need longer. */
const CALL_TIMEOUT_MS = 600_000;
const READ_TIMEOUT_MS = 15_000;

export const sandboxNotFound = (id: string): AenvError =>
  new AenvError('not-found', `Sandbox ${id.slice(0, 64)} was not found.`);

export interface SandboxesOptions {
  client: Client;
  routes: Routes;
  changes: AnsweredChanges;
}

/** The front door's side of the sandbox workflow. */
export class Sandboxes {
  readonly #options: SandboxesOptions;
  /** The latest call to each sandbox, while it is under way. */
  readonly #latest = new Map<string, { key: string; reply: Promise<Reply> }>();

  constructor(options: SandboxesOptions) {
    this.#options = options;
  }

  /** Answers once the sandbox runs. For an id that exists, it answers as it did the first time. */
  async create(input: SandboxInput): Promise<Reply> {
    const { client } = this.#options;
    const startWorkflowOperation = new WithStartWorkflowOperation(SANDBOX_WORKFLOW, {
      ...startOptions(input),
      workflowIdConflictPolicy: 'USE_EXISTING',
    });
    try {
      const options = { updateId: startedUpdate.name, startWorkflowOperation };
      return await this.#seen(
        await this.#within(CALL_TIMEOUT_MS, () => client.workflow.executeUpdateWithStart(startedUpdate, options)),
      );
    } catch (error) {
      if (error instanceof WorkflowExecutionAlreadyStartedError) return this.#startOfClosed(input.facts.id);
      throw error;
    }
  }

  /** Waits for a sandbox that another workflow has started. */
  async started(id: string): Promise<Reply> {
    try {
      const update = (): Promise<Reply> =>
        this.#handle(id).executeUpdate(startedUpdate, { updateId: startedUpdate.name });
      return await this.#seen(await this.#within(CALL_TIMEOUT_MS, update));
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return this.#startOfClosed(id);
      throw error;
    }
  }

  /** A sandbox that clients can see. This read is never out of date, and needs no worker. */
  async find(id: string): Promise<Sandbox | undefined> {
    const found = await this.#describe(id);
    return found?.open && CLIENT_STATE[found.sandbox.status.state] ? found.sandbox : undefined;
  }

  async get(id: string): Promise<Sandbox> {
    const sandbox = await this.find(id);
    if (!sandbox) throw sandboxNotFound(id);
    return sandbox;
  }

  /** The host of a sandbox that clients see as running, once it has a machine there. */
  async awake(id: string): Promise<string | undefined> {
    const sandbox = await this.find(id);
    if (!sandbox || CLIENT_STATE[sandbox.status.state] !== 'running') return undefined;
    const { status } = await this.send(id, wakeUpdate, {});
    return status.state === 'running' ? status.host : undefined;
  }

  /** Whether the sandbox exists, or did: `refused` if it ended only because no host would take it. */
  async standing(id: string): Promise<'new' | 'refused' | 'made'> {
    const sandbox = (await this.#describe(id))?.sandbox;
    if (!sandbox) return 'new';
    const kind = sandbox.status.end?.kind;
    return kind === 'exhausted' || kind === 'unavailable' ? 'refused' : 'made';
  }

  /** Temporal allows a workflow only ten updates in flight, so a call that equals the one before it shares its reply. */
  send<Request>(
    id: string,
    update: UpdateDefinition<Reply, [Request]>,
    request: Request,
    requestId: string = randomUUID(),
  ): Promise<Reply> {
    const key = JSON.stringify([update.name, request]);
    const latest = this.#latest.get(id);
    if (latest?.key === key) return latest.reply;
    const reply = this.#call(id, (handle) => handle.executeUpdate(update, { args: [request], updateId: requestId }))
      .then((answer) => this.#seen(answer))
      .finally(() => this.#latest.get(id)?.reply === reply && this.#latest.delete(id));
    this.#latest.set(id, { key, reply });
    return reply;
  }

  /** Answers once the machine is gone and the workflow has closed. */
  async kill(id: string): Promise<void> {
    this.#latest.delete(id);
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

  async #startOfClosed(id: string): Promise<Reply> {
    const sandbox = (await this.#describe(id))?.sandbox;
    if (!sandbox) throw sandboxNotFound(id);
    const { end } = sandbox.status;
    if (end?.reason === 'start-failed')
      throw new AenvError(end.kind ?? 'failed', `Sandbox ${id} did not start: ${end.detail}`);
    return { changed: false, ...sandbox };
  }

  async #describe(id: string): Promise<{ sandbox: Sandbox; open: boolean } | undefined> {
    if (!isId(id)) return undefined;
    try {
      const { memo, status } = await this.#within(READ_TIMEOUT_MS, () => this.#handle(id).describe());
      return { sandbox: Sandbox.parse(memo), open: status.name === 'RUNNING' || status.name === 'CONTINUED_AS_NEW' };
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return undefined;
      throw error;
    }
  }

  async #call<T>(id: string, call: (handle: WorkflowHandle) => Promise<T>): Promise<T> {
    if (!isId(id)) throw sandboxNotFound(id);
    try {
      return await this.#within(CALL_TIMEOUT_MS, () => call(this.#handle(id)));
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

  #within<T>(milliseconds: number, call: () => Promise<T>): Promise<T> {
    return this.#options.client.withDeadline(Date.now() + milliseconds, call);
  }
}
