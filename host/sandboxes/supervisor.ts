import { EventEmitter, once } from 'node:events';
import type { Logger } from 'pino';
import { AenvError, FinalError } from '../../domain/errors.ts';
import type {
  AwaitedCall,
  CaptureRequest,
  EgressRequest,
  MachineDeath,
  MachineRef,
  ReserveRequest,
  StartRequest,
} from '../../domain/hosts/requests.ts';
import type { SandboxEnd } from '../../domain/sandbox.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';
import type { MachineRequest } from '../pools/pool.ts';
import { EarlyPause } from './early-pause.ts';
import { final, stale } from './failures.ts';
import { type Entry, newEntry } from './ledger.ts';
import type { RunningSandbox } from './running.ts';
import { type RunningMachine, RunningMachines } from './running-machines.ts';
import { Starts, type StartsOptions } from './starts.ts';

const SUSPEND_TIMEOUT_MS = 2_000;
const CHECKPOINT_TIMEOUT_MS = 10_000;

/** A start or a stop that has been done, and that would be found done after the death of any process. */
export type Outcome = Pick<StartRequest, 'requestId' | 'intent' | 'snapshotId'> & {
  at?: number;
  unresponsive?: boolean;
};

/**
 * Does what workflows ask of this host's machines. Calls for one sandbox take turns, and each is safe to repeat: it
 * finds its finished work, or is refused as stale. Emits `death` when `deaths` has something new.
 */
export class Supervisor extends EventEmitter<{ death: [] }> {
  readonly #options: StartsOptions;
  readonly #logger: Logger;
  readonly #machines: RunningMachines;
  readonly #starts: Starts;
  /** Emits each `Outcome` under its sandbox's id, or nothing for a start that failed. */
  readonly #outcomes = new EventEmitter().setMaxListeners(0);
  readonly #earlyPauses = new WeakMap<RunningMachine, EarlyPause>();
  readonly #mutex = new KeyedMutex();

  constructor(options: StartsOptions) {
    super();
    this.#options = options;
    this.#logger = options.logger;
    this.#machines = new RunningMachines(options, this.#mutex, () => this.emit('death'));
    this.#starts = new Starts(options, this.#machines);
  }

  /** Adopts the machines that still run, records the deaths of the others, and reclaims what nobody owns. */
  async recover(): Promise<void> {
    const { ledger, launcher } = this.#options;
    for (const entry of ledger.all()) {
      if (ledger.hasEnded(entry.id)) await ledger.end(entry.id);
      else if (entry.machine) await this.#mutex.run(entry.id, () => this.#machines.adopt(entry));
    }
    await launcher.reclaimAllBut(this.#machines.all().map(({ guest }) => guest));
  }

  find(id: string): RunningSandbox | undefined {
    const live = this.#machines.get(id);
    return live && !live.gone.signal.aborted && !live.isClosed ? live.sandbox : undefined;
  }

  running(): RunningSandbox[] {
    return this.#machines.all().flatMap(({ sandbox }) => this.find(sandbox.id) ?? []);
  }

  /** It has until the moment that its pause is answered, though it takes no traffic meanwhile. */
  hasMachine(id: string): boolean {
    return this.#machines.get(id) !== undefined;
  }

  /** Whether that machine runs here, or its death is still to be reported. */
  knows({ id, epoch }: MachineRef): boolean {
    const entry = this.#options.ledger.get(id);
    return (entry?.death ? entry.endedEpoch : entry?.machine?.epoch) === epoch;
  }

  runs({ id, epoch }: MachineRef): boolean {
    const live = this.#machines.get(id);
    return live?.sandbox.epoch === epoch && !live.gone.signal.aborted;
  }

  entries(): Entry[] {
    return this.#options.ledger.all();
  }

  /** Waits for the sandbox's next start or stop. Undefined unless that very call brought it about. */
  async outcomeOf({ id, requestId }: AwaitedCall, signal: AbortSignal): Promise<Outcome | undefined> {
    const [outcome] = (await once(this.#outcomes, id, { signal }).catch(() => [])) as [Outcome?];
    return outcome?.requestId === requestId ? outcome : undefined;
  }

  /** As `outcomeOf`, for a pause with memory, which it begins now. A machine gets one, so retries cannot pile up layers. */
  expectPause(call: AwaitedCall, signal: AbortSignal): Promise<Outcome | undefined> {
    const live = this.#machines.get(call.id);
    if (live && !this.#earlyPauses.has(live) && !this.#options.admission.closing) {
      const pause = new EarlyPause(this.#options, call, live);
      this.#earlyPauses.set(live, pause);
      void this.#mutex.run(call.id, () => pause.run(signal));
    }
    return this.outcomeOf(call, signal);
  }

  /**
   * As `outcomeOf`, for a start. Reserves room and makes the machine now, and keeps both until `signal` aborts. Without
   * room it throws at once.
   */
  reserve(
    { resources, ...request }: ReserveRequest & AwaitedCall & Pick<MachineRequest, 'waking'>,
    signal: AbortSignal,
  ): Promise<Outcome | undefined> {
    const { admission, pool } = this.#options;
    const { id, waking } = request;
    if (signal.aborted || this.hasMachine(id) || this.#starts.underWay.has(id)) return Promise.resolve(undefined);
    const [release, giveUp] = [admission.reserve(id, resources, { waking }), pool.expect(request)];
    return this.outcomeOf(request, signal).finally(() => {
      giveUp();
      release();
    });
  }

  /** As `reserve`, for a sandbox that may be about to resume from its last pause here. Without room it does nothing. */
  async expect(call: AwaitedCall, signal: AbortSignal): Promise<Outcome | undefined> {
    const { admission, ledger, snapshots } = this.#options;
    const { id } = call;
    if (this.hasMachine(id)) return undefined;
    // A pause that has just been answered may still be clearing up.
    await this.#mutex.run(id, () => Promise.resolve());
    const { pausedAs, suspended: waking } = ledger.get(id) ?? {};
    const paused = pausedAs === undefined ? undefined : await snapshots.find(pausedAs);
    if (!paused || (admission.problem ?? admission.refusalOf(paused.resources, { id, waking }))) return undefined;
    return this.reserve({ ...call, snapshotId: paused.id, resources: paused.resources, waking }, signal);
  }

  /** Returns when the machine began to run, unless it has ended since. */
  start(owner: string, request: StartRequest): Promise<number | undefined> {
    const { id, epoch } = request;
    const { admission, ledger } = this.#options;
    // A repeat needs no turn, since a pause that waits for the workflow's next step may have that.
    const running = this.hasMachine(id) ? ledger.get(id)?.machine : undefined;
    if (running?.epoch === epoch && !running.opening) return Promise.resolve(running.startedAt);
    return this.#mutex.run(id, async () => {
      const known = ledger.get(id) ?? newEntry(id, owner);
      const current = known.machine?.epoch ?? 0;
      if (current === epoch && !known.machine?.opening) return known.machine?.startedAt;
      const { startFailure, endedEpoch } = known;
      if (epoch === endedEpoch && startFailure) throw new FinalError(startFailure.kind, startFailure.message);
      // It did start, and may have taken writes. The owner hears of its death next.
      if (epoch === endedEpoch) return undefined;
      if (ledger.hasEnded(id) || epoch < Math.max(current, endedEpoch)) throw stale(id);
      if (admission.closing) throw new AenvError('unavailable', 'The host is stopping.');
      const adopted = current === epoch ? known.machine : undefined;
      if (current > 0 && !adopted) await this.#machines.retire(id);
      const entry = {
        ...(ledger.get(id) ?? known),
        machine: undefined,
        wakeAtStart: undefined,
        startFailure: undefined,
      };
      try {
        const { startedAt, opening } = adopted ?? (await this.#starts.launch(entry, request));
        if (opening || request.rollbackTo !== undefined) await this.#starts.open(request);
        this.#outcomes.emit(id, { ...request, at: startedAt });
        return startedAt;
      } catch (error) {
        const failure = final('start the machine', error);
        const { kind, message } = failure;
        this.#logger[kind === 'exhausted' ? 'debug' : 'warn']({ err: error, sandbox: id }, 'a machine did not start');
        await this.#machines.destroy(id);
        await ledger.note({ ...entry, endedEpoch: epoch, startFailure: { kind, message } });
        this.#outcomes.emit(id, undefined);
        throw failure;
      }
    });
  }

  /** Returns true if it has saved the memory of a guest that did not answer. */
  async capture(request: CaptureRequest): Promise<boolean | undefined> {
    const { id, epoch, operation, snapshotId } = request;
    const { ledger, snapshots } = this.#options;
    const machine = this.#machines.get(id);
    const early = machine && this.#earlyPauses.get(machine);
    early?.hear(request);
    if (machine && request.purpose === 'suspend') await this.#windDown(machine, request);
    return this.#mutex.run(id, async () => {
      let saved = await snapshots.find(snapshotId);
      if (!saved) {
        const entry = ledger.get(id);
        const live = this.#machines.get(id);
        if (!live || entry?.machine?.epoch !== epoch || operation <= entry.failedOperation) throw stale(id);
        live.isClosed = request.stop;
        try {
          early?.rethrow(request);
          if (live.sandbox.traffic.usedSince(request.idleAt ?? Infinity))
            throw new AenvError('conflict', 'It is in use again.');
          await this.#machines.capture(id, request);
        } catch (error) {
          live.isClosed = false;
          this.#logger[request.idleAt ? 'debug' : 'warn']({ err: error, sandbox: id }, 'a capture failed');
          await ledger.note({ ...(ledger.get(id) ?? entry), failedOperation: operation });
          throw final('take the snapshot', error);
        }
        saved = await snapshots.find(snapshotId);
      }
      const unresponsive = saved?.memory?.unresponsive;
      if (request.stop && ledger.get(id)?.machine?.epoch === epoch) {
        const retired = this.#machines.retire(id, {
          pausedAs: request.memory ? snapshotId : undefined,
          suspended: request.purpose === 'suspend',
        });
        this.#outcomes.emit(id, { ...request, at: Date.now(), unresponsive });
        await retired;
      }
      return unresponsive;
    });
  }

  /** Saves a running sandbox's disk, with all that its guest has written, as a snapshot that no workflow knows. */
  captureDisk(id: string, snapshotId: string): Promise<void> {
    return this.#mutex.run(id, async () => {
      if (!this.find(id)) throw new AenvError('unavailable', `Sandbox ${id} has just stopped or moved; try again.`);
      await this.#machines.capture(id, { purpose: 'diff', snapshotId, memory: false, stop: false });
    });
  }

  setEgress({ id, epoch, operation, egress }: EgressRequest): Promise<void> {
    const { ledger } = this.#options;
    return this.#mutex.run(id, async () => {
      const entry = ledger.get(id);
      if (!this.hasMachine(id) || entry?.machine?.epoch !== epoch) throw stale(id);
      if (operation <= (entry.machine.egressOperation ?? 0)) return;
      await this.#machines.setEgress(entry, { egress, egressOperation: operation }).catch((error: unknown) => {
        throw final('change the network policy', error);
      });
    });
  }

  /** Ends a sandbox for good, and whatever is being done to it. */
  async end(id: string): Promise<void> {
    await this.#interrupt(id);
    await this.#mutex.run(id, async () => {
      await this.#machines.destroy(id);
      await this.#options.ledger.end(id);
    });
  }

  /** The deaths that their owners have not heard of. */
  deaths(): (MachineDeath & { owner: string })[] {
    return this.entries().flatMap(({ id, owner, endedEpoch, death }) =>
      death ? [{ id, owner, epoch: endedEpoch, ...death }] : [],
    );
  }

  reported({ id, epoch }: MachineDeath): Promise<void> {
    return this.#amend(id, (entry) => (entry.endedEpoch === epoch ? { ...entry, death: undefined } : entry), 'note');
  }

  setWakeAtStart(id: string, wakeAtStart: boolean): Promise<void> {
    return this.#amend(id, (entry) => ({ ...entry, wakeAtStart }));
  }

  /** Ends a machine that is not worth saving. To its owner that is a death. */
  async abandon(id: string, death: SandboxEnd): Promise<void> {
    await this.#interrupt(id);
    await this.#mutex.run(id, () => this.#machines.retire(id, { death }));
  }

  /** Returns how many machines there were. */
  async abandonAll(death: SandboxEnd): Promise<number> {
    const ids = [
      ...new Set([...this.#machines.all().map(({ sandbox }) => sandbox.id), ...this.#starts.underWay.keys()]),
    ];
    await Promise.all(ids.map((id) => this.abandon(id, death)));
    return ids.length;
  }

  /** Also forgets the sandboxes that have had no machine here for so long that no call for one can still be on its way. */
  async tidyLedger(): Promise<void> {
    const { ledger } = this.#options;
    for (const { id } of ledger.all()) await this.#mutex.run(id, () => ledger.tidy(id));
  }

  /** Leaves new starts to the next process, and waits for what is under way. */
  async stopStarting(): Promise<void> {
    this.#options.admission.closing = true;
    await this.#options.pool.close();
    await this.#mutex.idle();
  }

  /** Lets go of the machines, which keep running. */
  detach(): void {
    this.#machines.detach();
  }

  /** Nobody asked for a suspension, so it lets requests finish. That is out of turn, since their checkpoints need one. */
  async #windDown(machine: RunningMachine, { id, epoch, operation, idleAt }: CaptureRequest): Promise<void> {
    const entry = this.#options.ledger.get(id);
    const { traffic } = machine.sandbox;
    if (entry?.machine?.epoch !== epoch || operation <= entry.failedOperation) return;
    if (traffic.usedSince(idleAt ?? Infinity)) return;
    machine.isClosed = true;
    await traffic.calm(SUSPEND_TIMEOUT_MS);
    if (machine.steps?.isCheckpointing) await traffic.calm(CHECKPOINT_TIMEOUT_MS);
  }

  #interrupt(id: string): Promise<void> {
    this.#starts.abort(id);
    return this.#machines.interrupt(id);
  }

  #amend(id: string, change: (entry: Entry) => Entry, write: 'put' | 'note' = 'put'): Promise<void> {
    const { ledger } = this.#options;
    return this.#mutex.run(id, async () => {
      const entry = ledger.get(id);
      if (entry) await ledger[write](change(entry));
    });
  }
}
