import type { StartRequest } from '../../domain/hosts/requests.ts';
import { MIB } from '../../domain/manifest.ts';
import { warmUpShell } from '../builds/guest.ts';
import type { Blocks } from '../layers/blocks.ts';
import { StartQueue } from '../sandboxes/start-queue.ts';
import type { ReadAhead } from '../snapshots/read-ahead.ts';
import { Demand } from './demand.ts';
import { PreparedMachine, type PreparedMachineOptions, type PreparedMachineTools } from './prepared-machine.ts';

/** What a warm machine holds beyond the pages that it shares with its template. */
const MACHINE_BYTES = 48 * MIB;
/** Refilling waits after a create, so that it takes no core from that sandbox's first command. */
const REFILL_DELAY_MS = 400;
const CHECK_MS = 2_000;
const WARM_UP_TIMEOUT_MS = 60_000;

export type MachineRequest = Pick<StartRequest, 'id' | 'snapshotId' | 'boot' | 'size' | 'pooled'> & {
  waking?: boolean;
} & Pick<PreparedMachineOptions, 'launchOptions'>;

export interface PoolOptions extends PreparedMachineTools {
  blocks: Blocks;
  readAhead: ReadAhead;
  budgetBytes: number;
  /** Makes nothing ahead of time, for a host whose hooks must see each network before its machine. */
  isOff?: boolean;
}

/** What the pool must know of the rest of the host. */
export interface PoolSurroundings {
  /** How many more machines the host may hold. None while it is draining, stopping, or short of memory or disk. */
  freeSlots(): number;
  /** Sandboxes are starting, and need the cores. */
  isBusy(): boolean;
}

/** Machines that are made before a workflow asks for them: for one sandbox that is on its way, or for whichever comes. */
export class Pool {
  readonly #options: PoolOptions;
  readonly #demand = new Demand();
  readonly #starts = new StartQueue();
  readonly #expected = new Map<string, PreparedMachine>();
  /** Every machine that has been warmed, also once it is taken. */
  readonly #warmed = new WeakSet<PreparedMachine>();
  #warm: PreparedMachine[] = [];
  #warming: PreparedMachine | undefined;
  #surroundings: PoolSurroundings | undefined;
  #timer: NodeJS.Timeout | undefined;
  #refilling: Promise<void> | undefined;
  #takenAt = 0;

  constructor(options: PoolOptions) {
    this.#options = options;
  }

  get warmCount(): number {
    return this.#warm.length;
  }

  open(surroundings: PoolSurroundings): void {
    this.#surroundings = surroundings;
  }

  /** Makes the machine now, for a start that is about to be asked for. The result gives it up, unless it was taken. */
  expect(request: MachineRequest): () => void {
    if (request.boot || this.#options.isOff || this.#expected.has(request.id)) return () => undefined;
    const prepared = this.take(request);
    this.#expected.set(request.id, prepared);
    // Whoever takes it hears of a failure.
    prepared.manifest.then(({ memory }) => memory && prepared.guest()).catch(() => undefined);
    return () => {
      if (this.#expected.get(request.id) === prepared && this.#expected.delete(request.id))
        void this.giveBack(prepared);
    };
  }

  /** The machine for a start: one that was made for it, a warm one, or one that is yet to be made. */
  take(request: MachineRequest): PreparedMachine {
    const { id, snapshotId, boot } = request;
    const expected = this.#expected.get(id);
    if (!boot && expected?.snapshotId === snapshotId && this.#expected.delete(id)) return expected;
    const warm = this.#warmFor(request);
    this.#warm = this.#warm.filter((prepared) => prepared !== warm);
    return warm ?? this.#make(request);
  }

  /** For a start that was admitted. One that was refused must not make the pool grow. */
  noteDemand({ snapshotId, pooled }: MachineRequest): void {
    if (!pooled || this.#options.isOff) return;
    this.#demand.note(snapshotId);
    this.#takenAt = Date.now();
    this.#schedule(REFILL_DELAY_MS);
  }

  /** For a machine whose start did not happen. A warm one that has not been touched waits for the next. */
  async giveBack(prepared: PreparedMachine): Promise<void> {
    if (this.#surroundings && this.#warmed.has(prepared) && prepared.isUnused) this.#warm.push(prepared);
    else await prepared.discard();
  }

  /** For a snapshot that is garbage. Its warm machines end within seconds. */
  forget(snapshotId: string): void {
    this.#demand.forget(snapshotId);
  }

  async close(): Promise<void> {
    this.#surroundings = undefined;
    clearTimeout(this.#timer);
    this.#warming?.abort();
    await this.#refilling;
    const expected = [...this.#expected.values()];
    this.#expected.clear();
    await this.#discard([...expected, ...this.#warm]);
  }

  #make({ snapshotId, boot, size, pooled, waking, launchOptions }: MachineRequest): PreparedMachine {
    const enterQueue = (signal: AbortSignal): Promise<() => void> => this.#starts.enter(signal, waking);
    const prepared = new PreparedMachine(this.#options, snapshotId, { boot, size, enterQueue, launchOptions });
    if (pooled) this.#options.readAhead.begin(snapshotId, prepared.manifest, this.#options.blocks);
    return prepared;
  }

  #warmFor({ snapshotId, pooled, boot }: MachineRequest): PreparedMachine | undefined {
    return pooled && !boot ? this.#warm.find((prepared) => prepared.snapshotId === snapshotId) : undefined;
  }

  #schedule(delayMs: number): void {
    if (!this.#surroundings) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#refilling ??= this.#refill().finally(() => (this.#refilling = undefined));
    }, delayMs).unref();
  }

  async #refill(): Promise<void> {
    for (let surroundings; (surroundings = this.#surroundings);) {
      const budget = Math.min(surroundings.freeSlots(), Math.floor(this.#options.budgetBytes / MACHINE_BYTES));
      const lacking = this.#demand.targets(budget);
      const surplus = this.#warm.filter(({ snapshotId }) => {
        const left = lacking.get(snapshotId) ?? 0;
        lacking.set(snapshotId, left - 1);
        return left <= 0;
      });
      await this.#discard(surplus);
      const [next] = [...lacking].filter(([, count]) => count > 0).sort((a, b) => b[1] - a[1]);
      if (!next) return this.#schedule(CHECK_MS);
      if (surroundings.isBusy() && Date.now() < this.#takenAt + CHECK_MS) return this.#schedule(REFILL_DELAY_MS);
      await this.#add(next[0]);
    }
  }

  /** The guest runs for a moment, because what it does first after a restore is by far the slowest. */
  async #add(snapshotId: string): Promise<void> {
    const { launcher, logger } = this.#options;
    const prepared = (this.#warming = new PreparedMachine(this.#options, snapshotId));
    const timer = setTimeout(() => prepared.abort(), WARM_UP_TIMEOUT_MS);
    try {
      const { memory, guest: config } = await prepared.manifest;
      if (!memory) return this.#demand.forget(snapshotId);
      const guest = await prepared.guest();
      await guest.slot.mute();
      await launcher.run(guest, 'standby', prepared.signal);
      await warmUpShell(guest.agent, config, prepared.signal);
      await guest.machine.pause();
      await guest.slot.unmute();
      prepared.signal.throwIfAborted();
      this.#warmed.add(prepared);
      this.#warm.push(prepared);
      void guest.machine.exited.then(() => {
        this.#warmed.delete(prepared);
        return this.#discard(this.#warm.filter((other) => other === prepared));
      });
    } catch (error) {
      if (!prepared.signal.aborted) logger.warn({ err: error, snapshot: snapshotId }, 'could not warm a machine');
      this.#demand.forget(snapshotId);
      await prepared.discard();
    } finally {
      clearTimeout(timer);
      this.#warming = undefined;
    }
  }

  async #discard(machines: PreparedMachine[]): Promise<void> {
    this.#warm = this.#warm.filter((prepared) => !machines.includes(prepared));
    await Promise.all(machines.map((prepared) => prepared.discard()));
  }
}
