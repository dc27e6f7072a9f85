import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import {
  isCancellation,
  log,
  ParentClosePolicy,
  startChild,
  upsertMemo,
  upsertSearchAttributes,
} from '@temporalio/workflow';
import type { StartRequest } from '../../domain/host-requests.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import type { SandboxEnd, SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';
import { SEARCH_ATTRIBUTES } from '../../domain/search-attributes.ts';
import { askHost, catalog, reasonFor, refusal } from '../calls.ts';
import { startPersist } from '../persist.ts';
import {
  type ForkRequest,
  type PauseRequest,
  type ResumeRequest,
  SANDBOX_WORKFLOW,
  type SandboxInput,
  type SnapshotRequest,
  startOptions,
} from './messages.ts';

/** Each child's start carries the metadata twice, and one workflow task must stay within a gRPC message. */
const FORKS_PER_TASK = 20;

const EXPIRY_RETRY_SECONDS = 30;

const fromNow = (seconds: number): string => new Date(Date.now() + seconds * 1000).toISOString();

/**
 * A sandbox's state, and what each request does to it. The caller runs one method at a time. Those that return a
 * boolean say whether they changed anything.
 */
export class Life {
  readonly facts: SandboxFacts;
  status: SandboxStatus;
  epoch: number;
  operation: number;
  /** Temporal limits a run's open children, abandoned ones included. */
  children = 0;
  /** Persists that have not started yet. This run must not close before they have. */
  persistsStarting = 0;
  readonly #metadataHashes: string[];

  constructor({ facts, status, progress, metadataHashes }: SandboxInput) {
    this.facts = facts;
    this.status = status;
    this.epoch = progress?.epoch ?? 0;
    this.operation = progress?.operation ?? 0;
    this.#metadataHashes = metadataHashes;
  }

  /** When the TTL runs out, if it is counting. */
  get deadline(): number | undefined {
    const { state, endAt } = this.status;
    return state === 'running' || state === 'suspended' ? Date.parse(endAt) : undefined;
  }

  async start({ timeoutSeconds, sealedEnv }: NonNullable<SandboxInput['start']>): Promise<void> {
    const { parent, templateName, templateId } = this.facts;
    await this.#startMachine(parent ? `Start as a fork of ${parent}` : `Start from ${templateName ?? templateId}`, {
      sealedEnv,
    });
    this.#publish({ state: 'running', endAt: fromNow(timeoutSeconds) });
  }

  async pause({ memory = true }: PauseRequest, summary = 'Pause'): Promise<boolean> {
    if (this.status.state === 'paused') return false;
    if (!memory) await this.wake();
    const snapshot = await this.#snapshotOfNow(summary, { memory, stop: true });
    this.#publish({ state: 'paused', snapshot, keptMemory: memory });
    return true;
  }

  async resume({ timeoutSeconds, memory = true }: ResumeRequest): Promise<boolean> {
    if (this.status.state !== 'paused') {
      await this.wake();
      this.extendTimeout(timeoutSeconds);
      return false;
    }
    const restore = memory && this.status.keptMemory;
    await this.#startMachine(restore ? 'Resume' : 'Resume by booting', restore ? {} : { boot: true });
    this.#publish({ state: 'running', endAt: fromNow(timeoutSeconds), keptMemory: undefined });
    return true;
  }

  async suspend(reason: string): Promise<boolean> {
    if (this.status.state !== 'running') return false;
    const snapshot = await this.#snapshotOfNow(`Suspend: ${reason}`, { memory: true, stop: true });
    this.#publish({ state: 'suspended', snapshot });
    return true;
  }

  async wake(): Promise<boolean> {
    if (this.status.state !== 'suspended') return false;
    await this.#startMachine('Wake', {});
    this.#publish({ state: 'running' });
    return true;
  }

  setTimeout(seconds: number): boolean {
    this.#requireCountingTtl();
    this.#publish({ endAt: fromNow(seconds) });
    return true;
  }

  extendTimeout(seconds: number): boolean {
    this.#requireCountingTtl();
    return fromNow(seconds) > this.status.endAt && this.setTimeout(seconds);
  }

  /** Acts on a TTL that has run out. Returns the sandbox's end if that is the action. */
  async expire(): Promise<SandboxEnd | undefined> {
    // A request may have moved the deadline while this waited for its turn.
    if (this.deadline === undefined || this.deadline > Date.now()) return undefined;
    if (this.facts.onTimeout === 'kill') return { reason: 'timeout' };
    try {
      await this.pause({ memory: this.facts.onTimeout === 'pause' }, 'Pause, as the TTL ran out');
    } catch (error) {
      if (isCancellation(error)) throw error;
      log.warn('the pause at expiry failed', { reason: reasonFor(error).message });
      this.setTimeout(EXPIRY_RETRY_SECONDS);
    }
    return undefined;
  }

  async snapshot({ templateId, name, tag, buildId, memory = true }: SnapshotRequest): Promise<boolean> {
    if (!memory && this.status.state !== 'running') await this.#requireDiskOnlySource();
    const snapshot = await this.#snapshotOfNow('Snapshot', { memory, stop: false });
    const { id: sandboxId, resources } = this.facts;
    await catalog(`Name the snapshot ${name ?? templateId}`).publishTemplate({
      templateId,
      name,
      tags: [tag],
      build: { id: buildId, snapshot, resources, sandboxId, createdAt: new Date().toISOString() },
    });
    return true;
  }

  async fork({ children, timeoutSeconds }: ForkRequest): Promise<boolean> {
    const snapshot = await this.#snapshotOfNow(`Snapshot for a fork into ${children.length}`, {
      memory: true,
      stop: false,
    });
    for (let first = 0; first < children.length; first += FORKS_PER_TASK) {
      const batch = children.slice(first, first + FORKS_PER_TASK);
      await Promise.all(batch.map((id) => this.#startFork(id, snapshot, timeoutSeconds)));
    }
    return true;
  }

  async end(end: SandboxEnd): Promise<void> {
    await askHost(this.status.host, `End: ${end.reason}`, (host) => host.endSandbox({ id: this.facts.id }));
    this.#publish({ state: 'ended', end });
  }

  async #startMachine(summary: string, options: Pick<StartRequest, 'sealedEnv' | 'boot'>): Promise<void> {
    const { id, templateId, unsecured } = this.facts;
    const request = { id, epoch: ++this.epoch, snapshotId: this.status.snapshot.id, templateId, unsecured, ...options };
    await askHost(this.status.host, summary, (host) => host.startMachine(request));
  }

  /** Captures the machine. A sandbox without one is already a snapshot. */
  async #snapshotOfNow(summary: string, options: { memory: boolean; stop: boolean }): Promise<SnapshotRef> {
    if (this.status.state !== 'running') return this.status.snapshot;
    const { id } = this.facts;
    const operation = ++this.operation;
    const snapshot = { id: `${id}-${operation}`, host: this.status.host };
    const request = { id, epoch: this.epoch, operation, snapshotId: snapshot.id, ...options };
    await askHost(snapshot.host, options.memory ? summary : `${summary} (disk only)`, (h) => h.captureMachine(request));
    // The start is recorded together with the reply, so the caller need not wait for it.
    this.children++;
    this.persistsStarting++;
    void startPersist(snapshot).finally(() => this.persistsStarting--);
    return snapshot;
  }

  async #startFork(id: string, snapshot: SnapshotRef, timeoutSeconds: number): Promise<void> {
    const startedAt = new Date().toISOString();
    const input: SandboxInput = {
      facts: { ...this.facts, id, parent: this.facts.id, startedAt, requestDigest: undefined },
      status: { revision: 0, state: 'starting', endAt: fromNow(timeoutSeconds), host: snapshot.host, snapshot },
      metadataHashes: this.#metadataHashes,
      start: { timeoutSeconds },
    };
    this.children++;
    try {
      await startChild(SANDBOX_WORKFLOW, {
        ...startOptions(input),
        parentClosePolicy: ParentClosePolicy.ABANDON,
        cancellationType: 'ABANDON',
      });
    } catch (error) {
      // A repeated request names the same children.
      if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
    }
  }

  #requireCountingTtl(): void {
    if (this.status.state !== 'paused') return;
    throw refusal('conflict', `Sandbox ${this.facts.id} is paused; connect to it with the timeout that you want.`);
  }

  /** A snapshot with memory cannot give up its disk alone, because unwritten data is in that memory. */
  async #requireDiskOnlySource(): Promise<void> {
    if (this.status.keptMemory === false || (await this.wake())) return;
    throw refusal(
      'conflict',
      `Sandbox ${this.facts.id} is paused with its memory; resume it for a disk-only snapshot.`,
    );
  }

  #publish(change: Partial<SandboxStatus>): void {
    const before = this.status;
    this.status = { ...before, ...change, revision: before.revision + 1 };
    upsertMemo({ status: this.status });
    if (this.status.state !== before.state) {
      upsertSearchAttributes([{ key: SEARCH_ATTRIBUTES.state, value: this.status.state }]);
    }
  }
}
