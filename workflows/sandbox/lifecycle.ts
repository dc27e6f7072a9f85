import { isCancellation, log } from '@temporalio/workflow';
import { isSameSize, type Size } from '../../domain/machine.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import type { Egress } from '../../domain/network.ts';
import { resourcesOf, type SandboxEnd, type SandboxFacts, type SandboxStatus } from '../../domain/sandbox.ts';
import { sizeAsked, sizeRefusal } from '../../domain/sizes.ts';
import { after, afterStart, afterStop, type Started, ttlCounts } from '../../domain/transitions.ts';
import { reasonFor, refusal, shared, UNTIL_ANSWERED } from '../calls.ts';
import { startPersist } from '../persist.ts';
import { findHost } from '../placing.ts';
import type { Occasion } from './events.ts';
import { startForks } from './forks.ts';
import { callPatchHook } from './hooks.ts';
import { type Captured, type CaptureOptions, type Counters, type MachineOptions, Machines } from './machines.ts';
import type {
  ForkRequest,
  PauseRequest,
  ResumeRequest,
  RollbackRequest,
  SandboxInput,
  SnapshotRequest,
  SuspendRequest,
} from './messages.ts';
import { Recovery } from './recovery.ts';
import { firstStart } from './starting.ts';
import { StateMachine } from './state-machine.ts';

const REMEMBERED_PAUSES = 100;

const EXPIRY_RETRY_SECONDS = 30;

const fromNow = (seconds: number): string => new Date(Date.now() + seconds * 1000).toISOString();

const expiryAfter = (seconds: number | undefined): Pick<SandboxStatus, 'expiresAt'> => ({
  expiresAt: seconds === undefined ? undefined : fromNow(seconds),
});

/**
 * What each request does to a sandbox. The caller runs one method at a time, so each finds it in no intent. Those that
 * return a boolean say whether they changed anything.
 */
export class SandboxLifecycle {
  readonly facts: SandboxFacts;
  readonly states: StateMachine;
  /** Present if it has checkpoints. */
  readonly recovery: Recovery | undefined;
  /** Temporal limits a run's open children, abandoned ones included. */
  children = 0;
  /** Persists that have not started yet. This run must not close before they have. */
  persistsStarting = 0;
  /** The name of the key whose kill has ended it. */
  killedBy: string | undefined;
  readonly #machines: Machines;
  readonly #metadataHashes: string[];
  /** The latest of this run's pauses and suspensions that no name or fork has taken. They are garbage at its end. */
  #unshared: string[] = [];

  constructor(input: SandboxInput, end: (end: SandboxEnd) => void) {
    const { facts, status, progress, metadataHashes } = input;
    this.facts = facts;
    this.states = new StateMachine(input);
    this.#machines = new Machines(
      facts,
      progress,
      status.state === 'running' || status.state === 'starting' ? status.host : undefined,
    );
    this.#machines.egress = status.egress;
    this.#machines.sealedParams = status.sealedParams;
    this.#machines.resources = resourcesOf(input);
    this.#metadataHashes = metadataHashes;
    const parts = { states: this.states, machines: this.#machines, wake: () => this.wake(), end };
    this.recovery = facts.checkpoints ? new Recovery({ ...parts, deaths: progress?.deaths }) : undefined;
  }

  get status(): SandboxStatus {
    return this.states.status;
  }

  get counters(): Counters {
    return { epoch: this.#machines.epoch, operation: this.#machines.operation };
  }

  /** When the TTL runs out, or a paused sandbox's retention, if either is counting. */
  get deadline(): number | undefined {
    const { state, endAt, expiresAt } = this.status;
    if (ttlCounts(state)) return Date.parse(endAt);
    return state === 'paused' && expiresAt !== undefined ? Date.parse(expiresAt) : undefined;
  }

  async start(input: SandboxInput, timeoutSeconds: number): Promise<void> {
    const { parent, templateName, templateId } = this.facts;
    const summary = parent ? `Start as a fork of ${parent}` : `Start from ${templateName ?? templateId}`;
    const { snapshot, host: planned } = this.status;
    // After a recovery the planned host is lost, and the snapshot may be a checkpoint.
    const where = input.start?.unplaced || this.#machines.epoch > 0 ? { prefer: planned } : { firstChoice: planned };
    const options = snapshot.id === input.status.snapshot.id ? firstStart(input) : ({ purpose: 'wake' } as const);
    const started = await this.#machines.start(summary, snapshot, options, where);
    this.states.key = this.facts.key;
    this.states.complete(afterStart(this.status, started, timeoutSeconds));
    this.states.key = undefined;
  }

  async pause({ memory = true, strict }: PauseRequest, requestId?: string, summary = 'Pause'): Promise<boolean> {
    if (this.status.state === 'paused') return false;
    // Only a guest that runs can flush its disk, or show that it answers.
    if (!memory || strict) await this.wake();
    const expiry = expiryAfter(this.status.retentionSeconds);
    if (this.status.state === 'suspended')
      this.states.set({ ...after(this.status, 'pause'), ...expiry, keptMemory: true });
    else await this.#stop('pause', summary, { memory, strict, requestId }, expiry);
    return true;
  }

  async resume({ timeoutSeconds, memory = true, size: wanted }: ResumeRequest, requestId?: string): Promise<boolean> {
    if (this.status.state !== 'paused') {
      await this.wake();
      this.extendTimeout(timeoutSeconds);
      return false;
    }
    const restore = memory && this.status.keptMemory;
    const size = wanted && this.#otherSize(wanted);
    if (restore && size) {
      const remedy = 'resume it at the size that it has, or with memory: false, which ends its processes';
      throw refusal(
        'invalid',
        `cpuCount and memoryMB: cannot change in a sandbox that was paused with its memory; ${remedy}`,
      );
    }
    const summary = restore ? 'Resume' : 'Resume by booting';
    await this.#restart('resume', summary, { requestId, boot: !restore || undefined, size }, timeoutSeconds);
    return true;
  }

  async suspend({ reason, idleAt }: SuspendRequest): Promise<boolean> {
    if (this.status.state !== 'running') return false;
    await this.#stop('suspend', `Suspend: ${reason}`, { memory: true, idleAt });
    return true;
  }

  async wake(requestId?: string): Promise<boolean> {
    if (this.status.state !== 'suspended') return false;
    await this.#restart('wake', 'Wake', { requestId });
    return true;
  }

  async move(from: string): Promise<boolean> {
    if (this.status.state !== 'running' || this.status.host !== from) return false;
    // Asked first, so that a machine with nowhere to go is not even stopped.
    await findHost({ resources: resourcesOf(this), ...this.#machines.features, leaving: from });
    await this.suspend({ reason: 'its host is draining' });
    const { snapshot } = this.status;
    await this.#startOrCarryOn(snapshot, () =>
      this.#machines.start(`Move from ${from}`, snapshot, { purpose: 'move' }, { leaving: from }),
    );
    return true;
  }

  /** The sandbox runs afterwards. If the snapshot does not start, the sandbox is as it was. */
  async rollBack({ snapshot, name, timeoutSeconds }: RollbackRequest): Promise<boolean> {
    const occasion: Occasion | undefined =
      this.status.state === 'paused' ? undefined : { type: 'updated', changed: 'rollback' };
    await this.suspend({ reason: 'in case the rollback fails' });
    const start = (): Promise<Started> =>
      this.#machines.start(
        `Roll back to ${name}`,
        snapshot,
        { purpose: 'rollback', rollbackTo: name },
        { prefer: this.status.host },
      );
    await this.#startOrCarryOn(snapshot, start, timeoutSeconds);
    if (occasion) this.states.note(occasion);
    return true;
  }

  /** The sandbox's end, if its host has no record of its machine, as after a power cut. */
  async checkMachine(): Promise<SandboxEnd | undefined> {
    if (this.status.state !== 'running' || (await this.#machines.isKnownTo(this.status.host))) return undefined;
    return { reason: 'machine-failed', detail: 'The machine ended while the server was down.' };
  }

  /** Fails with `host-lost` unless all of the sandbox is in the store. */
  async loseHost(host: string): Promise<void> {
    const { state, snapshot } = this.status;
    if (this.status.host !== host) return;
    if (state === 'running') {
      // While the news waited for its turn, the host may have come back and the sandbox recovered on it.
      if (this.recovery && (await shared(`Is ${host} back?`, UNTIL_ANSWERED).isHostBack({ host }))) return;
      this.#machines.host = undefined;
      throw refusal('host-lost', `Host ${host} was lost while the sandbox ran on it.`);
    }
    if (await shared('Is its snapshot durable?', UNTIL_ANSWERED).isDurable({ snapshotId: snapshot.id })) return;
    throw refusal('host-lost', `Host ${host} was lost before the sandbox's snapshot became durable.`);
  }

  setTimeout(seconds: number): boolean {
    this.#requireCountingTtl();
    this.states.set({ ...this.status, endAt: fromNow(seconds) }, { type: 'updated', changed: 'timeout' });
    return true;
  }

  extendTimeout(seconds: number): boolean {
    this.#requireCountingTtl();
    return fromNow(seconds) > this.status.endAt && this.setTimeout(seconds);
  }

  async setEgress(egress: Egress | undefined): Promise<boolean> {
    await this.#machines.setEgress(egress);
    this.states.set({ ...this.status, egress }, { type: 'updated', changed: 'egress' });
    return true;
  }

  async patchParams(sealedPatch: string): Promise<boolean> {
    const { id, teamId } = this.facts;
    if (this.status.state === 'paused') throw refusal('conflict', `Sandbox ${id} is paused; resume it first.`);
    await this.wake();
    const sealedParams = await callPatchHook(this.status.host, { id, teamId, sealedPatch });
    this.#machines.sealedParams = sealedParams;
    this.states.set({ ...this.status, sealedParams }, { type: 'updated', changed: 'extension' });
    return true;
  }

  /** For a sandbox that is paused, the count starts now. */
  setRetention(retentionSeconds: number | undefined): boolean {
    const expiry = expiryAfter(this.status.state === 'paused' ? retentionSeconds : undefined);
    this.states.set({ ...this.status, retentionSeconds, ...expiry }, { type: 'updated', changed: 'retention' });
    return true;
  }

  /** Acts on a deadline that has passed. Returns the sandbox's end if that is the action. */
  async expire(): Promise<SandboxEnd | undefined> {
    // A request may have moved the deadline while this waited for its turn.
    if (this.deadline === undefined || this.deadline > Date.now()) return undefined;
    if (this.status.state === 'paused') return { reason: 'expired' };
    if (this.facts.onTimeout === 'kill') return { reason: 'timeout' };
    try {
      await this.pause({ memory: this.facts.onTimeout === 'pause' }, undefined, 'Pause, as the TTL ran out');
    } catch (error) {
      if (isCancellation(error) || reasonFor(error).type === 'host-lost') throw error;
      log.warn('the pause at expiry failed', { reason: reasonFor(error).message });
      this.setTimeout(EXPIRY_RETRY_SECONDS);
    }
    return undefined;
  }

  async snapshot({ templateId, name, tag, buildId, memory = true }: SnapshotRequest): Promise<boolean> {
    if (!memory && this.status.state !== 'running') await this.#requireDiskOnlySource();
    const snapshot = await this.#snapshotOfNow('Snapshot', { purpose: 'snapshot', memory, stop: false });
    const [sandboxId, resources, { sealedParams }] = [this.facts.id, resourcesOf(this), this.status];
    await shared(`Name the snapshot ${name ?? templateId}`).publishTemplate({
      teamId: this.facts.teamId,
      templateId,
      name,
      tags: [tag],
      build: { id: buildId, snapshot, resources, sandboxId, sealedParams, createdAt: new Date().toISOString() },
    });
    this.states.note({ type: 'checkpointed' });
    return true;
  }

  async fork(request: ForkRequest): Promise<boolean> {
    const count = request.children.length;
    const snapshot = await this.#snapshotOfNow(`Snapshot for a fork into ${count}`, {
      purpose: 'fork',
      memory: true,
      stop: false,
    });
    this.children += count;
    await startForks(
      { facts: this.facts, status: this.status, metadataHashes: this.#metadataHashes },
      snapshot,
      request,
    );
    return true;
  }

  async end(end: SandboxEnd): Promise<void> {
    await this.#machines.end(`End: ${end.reason}`);
    // A start that fails is its creator's doing.
    this.states.key = end.reason === 'start-failed' ? this.facts.key : this.killedBy;
    this.states.end(end, this.#unshared);
  }

  /** Saves the machine and stops it. */
  async #stop(
    purpose: 'pause' | 'suspend',
    summary: string,
    options: Pick<CaptureOptions, 'memory' | 'strict' | 'requestId' | 'idleAt'>,
    expiry?: Pick<SandboxStatus, 'expiresAt'>,
  ): Promise<void> {
    await this.states.carryOut(
      purpose,
      async (intent) => {
        const { snapshot, unresponsive } = await this.#capture(summary, { ...options, purpose, stop: true, intent });
        this.#unshared = [...this.#unshared, snapshot.id].slice(-REMEMBERED_PAUSES);
        return afterStop(intent, snapshot, { keptMemory: options.memory, unresponsive });
      },
      expiry,
    );
    if (this.#machines.hooks) await this.#machines.hooks.stop();
  }

  /** Starts the sandbox's own snapshot, on its last host if that has room. */
  #restart(
    purpose: 'resume' | 'wake',
    summary: string,
    options: Pick<MachineOptions, 'boot' | 'size' | 'requestId'>,
    timeoutSeconds?: number,
  ): Promise<void> {
    return this.states.carryOut(purpose, async (intent) => {
      const { snapshot, host: prefer } = intent;
      const started = await this.#machines.start(summary, snapshot, { ...options, purpose, intent }, { prefer });
      return afterStart({ ...intent, size: options.size ?? intent.size }, started, timeoutSeconds);
    });
  }

  /** If `start` fails, a sandbox that was suspended for it goes on where it was. */
  async #startOrCarryOn(snapshot: SnapshotRef, start: () => Promise<Started>, timeoutSeconds?: number): Promise<void> {
    const wasPaused = this.status.state === 'paused';
    try {
      await this.states.carryOut(wasPaused ? 'resume' : 'wake', async (intent) =>
        afterStart({ ...intent, snapshot }, await start(), timeoutSeconds),
      );
    } catch (error) {
      if (isCancellation(error) || this.#machines.lost) throw error;
      if (!wasPaused) await this.#carryOn();
      // What was lost is the snapshot that it asked for, and not its own.
      const reason = reasonFor(error);
      throw reason.type === 'host-lost' ? refusal('conflict', reason.message) : reason;
    }
  }

  #carryOn(): Promise<void> {
    return this.states.carryOut('wake', async (intent) => {
      const { snapshot, host: firstChoice } = intent;
      const options = { purpose: 'wake', returning: true } as const;
      return afterStart(intent, await this.#machines.start('Carry on', snapshot, options, { firstChoice }));
    });
  }

  /** Captures the machine. A sandbox without one is already a snapshot. */
  async #snapshotOfNow(summary: string, options: CaptureOptions): Promise<SnapshotRef> {
    const { state, snapshot } = this.status;
    if (state === 'running') return (await this.#capture(summary, options)).snapshot;
    this.#unshared = this.#unshared.filter((id) => id !== snapshot.id);
    return snapshot;
  }

  async #capture(summary: string, options: CaptureOptions): Promise<Captured> {
    const captured = await this.#machines.capture(this.status.host, summary, options);
    // The start is recorded together with the reply, so the caller need not wait for it.
    this.children++;
    this.persistsStarting++;
    void startPersist(captured.snapshot).finally(() => this.persistsStarting--);
    return captured;
  }

  #otherSize(wanted: Partial<Size>): Size | undefined {
    const current = resourcesOf(this);
    const size = sizeAsked(wanted, current);
    const reason = sizeRefusal(size, current, this.facts.maxSize, 'its template has no maxCpuCount or maxMemoryMB');
    if (reason) throw refusal('invalid', reason);
    return isSameSize(size, current) ? undefined : size;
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
}
