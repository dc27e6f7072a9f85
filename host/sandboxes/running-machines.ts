import { setMaxListeners } from 'node:events';
import { unsealEgress } from '../../domain/egress.ts';
import { AenvError } from '../../domain/errors.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { KeyedMutex } from '../../util/keyed-mutex.ts';
import { installTrust } from '../agent/trust.ts';
import type { LifecycleHooks } from '../extension/hooks.ts';
import type { Authority } from '../network/authority.ts';
import type { Timelines } from '../timeline/index.ts';
import type { StepLog } from '../timeline/steps.ts';
import type { Admission } from './admission.ts';
import { capture, type CaptureTools, continueAdopted, type SnapshotRequest } from './capture.ts';
import { causeOfDeath } from './death.ts';
import { stale } from './failures.ts';
import type { Guest, Launcher } from './launcher.ts';
import { type Entry, isBuild, type Ledger, type MachineRecord } from './ledger.ts';
import { envOf, type RunningSandbox, runningSandbox } from './running.ts';

const TRUST_TIMEOUT_MS = 20_000;

export interface RunningMachinesTools extends CaptureTools {
  launcher: Launcher;
  ledger: Ledger;
  admission: Admission;
  timelines: Timelines;
  secret: ClusterSecret;
  authority: Authority;
  hooks?: LifecycleHooks;
}

export interface RunningMachine {
  guest: Guest;
  sandbox: RunningSandbox;
  steps: StepLog | undefined;
  gone: AbortController;
  /** New traffic waits for the outcome of its first checkpoint, or of a capture that would end the machine. */
  isClosed: boolean;
}

/** The machines that sandboxes have on this host. Call each method that changes one in its sandbox's turn. */
export class RunningMachines {
  readonly #tools: RunningMachinesTools;
  readonly #mutex: KeyedMutex;
  readonly #onDeath: () => void;
  readonly #byId = new Map<string, RunningMachine>();

  /** `onDeath` is called once a death is in the ledger. */
  constructor(tools: RunningMachinesTools, mutex: KeyedMutex, onDeath: () => void) {
    this.#tools = tools;
    this.#mutex = mutex;
    this.#onDeath = onDeath;
  }

  get(id: string): RunningMachine | undefined {
    return this.#byId.get(id);
  }

  all(): RunningMachine[] {
    return [...this.#byId.values()];
  }

  add(entry: Entry, guest: Guest, record: MachineRecord): RunningMachine {
    const { admission, timelines, secret, logger } = this.#tools;
    const { id } = entry;
    const gone = new AbortController();
    // A start is answered meanwhile. It fails only once the machine has gone.
    guest.trusted = this.#installTrust(entry.id, guest, record, gone.signal).catch(() => undefined);
    setMaxListeners(0, gone.signal);
    const steps = isBuild(entry)
      ? undefined
      : timelines.open({
          id,
          record,
          agent: guest.agent,
          gone: gone.signal,
          inTurn: (work) => this.#mutex.run(id, work),
          capture: (snapshotId) => this.capture(id, { purpose: 'checkpoint', snapshotId, memory: true, stop: false }),
        });
    const sandbox = runningSandbox(secret, record, { id, isBuild: isBuild(entry), guest, gone: gone.signal, steps });
    const running = { guest, sandbox, steps, gone, isClosed: record.opening === true };
    admission.runs(id, record.resources);
    this.#byId.set(id, running);
    guest.machine.exited
      .then(async ({ detail }) => {
        if (gone.signal.aborted) return;
        logger.warn({ sandbox: id, detail }, 'a machine died');
        gone.abort();
        guest.agent.close();
        await this.#mutex.run(id, async () => {
          if (this.get(id) === running) await this.retire(id, { death: causeOfDeath(guest.machine.pid, detail) });
        });
      })
      .catch((error: unknown) => logger.error({ err: error, sandbox: id }, 'could not record a death'));
    return running;
  }

  /**
   * Prepares the guest of a machine with header rules. One with a full disk, or that has hung, must still resume and take
   * a policy, so a failure is only logged: its programs then refuse the host's certificates.
   */
  async #installTrust(id: string, { agent }: Guest, record: MachineRecord, signal: AbortSignal): Promise<void> {
    if (!record.egress?.sealedRules) return;
    const { authority, secret, logger } = this.#tools;
    const until = AbortSignal.any([signal, AbortSignal.timeout(TRUST_TIMEOUT_MS)]);
    await installTrust(agent, authority, envOf(secret, id, record), until).catch((error: unknown) => {
      signal.throwIfAborted();
      logger.warn({ err: error, sandbox: id }, 'could not install the certificate authority of header rules');
    });
  }

  /** Replaces a machine's network policy, or fails and leaves the old one. */
  async setEgress(entry: Entry, change: Pick<MachineRecord, 'egress' | 'egressOperation'>): Promise<void> {
    const { ledger, secret } = this.#tools;
    const [{ id, machine: old }, live] = [entry, this.get(entry.id)];
    if (!old || !live) throw stale(id);
    const { guest, sandbox, gone } = live;
    const record = { ...old, ...change };
    try {
      await guest.slot.enforce(unsealEgress(secret, record));
      await guest.trusted;
      await this.#installTrust(id, guest, record, gone.signal);
      await ledger.put({ ...entry, machine: record });
    } catch (error) {
      await guest.slot.enforce(unsealEgress(secret, old)).catch(() => undefined);
      throw error;
    }
    sandbox.env = envOf(secret, id, record);
  }

  async capture(id: string, request: Omit<SnapshotRequest, 'id'>): Promise<void> {
    const { ledger, snapshots } = this.#tools;
    const [entry, guest] = [ledger.get(id), this.get(id)?.guest];
    if (!guest || !entry?.machine) throw stale(id);
    // A pause that has saved the machine is about to end it, and its guest must not run again.
    const { capturing } = entry.machine;
    if (!request.stop && capturing?.stop && (await snapshots.find(capturing.snapshotId))) {
      throw new AenvError('unavailable', `Sandbox ${id} is pausing; try again.`);
    }
    const saveRecord = (machine: MachineRecord): Promise<void> => ledger.put({ ...entry, machine });
    await capture(this.#tools, { guest, record: entry.machine, saveRecord }, { ...request, id });
  }

  /** Takes over the machine that an earlier process left, or records its end. */
  async adopt(entry: Entry): Promise<void> {
    const { id, machine: record } = entry;
    if (!record) return;
    const { launcher, hooks, snapshots, secret, logger } = this.#tools;
    const { capturing } = record;
    const saved = capturing?.stop ? await snapshots.find(capturing.snapshotId) : undefined;
    if (saved) return this.retire(id, { pausedAs: saved.memory && saved.id });
    let guest: Guest | undefined;
    try {
      guest = await launcher.adopt(record, unsealEgress(secret, record));
      if (guest && !isBuild(entry)) guest.giveBack = hooks?.adopt({ id, epoch: record.epoch }, guest.slot);
      if (guest && record.volumes) {
        await launcher
          .grantVolumes(guest, record.volumes)
          .catch((err: unknown) => logger.error({ err, sandbox: id }, "a sandbox's volumes are out of its reach"));
      }
      if (guest && capturing) await continueAdopted(this.#tools, guest);
    } catch (error) {
      logger.warn({ err: error, sandbox: id }, 'could not adopt a machine');
      if (guest) await launcher.destroy(guest);
      guest = undefined;
    }
    if (guest) return void this.add(entry, guest, record).steps?.inherit({ keepsProcesses: !record.opening });
    const detail = 'The machine ended while the server was down.';
    await this.retire(id, { death: { reason: 'machine-failed', detail } });
  }

  /** Ends the VMM out of turn, so that whatever waits for it fails. Its end does not count as a death. */
  async interrupt(id: string): Promise<void> {
    const machine = this.get(id);
    machine?.gone.abort();
    if (machine) await this.#tools.launcher.kill(machine.guest);
  }

  /** Ends the sandbox's current machine, and its epoch with it. The sandbox leaves at once, before the VMM has gone. */
  async retire(
    id: string,
    { death, pausedAs, suspended }: Pick<Entry, 'death' | 'pausedAs' | 'suspended'> = {},
  ): Promise<void> {
    const { ledger } = this.#tools;
    await this.destroy(id);
    const entry = ledger.get(id);
    if (!entry?.machine) return;
    // Its start was not answered, and must not be: there is no checkpoint to recover from.
    const failsStart = death !== undefined && entry.machine.opening === true;
    await ledger.note({
      ...entry,
      endedEpoch: entry.machine.epoch,
      machine: undefined,
      death: failsStart ? undefined : death,
      pausedAs,
      suspended,
      startFailure: failsStart ? { kind: 'failed', message: death.detail ?? 'The machine ended.' } : undefined,
    });
    if (death && !failsStart) this.#onDeath();
  }

  async destroy(id: string): Promise<void> {
    const machine = this.get(id);
    if (!machine) return;
    this.#byId.delete(id);
    this.#tools.admission.leave(id);
    machine.gone.abort();
    await this.#tools.launcher.destroy(machine.guest);
  }

  /** Lets go of the machines, which keep running. */
  detach(): void {
    for (const { guest, gone } of this.all()) {
      gone.abort();
      guest.agent.close();
      guest.machine.detach();
    }
    this.#byId.clear();
  }
}
