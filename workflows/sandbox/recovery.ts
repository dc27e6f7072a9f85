import { isCancellation, log } from '@temporalio/workflow';
import type { SandboxEnd } from '../../domain/sandbox.ts';
import type { Checkpoint } from '../../domain/timeline/checkpoints.ts';
import { after } from '../../domain/transitions.ts';
import { reasonFor, shared, UNTIL_ANSWERED } from '../calls.ts';
import type { Machines } from './machines.ts';
import type { Deaths } from './messages.ts';
import type { StateMachine } from './state-machine.ts';

/** A guest that dies again after so many recoveries, with no step in between, would do so for ever. */
const MAX_RECOVERIES = 3;
const DEATHS_COUNT_FOR_MS = 600_000;
/** How many losses one request may meet. */
const MAX_LOSSES = 5;

export interface RecoveryOptions {
  states: StateMachine;
  machines: Machines;
  wake: () => Promise<unknown>;
  /** Called if the sandbox cannot go on. */
  end: (end: SandboxEnd) => void;
  deaths: Deaths | undefined;
}

/** Lets a sandbox with checkpoints go on after the loss of its machine or its host. */
export class Recovery {
  deaths: Deaths | undefined;
  readonly #states: StateMachine;
  readonly #machines: Machines;
  readonly #wake: RecoveryOptions['wake'];
  readonly #end: RecoveryOptions['end'];

  constructor({ states, machines, wake, end, deaths }: RecoveryOptions) {
    this.#states = states;
    this.#machines = machines;
    this.#wake = wake;
    this.#end = end;
    this.deaths = deaths;
  }

  /** Runs a request. If a machine or a host is lost under it, the sandbox recovers and the request runs again. */
  async around<T>(work: () => Promise<T> | T): Promise<T> {
    for (let losses = 0; ; losses++) {
      try {
        if (losses > 0) await this.#goOn();
        return await work();
      } catch (error) {
        const loss = isCancellation(error) || losses === MAX_LOSSES ? undefined : await this.#lossBehind(error);
        if (!loss) throw error;
        const end = await this.#returnToCheckpoint(loss);
        if (!end) continue;
        this.#end(end);
        throw error;
      }
    }
  }

  /** Call it within `around`. */
  async afterDeath(death: SandboxEnd): Promise<void> {
    const end = await this.#returnToCheckpoint(death);
    if (end) this.#end(end);
    else await this.#goOn();
  }

  async #lossBehind(error: unknown): Promise<SandboxEnd | undefined> {
    const { type, message: detail } = reasonFor(error);
    const { state, host } = this.#states.status;
    if (type === 'host-lost') return { reason: type, detail };
    if (type !== 'failed' || state !== 'running') return undefined;
    return this.#machines.runsOn(host).then(
      (runs) => (runs ? undefined : { reason: 'machine-failed', detail }),
      (failure: unknown) => (reasonFor(failure).type === 'host-lost' ? this.#lossBehind(failure) : undefined),
    );
  }

  /** Leaves the sandbox with no machine, and with the snapshot that has every step that was answered. */
  async #returnToCheckpoint(loss: SandboxEnd): Promise<SandboxEnd | undefined> {
    const { facts, status } = this.#states;
    const machines = this.#machines;
    const startedFromSaved = status.state === 'running' || machines.lost;
    Object.assign(machines, { host: undefined, lost: false });
    const request = { purpose: 'recover', id: facts.id, epoch: machines.epoch, saved: status.snapshot } as const;
    const ending = (why: string): SandboxEnd => ({ ...loss, detail: `${why} ${loss.detail ?? ''}`.trim() });
    let point;
    try {
      point = await shared(`Recover from ${loss.reason}`, UNTIL_ANSWERED).fenceRecord({ ...request, startedFromSaved });
    } catch (error) {
      if (isCancellation(error)) throw error;
      return ending(`It could not recover: ${reasonFor(error).message}`);
    }
    // Without a checkpoint its start was never answered, and may simply be made again.
    if (!point) return status.state === 'starting' ? undefined : loss;
    const checkpoint = point === 'saved' ? undefined : point;
    if (loss.reason !== 'host-lost' && this.#keepsDying(checkpoint)) {
      return ending(`Its machine died again after ${MAX_RECOVERIES} recoveries.`);
    }
    const next = status.state === 'running' ? after(status, 'lose') : { ...status };
    if (checkpoint) next.snapshot = { id: checkpoint.snapshotId, host: status.host };
    if (checkpoint && next.state === 'paused') next.keptMemory = true;
    this.#states.set(next);
    return undefined;
  }

  /** A sandbox that finds no room stays suspended, and its next request wakes it. */
  async #goOn(): Promise<void> {
    await this.#wake().catch((error: unknown) => {
      const { type, message } = reasonFor(error);
      if (isCancellation(error) || type === 'host-lost') throw error;
      log.warn('it could not go on yet', { reason: message });
    });
  }

  #keepsDying(checkpoint: Checkpoint | undefined): boolean {
    const { step = checkpoint?.step, count = 0, at = 0 } = this.deaths ?? {};
    const isRepeat = (checkpoint?.step ?? step) === step && Date.now() < at + DEATHS_COUNT_FOR_MS;
    this.deaths = { step: checkpoint?.step ?? step, count: isRepeat ? count + 1 : 1, at: Date.now() };
    return this.deaths.count > MAX_RECOVERIES;
  }
}
