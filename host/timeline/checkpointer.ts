import type { Logger } from 'pino';
import { AenvError, mayPass } from '../../domain/errors.ts';
import { randomId } from '../../domain/ids.ts';
import type { LayerId } from '../../domain/layer.ts';
import { unnumberedSnapshotId } from '../../domain/timeline/checkpoints.ts';
import type { StepEnd } from '../../domain/timeline/record.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { withStoreTimeout } from '../../store/outage.ts';
import { messageOf } from '../../util/errors.ts';
import { rest, unlessCheckFails } from '../../util/timers.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import type { Persister } from '../snapshots/persister.ts';
import type { Recorder } from './recorder.ts';

/** How long a step waits for a checkpoint that keeps failing. Clients give up after a minute. */
const HOLD_MS = 20_000;
const RETRY_MS = 1_000;
/** Each capture that fails stops the guest and may add a layer, so one that nobody waits for is tried seldom. */
const IDLE_RETRY_MS = 300_000;
/** A large upload may take any time, for as long as the store answers. */
const STORE_CHECK_MS = 10_000;

export interface CheckpointTools {
  recorder: Recorder;
  persister: Persister;
  snapshots: LocalSnapshots;
  store: ObjectStore;
  /** Deletes the files of these layers, unless something here needs them. */
  discardLayers: (ids: LayerId[]) => Promise<unknown>;
  logger: Logger;
}

export interface CheckpointSubject {
  id: string;
  epoch: number;
  gone: AbortSignal;
  /** Runs `work` in the sandbox's turn. */
  inTurn: <T>(work: () => Promise<T>) => Promise<T>;
  /** Saves the machine with its memory, and lets it go on. */
  capture: (snapshotId: string) => Promise<void>;
}

interface Waiter extends PromiseWithResolvers<void> {
  end?: StepEnd;
  since: number;
}

interface Taken {
  snapshotId: string;
  batch: Waiter[];
}

/**
 * Takes one machine's checkpoints, one at a time, each for all who waited when it began. A step's end enters the record
 * only together with its checkpoint, so the record never shows a result that a lost host could take back.
 */
export class Checkpointer {
  readonly #tools: CheckpointTools;
  readonly #subject: CheckpointSubject;
  #waiting: Waiter[] = [];
  #resting: AbortController | undefined;
  /** The layers of the last checkpoint, with their sizes in the store. */
  #stored = new Map<LayerId, number>();

  constructor(tools: CheckpointTools, subject: CheckpointSubject) {
    this.#tools = tools;
    this.#subject = subject;
    subject.gone.addEventListener('abort', () => this.#fail(this.#waiting, subject.gone.reason));
  }

  get isBusy(): boolean {
    return this.#waiting.length > 0;
  }

  /** Resolves once the machine as it is now, or later, is durable. After a rejection the work still goes on. */
  save(end?: StepEnd, { hasTurn = false } = {}): Promise<void> {
    const waiter = { ...Promise.withResolvers<void>(), end, since: Date.now() };
    if (this.#subject.gone.aborted) this.#fail([waiter], this.#subject.gone.reason);
    else if (this.#waiting.push(waiter) === 1) void this.#run(hasTurn);
    this.#resting?.abort();
    return waiter.promise;
  }

  async #run(hasTurn: boolean): Promise<void> {
    const { id, gone, inTurn } = this.#subject;
    let taken: Taken | undefined;
    for (let failures = 0; !gone.aborted;) {
      try {
        taken ??= await (hasTurn ? this.#take() : inTurn(() => this.#take()));
        await this.#publish(taken);
        const { snapshotId, batch } = taken;
        void this.#forget(snapshotId);
        [taken, failures] = [undefined, 0];
        for (const { resolve } of batch) resolve();
        this.#waiting = this.#waiting.slice(batch.length);
        if (this.#waiting.length === 0) return;
      } catch (err) {
        const level = failures++ > 0 || gone.aborted ? 'debug' : 'warn';
        this.#tools.logger[level]({ err, sandbox: id }, 'a checkpoint failed');
        const overdue = this.#waiting.filter(({ since }) => !mayPass(err) || since + HOLD_MS < Date.now());
        this.#fail(overdue, err);
        if (taken || overdue.length < this.#waiting.length) await rest(Math.min(failures, 5) * RETRY_MS, gone);
        else await rest(IDLE_RETRY_MS, AbortSignal.any([gone, (this.#resting = new AbortController()).signal]));
      }
    }
    if (taken) await this.#forget(taken.snapshotId);
  }

  async #take(): Promise<Taken> {
    const { id, gone, capture } = this.#subject;
    gone.throwIfAborted();
    const taken = { snapshotId: unnumberedSnapshotId(id, randomId()), batch: [...this.#waiting] };
    await capture(taken.snapshotId).catch(async (error: unknown) => {
      await this.#forget(taken.snapshotId);
      throw error;
    });
    return taken;
  }

  async #publish({ snapshotId, batch }: Taken): Promise<void> {
    const { recorder, persister, store, discardLayers } = this.#tools;
    const { id, epoch, gone } = this.#subject;
    const publishing = persister.publishAtOnce(snapshotId, this.#stored);
    // Its steps have failed by then, and a rollback that has must not become the newest state.
    const stored = publishing.then(() => gone.throwIfAborted());
    const committed = recorder.commit(id, { snapshotId, epoch, ends: batch.flatMap(({ end }) => end ?? []) }, stored);
    const [sizes] = await unlessCheckFails(Promise.all([publishing, stored, committed]), STORE_CHECK_MS, () =>
      withStoreTimeout(store.size(keys.fleet)),
    );
    // What a merge has replaced is in the store, and would otherwise pile up here with each step.
    const replaced = [...this.#stored.keys()].filter((layer) => !sizes.has(layer));
    this.#stored = sizes;
    if (replaced.length > 0) discardLayers(replaced).catch(() => undefined);
  }

  /** What this leaves, the next start of the worker removes. */
  #forget(snapshotId: string): Promise<void> {
    return this.#tools.snapshots.remove(snapshotId).catch(() => undefined);
  }

  #fail(waiters: Waiter[], cause: unknown): void {
    const reason = this.#subject.gone.aborted ? 'The machine has stopped.' : messageOf(cause);
    const error = new AenvError('unavailable', `The checkpoint could not be stored: ${reason}`, { cause });
    for (const { reject } of waiters) reject(error);
  }
}
