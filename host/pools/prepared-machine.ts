import type { Logger } from 'pino';
import type { UnsealedEgress } from '../../domain/egress.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Size } from '../../domain/machine.ts';
import type { Manifest } from '../../domain/manifest.ts';
import type { VolumeMount } from '../../domain/volumes.ts';
import { AgentError } from '../agent/errors.ts';
import { resumeSystemd } from '../agent/systemd.ts';
import type { Guest, Launcher, LaunchOptions } from '../sandboxes/launcher.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';

export interface PreparedMachineTools {
  launcher: Launcher;
  snapshots: LocalSnapshots;
  logger: Logger;
}

export interface PreparedMachineOptions {
  /** Ignores the snapshot's memory. */
  boot?: boolean;
  /** For a boot, in place of the snapshot's. */
  size?: Size;
  /** Asked each time that the machine is made, if it is made for one sandbox. */
  launchOptions?: () => Promise<LaunchOptions>;
  /** Awaited before anything is spawned. Its result is called once the machine runs. */
  enterQueue?: (signal: AbortSignal) => Promise<() => void>;
}

export interface RunOptions {
  egress?: UnsealedEgress;
  /** Whether a boot goes on to the image's systemd. */
  init?: boolean;
  volumes?: VolumeMount[];
}

/** The guest has answered, and would say the same again. */
const isRefusal = (error: unknown): boolean =>
  error instanceof AenvError && !(error instanceof AgentError) && ['invalid', 'unsupported'].includes(error.kind);

/**
 * A machine that belongs to no sandbox yet. It is in no ledger, so the next process reclaims it, and its CPUs stand
 * still, so it sends nothing.
 */
export class PreparedMachine {
  readonly snapshotId: string;
  readonly manifest: Promise<Manifest>;
  readonly #launcher: Launcher;
  readonly #logger: Logger;
  readonly #cancel = new AbortController();
  readonly #enterQueue: PreparedMachineOptions['enterQueue'];
  readonly #launchOptions: PreparedMachineOptions['launchOptions'];
  #leaveQueue: (() => void) | undefined;
  #guest: Promise<Guest> | undefined;
  #hasRun = false;

  constructor(
    { launcher, snapshots, logger }: PreparedMachineTools,
    snapshotId: string,
    options: PreparedMachineOptions = {},
  ) {
    const { boot, size, enterQueue, launchOptions } = options;
    this.#launchOptions = launchOptions;
    this.#enterQueue = enterQueue;
    this.snapshotId = snapshotId;
    this.#launcher = launcher;
    this.#logger = logger;
    this.manifest = snapshots
      .load(snapshotId)
      .then((loaded) =>
        boot ? { ...loaded, resources: { ...loaded.resources, ...size }, memory: undefined } : loaded,
      );
    this.manifest.catch(() => undefined);
  }

  /** Aborts when the machine is given up. */
  get signal(): AbortSignal {
    return this.#cancel.signal;
  }

  /** Whether it could still be given to any sandbox. */
  get isUnused(): boolean {
    return !this.#hasRun && !this.signal.aborted;
  }

  /** Makes the machine, once. A boot cannot be held, so ask for that only on behalf of a sandbox. */
  guest(egressAtBoot?: UnsealedEgress): Promise<Guest> {
    return (this.#guest ??= this.manifest.then(async (manifest) => {
      this.#leaveQueue ??= await this.#enterQueue?.(this.signal);
      this.signal.throwIfAborted();
      return this.#launcher.launch(manifest, this.signal, { ...(await this.#launchOptions?.()), egress: egressAtBoot });
    }));
  }

  /**
   * Lets the machine run for a sandbox. A restored one that ends before its guest has answered has taken no traffic and
   * changed nothing that is kept, so it gets one more try. So does a boot with `init`, but without: a systemd that the user
   * has broken must not keep them from their files.
   */
  async run(hostname: string, { egress, init = false, volumes }: RunOptions): Promise<Guest> {
    this.#hasRun = true;
    const { memory } = await this.manifest;
    for (let first = true, hasTriedInit = false; ; first = false) {
      const guest = await this.guest(egress);
      await guest.slot.enforce(egress);
      if (volumes) await this.#launcher.grantVolumes(guest, volumes);
      try {
        await this.#launcher.run(guest, hostname, this.signal);
        // Before systemd, so that its services find them.
        await guest.volumes?.mount(memory?.volumes ?? [], this.signal);
        if (init && !hasTriedInit) {
          hasTriedInit = true;
          await this.#startInit(guest);
        }
        this.#leaveQueue?.();
        return guest;
      } catch (error) {
        if (!first || this.signal.aborted || !(init || memory) || isRefusal(error)) throw error;
        this.#logger.warn(
          { err: error, sandbox: hostname },
          `${init ? 'booting' : 'restoring'} a machine a second time`,
        );
        this.#guest = undefined;
        await this.#launcher.destroy(guest);
      }
    }
  }

  abort(reason?: unknown): void {
    this.#cancel.abort(reason);
  }

  async discard(): Promise<void> {
    this.abort();
    const [guest] = [await this.#guest?.catch(() => undefined), (this.#guest = undefined)];
    if (guest) await this.#launcher.destroy(guest);
  }

  #startInit({ agent, machine }: Guest): Promise<void> {
    const died = new AbortController();
    void machine.exited.then(({ detail }) => died.abort(new Error(`The machine ended: ${detail}`)));
    return resumeSystemd(agent, AbortSignal.any([this.signal, died.signal]));
  }
}
