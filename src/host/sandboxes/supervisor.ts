import { EventEmitter, setMaxListeners } from 'node:events';
import type { Logger } from 'pino';
import { AenvError, messageOf } from '../../domain/errors.ts';
import type { CaptureRequest, MachineDeath, StartRequest } from '../../domain/host-requests.ts';
import { KeyedMutex } from '../../domain/keyed-mutex.ts';
import { Environment, type GuestConfig } from '../../domain/manifest.ts';
import type { SandboxEnd } from '../../domain/sandbox.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { EnvdSandbox } from '../envd/index.ts';
import { capture, type CaptureTools, continueAfterCapture } from './capture.ts';
import type { Guest, Launcher } from './launcher.ts';
import { type Entry, type Ledger, type MachineRecord, newEntry } from './ledger.ts';

const START_TIMEOUT_MS = 600_000;

export interface SupervisorOptions extends CaptureTools {
  launcher: Launcher;
  ledger: Ledger;
  secret: ClusterSecret;
}

/** A sandbox that takes traffic here. */
export interface RunningSandbox extends EnvdSandbox {
  epoch: number;
  unsecured?: boolean;
}

interface Live {
  guest: Guest;
  sandbox: RunningSandbox;
  gone: AbortController;
}

const stale = (id: string): AenvError => new AenvError('failed', `That machine of sandbox ${id} has ended.`);

/** The workflow acts on a failure, so it must be final: no retry may do the work after all. */
const final = (action: string, error: unknown): AenvError =>
  error instanceof AenvError && error.kind !== 'unavailable'
    ? error
    : new AenvError('failed', `Could not ${action}: ${messageOf(error)}`, { cause: error });

/**
 * Does what workflows ask of this host's machines. Calls for one sandbox take turns, and each is safe to repeat: it
 * finds its finished work, or is refused as stale. Emits `death` when `deaths` has something new.
 */
export class Supervisor extends EventEmitter<{ death: [] }> {
  readonly #options: SupervisorOptions;
  readonly #logger: Logger;
  readonly #live = new Map<string, Live>();
  readonly #starting = new Map<string, AbortController>();
  readonly #turns = new KeyedMutex();
  #closing = false;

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
    return live?.gone.signal.aborted === false ? live.sandbox : undefined;
  }

  running(): RunningSandbox[] {
    return [...this.#live.keys()].flatMap((id) => this.find(id) ?? []);
  }

  entries(): Entry[] {
    return this.#options.ledger.all();
  }

  start(owner: string, request: StartRequest): Promise<void> {
    const { id, epoch } = request;
    const { ledger } = this.#options;
    return this.#turns.run(id, async () => {
      const current = ledger.get(id)?.machine?.epoch ?? 0;
      if (current === epoch) return;
      if (ledger.hasEnded(id) || epoch <= Math.max(current, ledger.get(id)?.endedEpoch ?? 0)) throw stale(id);
      if (this.#closing) throw new AenvError('unavailable', 'The host is stopping.');
      if (current > 0) await this.#retire(id);
      const entry = { ...(ledger.get(id) ?? newEntry(id, owner)), wakeAtStart: undefined };
      try {
        await this.#launch(entry, request);
      } catch (error) {
        this.#logger.warn({ err: error, sandbox: id }, 'a machine did not start');
        await this.#rememberFailure({ ...entry, endedEpoch: epoch });
        throw final('start the machine', error);
      }
    });
  }

  capture(request: CaptureRequest): Promise<void> {
    const { id, epoch, operation, snapshotId } = request;
    const { ledger, snapshots } = this.#options;
    return this.#turns.run(id, async () => {
      if (!(await snapshots.find(snapshotId))) {
        const entry = ledger.get(id);
        const guest = this.#live.get(id)?.guest;
        if (!guest || entry?.machine?.epoch !== epoch || operation <= entry.failedOperation) throw stale(id);
        const saveRecord = (machine: MachineRecord): Promise<void> => ledger.put({ ...entry, machine });
        try {
          await capture(this.#options, { guest, record: entry.machine, saveRecord }, request);
        } catch (error) {
          this.#logger.warn({ err: error, sandbox: id }, 'a capture failed');
          await this.#rememberFailure({ ...(ledger.get(id) ?? entry), failedOperation: operation });
          throw final('take the snapshot', error);
        }
      }
      if (request.stop && ledger.get(id)?.machine?.epoch === epoch) await this.#retire(id);
    });
  }

  /** Ends a sandbox for good, and whatever is being done to it. */
  async end(id: string): Promise<void> {
    this.#starting.get(id)?.abort(stale(id));
    const live = this.#live.get(id);
    if (live) {
      live.gone.abort();
      live.guest.agent.close();
      await live.guest.machine.kill();
    }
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
  abandon(id: string): Promise<void> {
    return this.#turns.run(id, () => this.#retire(id, { reason: 'machine-failed', detail: 'The server stopped.' }));
  }

  /** Leaves new starts to the next process, and waits for what is under way. */
  async stopStarting(): Promise<void> {
    this.#closing = true;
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

  async #launch(entry: Entry, request: StartRequest): Promise<void> {
    const { launcher, ledger, snapshots } = this.#options;
    const cancel = new AbortController();
    const timeout = new AenvError('failed', 'The guest did not answer in time.');
    const timer = setTimeout(() => cancel.abort(timeout), START_TIMEOUT_MS);
    this.#starting.set(entry.id, cancel);
    let guest: Guest | undefined;
    try {
      const manifest = await snapshots.load(request.snapshotId);
      const memory = request.boot ? undefined : manifest.memory;
      const config = this.#withEnv(manifest.guest, request.sealedEnv);
      guest = await launcher.launch(request, { ...manifest, memory }, cancel.signal);
      const machine: MachineRecord = {
        epoch: request.epoch,
        templateId: request.templateId,
        unsecured: request.unsecured,
        slot: guest.slot.index,
        resources: manifest.resources,
        guest: config,
        disk: manifest.disk,
        restored: memory && { snapshotId: manifest.id, layers: memory.layers },
        captured: memory?.layers ?? [],
      };
      await ledger.put({ ...entry, machine });
      this.#serve(entry.id, guest, machine);
    } catch (error) {
      if (guest) await launcher.destroy(guest);
      throw error;
    } finally {
      clearTimeout(timer);
      this.#starting.delete(entry.id);
    }
  }

  async #adopt({ id, machine: record }: Entry): Promise<void> {
    if (!record) return;
    const { launcher, snapshots } = this.#options;
    const { capturing } = record;
    if (capturing?.stop && (await snapshots.find(capturing.snapshotId))) return this.#retire(id);
    let guest: Guest | undefined;
    try {
      guest = await launcher.adopt(id, record);
      if (guest && capturing) await continueAfterCapture(guest, this.#logger);
    } catch (error) {
      this.#logger.warn({ err: error, sandbox: id }, 'could not adopt a machine');
      if (guest) await launcher.destroy(guest);
      guest = undefined;
    }
    if (guest) return this.#serve(id, guest, record);
    await this.#retire(id, { reason: 'machine-failed', detail: 'The machine ended while the server was down.' });
  }

  #serve(id: string, guest: Guest, { epoch, templateId, unsecured, guest: config }: MachineRecord): void {
    const gone = new AbortController();
    setMaxListeners(0, gone.signal);
    const identity = { E2B_SANDBOX: 'true', E2B_SANDBOX_ID: id, E2B_TEMPLATE_ID: templateId };
    const sandbox: RunningSandbox = {
      id,
      epoch,
      unsecured,
      agent: guest.agent,
      accessToken: this.#options.secret.accessToken(id),
      env: { ...config.env, ...this.#unseal(config.sealedEnv), ...identity },
      user: config.user,
      workdir: config.workdir,
      gone: gone.signal,
    };
    const live = { guest, sandbox, gone };
    this.#live.set(id, live);
    guest.machine.exited
      .then(async ({ detail }) => {
        if (gone.signal.aborted) return;
        this.#logger.warn({ sandbox: id, detail }, 'a machine died');
        gone.abort();
        guest.agent.close();
        await this.#turns.run(id, async () => {
          if (this.#live.get(id) === live) await this.#retire(id, { reason: 'machine-failed', detail });
        });
      })
      .catch((error: unknown) => this.#logger.error({ err: error, sandbox: id }, 'could not record a death'));
  }

  /** Ends the sandbox's current machine, and its epoch with it. */
  async #retire(id: string, death?: SandboxEnd): Promise<void> {
    const { ledger } = this.#options;
    await this.#destroy(id);
    const entry = ledger.get(id);
    if (!entry?.machine) return;
    await ledger.put({ ...entry, endedEpoch: entry.machine.epoch, machine: undefined, death });
    if (death) this.emit('death');
  }

  async #destroy(id: string): Promise<void> {
    const live = this.#live.get(id);
    if (!live) return;
    this.#live.delete(id);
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

  #withEnv(config: GuestConfig, added: string | undefined): GuestConfig {
    // Unsealing first fails the start, and not a later command, if the secret is wrong.
    const env = { ...this.#unseal(config.sealedEnv), ...this.#unseal(added) };
    return added === undefined ? config : { ...config, sealedEnv: this.#options.secret.seal(env) };
  }

  #unseal(sealed: string | undefined): Environment {
    return sealed === undefined ? {} : this.#options.secret.unseal(sealed, Environment);
  }
}
