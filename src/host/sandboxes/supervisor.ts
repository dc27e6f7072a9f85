import { EventEmitter, once, setMaxListeners } from 'node:events';
import type { Logger } from 'pino';
import { AenvError, messageOf } from '../../domain/errors.ts';
import type {
  CaptureRequest,
  EgressRequest,
  ExpectRequest,
  MachineDeath,
  MachineRef,
  StartRequest,
} from '../../domain/host-requests.ts';
import { KeyedMutex } from '../../domain/keyed-mutex.ts';
import { SMALLEST_MACHINE } from '../../domain/machine.ts';
import { sandboxWorkflowId } from '../../domain/names.ts';
import type { SandboxEnd } from '../../domain/sandbox.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { Admission } from './admission.ts';
import { capture, type CaptureTools, continueAfterCapture } from './capture.ts';
import { causeOfDeath } from './death.ts';
import { Journals } from './journal.ts';
import type { Guest, Launcher } from './launcher.ts';
import { type Entry, type Ledger, type MachineRecord, newEntry } from './ledger.ts';
import type { Pool } from './pool.ts';
import { type RunningSandbox, runningSandbox, withEnv } from './running.ts';
import type { Standby } from './standby.ts';

const START_TIMEOUT_MS = 600_000;
/** Nobody asked for a suspension, so it lets the requests that are under way finish. */
const SUSPEND_PATIENCE_MS = 2_000;

export interface SupervisorOptions extends CaptureTools {
  launcher: Launcher;
  ledger: Ledger;
  admission: Admission;
  pool: Pool;
  secret: ClusterSecret;
}

interface Live {
  guest: Guest;
  sandbox: RunningSandbox;
  gone: AbortController;
  /** New traffic waits for the outcome of a capture that would end the machine. */
  leaving: boolean;
}

const isBuild = ({ id, owner }: Entry): boolean => owner !== sandboxWorkflowId(id);

const stale = (id: string): AenvError => new AenvError('failed', `That machine of sandbox ${id} has ended.`);

/** The workflow acts on a failure, so it must be final: no retry may do the work after all. */
const final = (action: string, error: unknown): AenvError =>
  error instanceof AenvError && error.kind !== 'unavailable'
    ? error
    : new AenvError('failed', `Could not ${action}: ${messageOf(error)}`, { cause: error });

/**
 * Does what workflows ask of this host's machines. Calls for one sandbox take turns, and each is safe to repeat: it
 * finds its finished work, or is refused as stale. Emits `death` when `deaths` has something new, and `created` when a
 * sandbox's first machine runs.
 */
export class Supervisor extends EventEmitter<{ death: []; created: [] }> {
  readonly journals = new Journals();
  readonly #options: SupervisorOptions;
  readonly #logger: Logger;
  readonly #live = new Map<string, Live>();
  readonly #starting = new Map<string, Standby>();
  /** Emits each start's request under its sandbox's id, or nothing if it failed. */
  readonly #outcomes = new EventEmitter().setMaxListeners(0);
  readonly #turns = new KeyedMutex();

  constructor(options: SupervisorOptions) {
    super();
    this.#options = options;
    this.#logger = options.logger;
  }

  /** Adopts the machines that still run, records the deaths of the others, and reclaims what nobody owns. */
  async recover(): Promise<void> {
    const { ledger, launcher } = this.#options;
    for (const entry of ledger.all()) {
      if (ledger.hasEnded(entry.id)) await ledger.end(entry.id);
      else if (entry.machine) await this.#turns.run(entry.id, () => this.#adopt(entry));
    }
    await launcher.reclaimAllBut([...this.#live.values()].map(({ guest }) => guest));
  }

  find(id: string): RunningSandbox | undefined {
    const live = this.#live.get(id);
    return live && !live.gone.signal.aborted && !live.leaving ? live.sandbox : undefined;
  }

  running(): RunningSandbox[] {
    return [...this.#live.keys()].flatMap((id) => this.find(id) ?? []);
  }

  /** Whether that machine runs here, or its death is still to be reported. */
  knows({ id, epoch }: MachineRef): boolean {
    const entry = this.#options.ledger.get(id);
    return (entry?.death ? entry.endedEpoch : entry?.machine?.epoch) === epoch;
  }

  entries(): Entry[] {
    return this.#options.ledger.all();
  }

  /**
   * Makes the machine for a start that is about to be asked for, and keeps it until `signal` aborts. Gives the request
   * once that very call has started it.
   */
  async expect(expected: ExpectRequest, signal: AbortSignal): Promise<StartRequest | undefined> {
    const { admission, ledger, pool } = this.#options;
    const { id, requestId, snapshotId = ledger.get(id)?.pausedAs } = expected;
    const hasMachine = this.#live.has(id) || this.#starting.has(id);
    if (snapshotId === undefined || hasMachine || admission.refusalOf(SMALLEST_MACHINE)) return undefined;
    const giveUp = pool.expect({ ...expected, snapshotId });
    try {
      const [request] = (await once(this.#outcomes, id, { signal })) as [StartRequest | undefined];
      return request?.requestId === requestId ? request : undefined;
    } catch {
      return undefined;
    } finally {
      giveUp();
    }
  }

  start(owner: string, request: StartRequest): Promise<void> {
    const { id, epoch } = request;
    const { admission, ledger } = this.#options;
    return this.#turns.run(id, async () => {
      const known = ledger.get(id) ?? newEntry(id, owner);
      const current = known.machine?.epoch ?? 0;
      if (current === epoch) return;
      const { startFailure, endedEpoch } = known;
      if (epoch === endedEpoch && startFailure) throw new AenvError(startFailure.kind, startFailure.message);
      // It did start, and may have taken writes. The owner hears of its death next.
      if (epoch === endedEpoch) return;
      if (ledger.hasEnded(id) || epoch <= Math.max(current, endedEpoch)) throw stale(id);
      if (admission.closing) throw new AenvError('unavailable', 'The host is stopping.');
      if (current > 0) await this.#retire(id);
      const entry = { ...(ledger.get(id) ?? known), wakeAtStart: undefined, startFailure: undefined };
      try {
        await this.#launch(entry, request);
        this.#outcomes.emit(id, request);
        if (epoch === 1 && !isBuild(entry)) this.emit('created');
      } catch (error) {
        const failure = final('start the machine', error);
        const { kind, message } = failure;
        this.#logger[kind === 'exhausted' ? 'debug' : 'warn']({ err: error, sandbox: id }, 'a machine did not start');
        await this.#rememberFailure({ ...entry, endedEpoch: epoch, startFailure: { kind, message } });
        this.#outcomes.emit(id, undefined);
        throw failure;
      }
    });
  }

  capture(request: CaptureRequest): Promise<void> {
    const { id, epoch, operation, snapshotId } = request;
    const { ledger, snapshots } = this.#options;
    return this.#turns.run(id, async () => {
      if (!(await snapshots.find(snapshotId))) {
        const entry = ledger.get(id);
        const live = this.#live.get(id);
        if (!live || entry?.machine?.epoch !== epoch || operation <= entry.failedOperation) throw stale(id);
        const saveRecord = (machine: MachineRecord): Promise<void> => ledger.put({ ...entry, machine });
        live.leaving = request.stop;
        try {
          const { traffic } = live.sandbox;
          if (traffic.usedSince(request.idleAt ?? Infinity)) throw new AenvError('conflict', 'It is in use again.');
          if (request.purpose === 'suspend') await traffic.calm(SUSPEND_PATIENCE_MS);
          await capture(this.#options, { guest: live.guest, record: entry.machine, saveRecord }, request);
        } catch (error) {
          live.leaving = false;
          this.#logger[request.idleAt ? 'debug' : 'warn']({ err: error, sandbox: id }, 'a capture failed');
          await this.#rememberFailure({ ...(ledger.get(id) ?? entry), failedOperation: operation });
          throw final('take the snapshot', error);
        }
      }
      if (request.stop && ledger.get(id)?.machine?.epoch === epoch) {
        await this.#retire(id, {
          pausedAs: request.memory ? snapshotId : undefined,
          suspended: request.purpose === 'suspend',
        });
      }
    });
  }

  setEgress({ id, epoch, operation, egress }: EgressRequest): Promise<void> {
    const { ledger } = this.#options;
    return this.#turns.run(id, async () => {
      const entry = ledger.get(id);
      const slot = this.#live.get(id)?.guest.slot;
      if (!slot || entry?.machine?.epoch !== epoch) throw stale(id);
      if (operation <= (entry.machine.egressOperation ?? 0)) return;
      try {
        await slot.enforce(egress);
        await ledger.put({ ...entry, machine: { ...entry.machine, egress, egressOperation: operation } });
      } catch (error) {
        await slot.enforce(entry.machine.egress).catch(() => undefined);
        throw final('change the network policy', error);
      }
    });
  }

  /** Ends a sandbox for good, and whatever is being done to it. */
  async end(id: string): Promise<void> {
    await this.#interrupt(id);
    await this.#turns.run(id, async () => {
      await this.#destroy(id);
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
    return this.#amend(id, (entry) => (entry.endedEpoch === epoch ? { ...entry, death: undefined } : entry));
  }

  setWakeAtStart(id: string, wakeAtStart: boolean): Promise<void> {
    return this.#amend(id, (entry) => ({ ...entry, wakeAtStart }));
  }

  /** Ends a machine that is not worth saving. To its owner that is a death. */
  async abandon(id: string, death: SandboxEnd): Promise<void> {
    await this.#interrupt(id);
    await this.#turns.run(id, () => this.#retire(id, { death }));
  }

  /** Returns how many machines there were. */
  async abandonAll(death: SandboxEnd): Promise<number> {
    const ids = [...new Set([...this.#live.keys(), ...this.#starting.keys()])];
    await Promise.all(ids.map((id) => this.abandon(id, death)));
    return ids.length;
  }

  /** Forgets the sandboxes that have had no machine here for so long that no call for one can still be on its way. */
  async forgetIdle(): Promise<void> {
    const { ledger } = this.#options;
    for (const { id } of ledger.all()) await this.#turns.run(id, () => ledger.forgetIfIdle(id));
  }

  /** Leaves new starts to the next process, and waits for what is under way. */
  async stopStarting(): Promise<void> {
    this.#options.admission.closing = true;
    await this.#options.pool.close();
    await this.#turns.idle();
  }

  /** Lets go of the machines, which keep running. */
  detach(): void {
    for (const { guest, gone } of this.#live.values()) {
      gone.abort();
      guest.agent.close();
      guest.machine.detach();
    }
    this.#live.clear();
  }

  async #interrupt(id: string): Promise<void> {
    this.#starting.get(id)?.abort(stale(id));
    const live = this.#live.get(id);
    live?.gone.abort();
    live?.guest.agent.close();
    await live?.guest.machine.kill();
  }

  async #launch(entry: Entry, request: StartRequest): Promise<void> {
    const { admission, ledger, pool, secret } = this.#options;
    const { id } = entry;
    const standby = pool.take(request);
    const timer = setTimeout(
      () => standby.abort(new AenvError('failed', 'The guest did not answer in time.')),
      START_TIMEOUT_MS,
    );
    this.#starting.set(id, standby);
    try {
      const { resources, memory, disk, guest: config } = await standby.manifest;
      // A build's second machine needs no room, or builds that each hold one could wait for each other.
      const regardless = isBuild(entry)
        ? !request.waitsForRoom || this.#hasMachineOf(entry.owner)
        : request.returning === true;
      admission.admit(id, resources, { regardless, whileDraining: isBuild(entry) });
      const guestConfig = withEnv(secret, config, request.sealedEnv);
      const guest = await standby.run(id, request.egress);
      const machine: MachineRecord = {
        name: guest.name,
        epoch: request.epoch,
        idleSeconds: request.idleSeconds,
        templateId: request.templateId,
        unsecured: request.unsecured,
        ingress: request.ingress,
        egress: request.egress,
        slot: guest.slot.index,
        resources,
        guest: guestConfig,
        disk,
        restored: memory && { snapshotId: standby.snapshotId, layers: memory.layers },
        captured: memory?.layers ?? [],
      };
      await ledger.put({ ...entry, machine, pausedAs: undefined });
      this.#serve(entry, guest, machine);
    } catch (error) {
      admission.leave(id);
      await standby.discard();
      throw error;
    } finally {
      clearTimeout(timer);
      this.#starting.delete(id);
    }
  }

  #hasMachineOf(owner: string): boolean {
    return this.entries().some((entry) => entry.owner === owner && this.#live.has(entry.id));
  }

  async #adopt(entry: Entry): Promise<void> {
    const { id, machine: record } = entry;
    if (!record) return;
    const { launcher, snapshots } = this.#options;
    const { capturing } = record;
    if (capturing?.stop && (await snapshots.find(capturing.snapshotId))) return this.#retire(id);
    let guest: Guest | undefined;
    try {
      guest = await launcher.adopt(record);
      if (guest && capturing) await continueAfterCapture(guest, this.#logger);
    } catch (error) {
      this.#logger.warn({ err: error, sandbox: id }, 'could not adopt a machine');
      if (guest) await launcher.destroy(guest);
      guest = undefined;
    }
    if (guest) return this.#serve(entry, guest, record);
    await this.#retire(id, {
      death: { reason: 'machine-failed', detail: 'The machine ended while the server was down.' },
    });
  }

  #serve(entry: Entry, guest: Guest, record: MachineRecord): void {
    const { id } = entry;
    const gone = new AbortController();
    setMaxListeners(0, gone.signal);
    const sandbox = runningSandbox(this.#options.secret, record, {
      id,
      isBuild: isBuild(entry),
      guest,
      gone: gone.signal,
      journal: this.journals.open(id, gone.signal),
    });
    const live = { guest, sandbox, gone, leaving: false };
    this.#options.admission.runs(id, record.resources);
    this.#live.set(id, live);
    guest.machine.exited
      .then(async ({ detail }) => {
        if (gone.signal.aborted) return;
        this.#logger.warn({ sandbox: id, detail }, 'a machine died');
        gone.abort();
        guest.agent.close();
        await this.#turns.run(id, async () => {
          if (this.#live.get(id) === live) await this.#retire(id, { death: causeOfDeath(guest.machine.pid, detail) });
        });
      })
      .catch((error: unknown) => this.#logger.error({ err: error, sandbox: id }, 'could not record a death'));
  }

  /** Ends the sandbox's current machine, and its epoch with it. */
  async #retire(
    id: string,
    { death, pausedAs, suspended }: Pick<Entry, 'death' | 'pausedAs' | 'suspended'> = {},
  ): Promise<void> {
    const { ledger } = this.#options;
    await this.#destroy(id);
    const entry = ledger.get(id);
    if (!entry?.machine) return;
    await ledger.put({ ...entry, endedEpoch: entry.machine.epoch, machine: undefined, death, pausedAs, suspended });
    if (death) this.emit('death');
  }

  async #destroy(id: string): Promise<void> {
    const live = this.#live.get(id);
    if (!live) return;
    this.#live.delete(id);
    this.#options.admission.leave(id);
    live.gone.abort();
    await this.#options.launcher.destroy(live.guest);
  }

  #amend(id: string, change: (entry: Entry) => Entry): Promise<void> {
    const { ledger } = this.#options;
    return this.#turns.run(id, async () => {
      const entry = ledger.get(id);
      if (entry) await ledger.put(change(entry));
    });
  }

  async #rememberFailure(entry: Entry): Promise<void> {
    // A full disk is the likely cause of both failures, and the first is the one to report.
    await this.#options.ledger.put(entry).catch((error: unknown) => {
      this.#logger.warn({ err: error, sandbox: entry.id }, 'could not record a failure');
    });
  }
}
