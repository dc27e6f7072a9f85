import { randomBytes } from 'node:crypto';
import { constants } from 'node:os';
import { type Duplex, Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { ask, type ByteSource, Nothing, type OpenCall } from './call.ts';
import type { Connection } from './connection.ts';
import type { AgentAddress } from './dial.ts';
import { AgentError, isAgentError } from './errors.ts';
import { Files } from './files.ts';
import { Link } from './link.ts';
import { connectPort } from './port.ts';
import { type OutputHandler, Processes, type ProcessExit, type StartOptions } from './processes.ts';
import { Volumes } from './volumes.ts';
import { Watches } from './watches.ts';

const CONNECT_TIMEOUT_MS = 30_000;
/** A guest that has hung can still be paused. */
const HOLD_TIMEOUT_MS = 5_000;

const Count = z.int().nonnegative();
const Sample = z.object({
  cpuCount: Count,
  /** Since boot, summed over the CPUs. */
  cpuBusyMs: Count,
  cpuTotalMs: Count,
  memUsed: Count,
  memTotal: Count,
  memCache: Count,
  diskUsed: Count,
  diskTotal: Count,
  runningCommands: Count,
});
/** Sizes are in bytes. `cpuUsedPct` covers the time since this client's last sample, or since boot. */
export type GuestMetrics = z.infer<typeof Sample> & { cpuUsedPct: number };

const MAX_FREE_RANGES = 10_000;
const FreeRanges = z.array(z.tuple([Count, Count])).max(MAX_FREE_RANGES);

/** Two empty folders: one on the root disk but outside its tree, and one in memory. */
const Scratch = z.object({ disk: z.string(), memory: z.string() });
export type Scratch = z.infer<typeof Scratch>;

const GuestUser = z.object({
  name: z.string(),
  uid: z.uint32(),
  gid: z.uint32(),
  groups: z.array(z.uint32()),
  home: z.string(),
});
export type GuestUser = z.infer<typeof GuestUser>;

export interface RunOptions extends Omit<StartOptions, 'stdin' | 'terminal'> {
  onOutput?: OutputHandler;
  /** Kills the command and all that it started. */
  signal?: AbortSignal;
}

export interface RunResult {
  /** As a shell reports it: 128 plus the signal's number, if a signal ended it. */
  exitCode: number;
  cause?: NonNullable<ProcessExit['cause']>;
}

export const runResultOf = ({ code, signal, cause }: ProcessExit): RunResult => ({
  exitCode: code ?? 128 + (signal ?? 0),
  ...(cause && { cause }),
});

export interface ExtractTarOptions {
  /** The folder to extract into. It is created if it is missing. */
  path: string;
  /** An uncompressed tar. */
  tar: ByteSource;
  /** Whose home a relative path starts at. @default root */
  user?: string;
  /** `user[:group]` for every entry and new parent. @default the archive's numeric owners */
  owner?: string;
  /** The permissions of every file and folder. @default the archive's */
  mode?: number;
  signal?: AbortSignal;
}

export interface CreateTarOptions {
  path: string;
  /** Whose home a relative path starts at. @default root */
  user?: string;
  /** What `path` is called in the archive. @default `.` for a folder, else its own name */
  name?: string;
  /** Whether a link at `path` itself is followed. Links below it never are. @default true */
  follow?: boolean;
  /** Packs just these paths within it, without their content. An empty one is the folder itself. */
  only?: string[];
  signal?: AbortSignal;
}

/** A client of the same agent in another thread. */
export interface PeerClient {
  holdOutput(): Promise<void>;
  releaseOutput(): void;
  close(): Promise<void>;
}

/**
 * The host's end of one guest agent. It holds no state but the connection, so a new client can take over at any time.
 * Calls fail with `AgentError`. They have no deadline once sent, because a guest may be waiting for its disk.
 */
export class AgentClient {
  readonly processes: Processes;
  readonly files: Files;
  readonly watches: Watches;
  readonly volumes: Volumes;
  /** These hold their output, and close, together with this client. */
  readonly peers = new Set<PeerClient>();
  /** After `close`, resolves once no peer can dial the guest's address any more. */
  peersClosed: Promise<unknown> | undefined;
  readonly #link: Link;
  #confirmedMark = 0;
  readonly #open: OpenCall = async (request, signal) =>
    (this.#link.current ?? (await this.#connect(signal))).open(request, signal);
  #lastSample = { cpuBusyMs: 0, cpuTotalMs: 0 };

  constructor(address: AgentAddress) {
    this.#link = new Link(address);
    this.processes = new Processes(this.#open);
    this.files = new Files(this.#open);
    this.watches = new Watches(this.#open);
    this.volumes = new Volumes(this.#open);
  }

  /**
   * Waits for the agent, after a boot or a restore. In one round trip it sets the clock and the name, reseeds the
   * kernel's generator, thaws the disk and drops older connections. Safe to repeat.
   */
  async initialize({ hostname }: { hostname: string }, signal = new AbortController().signal): Promise<void> {
    await this.#untilAnswered(async () => {
      const connection = await this.#link.connect(signal);
      const initialize = { timeMs: Date.now(), entropy: [...randomBytes(32)], hostname };
      await connection.open({ initialize }, signal).result(Nothing);
    });
  }

  /** Makes `program` PID 1, and waits until that has started the agent again. Safe to repeat. */
  async startInit(program: string, signal: AbortSignal): Promise<void> {
    await this.#untilAnswered(() => ask(this.#open, { startInit: { program } }, Nothing, signal));
  }

  async setClock(signal?: AbortSignal): Promise<void> {
    const connection = await this.#connect(signal);
    await connection.open({ setClock: { timeMs: Date.now() } }, signal).result(Nothing);
  }

  /**
   * For a machine that is about to be saved and ended. Stops handing commands' output on, and waits until the agent knows
   * how far each reader got, so that the next one starts exactly there. `releaseOutput` undoes it.
   */
  async holdOutput(): Promise<void> {
    this.processes.setOutputHeld(true);
    await Promise.all([this.#confirmOutput(), ...[...this.peers].map((peer) => peer.holdOutput())]);
  }

  releaseOutput(): void {
    this.processes.setOutputHeld(false);
    for (const peer of this.peers) peer.releaseOutput();
  }

  async #confirmOutput(): Promise<void> {
    const mark = this.processes.outputMark;
    if (!this.#link.current || mark === this.#confirmedMark) return;
    try {
      // The agent takes frames in order, so any answer shows that it has had the acknowledgements.
      await this.setClock(AbortSignal.timeout(HOLD_TIMEOUT_MS));
      this.#confirmedMark = mark ?? this.#confirmedMark;
    } catch {
      // A guest that has hung is paused all the same.
    }
  }

  /** Makes the root disk and the drives consistent, and holds every write until `thaw`. Safe to repeat. */
  async freeze(signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { freeze: {} }, Nothing, signal);
  }

  /** Safe to repeat. */
  async thaw(signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { thaw: {} }, Nothing, signal);
  }

  async sync(signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { sync: { dropCaches: false } }, Nothing, signal);
  }

  /** Syncs, empties the guest's caches, and gathers its free memory into blocks that the balloon can report. */
  async dropCaches(signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { sync: { dropCaches: true } }, Nothing, signal);
  }

  /** Mounts a booted machine's drive, or one of its folders. `drive` is its place among the machine's drives. */
  async mountDrive(mountDrive: { drive: number; path: string; subPath?: string }, signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { mountDrive }, Nothing, signal);
  }

  /** The largest ranges of the root disk, or of that drive, that hold no file, each as its start and end in bytes. */
  freeSpace(signal?: AbortSignal, drive?: number): Promise<[number, number][]> {
    return ask(this.#open, { freeSpace: { drive } }, FreeRanges, signal);
  }

  /** The free ranges from that byte on, in order. `next` is where to go on if there may be more. */
  async freeSpaceFrom(from: number, signal?: AbortSignal): Promise<{ ranges: [number, number][]; next?: number }> {
    const ranges = await ask(this.#open, { freeSpace: { from } }, FreeRanges, signal);
    return { ranges, next: ranges[MAX_FREE_RANGES - 1]?.[1] };
  }

  /** Room for what a process's mounts show. There is one at a time. */
  openScratch(signal?: AbortSignal): Promise<Scratch> {
    return ask(this.#open, { openScratch: {} }, Scratch, signal);
  }

  /** Deletes it, with all that it holds. */
  async closeScratch(signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { closeScratch: {} }, Nothing, signal);
  }

  async metrics(signal?: AbortSignal): Promise<GuestMetrics> {
    const sample = await ask(this.#open, { metrics: {} }, Sample, signal);
    const busy = sample.cpuBusyMs - this.#lastSample.cpuBusyMs;
    const share = busy / Math.max(sample.cpuTotalMs - this.#lastSample.cpuTotalMs, 1);
    this.#lastSample = sample;
    return { ...sample, cpuUsedPct: Math.round(Math.min(Math.max(share, 0), 1) * 10_000) / 100 };
  }

  /** Fails with the code `unknown-user`. */
  lookUpUser(user: string, signal?: AbortSignal): Promise<GuestUser> {
    return ask(this.#open, { lookUpUser: { user } }, GuestUser, signal);
  }

  /** Reaches a listener on any of the guest's addresses. Fails with the code `refused` if there is none. */
  connectPort(port: number, signal?: AbortSignal): Promise<Duplex> {
    return connectPort(this.#open, port, signal);
  }

  /** Runs a command to its end. What it leaves in the background stays. */
  async run({ onOutput, signal, ...options }: RunOptions): Promise<RunResult> {
    // The tag finds the process even if the abort comes before its pid.
    const tag = options.tag ?? `run-${randomBytes(8).toString('hex')}`;
    try {
      const process = await this.processes.start({ ...options, tag }, signal);
      return runResultOf(await process.wait(onOutput));
    } catch (error) {
      if (!(error instanceof AgentError)) {
        // Not awaited: the abort may be due to a guest that no longer answers.
        this.processes.kill({ tag }, { signal: constants.signals.SIGKILL, scope: 'all' }).catch(() => undefined);
      }
      throw error;
    }
  }

  /** Extracts as Docker's COPY does: folders merge, and modes, links and times are kept. */
  async extractTar({ path, tar, user = 'root', owner, mode, signal }: ExtractTarOptions): Promise<void> {
    await (await this.#open({ unpack: { at: { path, user }, owner, mode } }, signal)).upload(tar, Nothing);
  }

  /** An uncompressed tar of a file or a folder. Rejects if the path is missing. */
  async createTar({ path, user = 'root', name, follow = true, only, signal }: CreateTarOptions): Promise<Readable> {
    const call = await this.#open({ pack: { at: { path, user }, name, follow, only } }, signal);
    const first = await call.next();
    const tar = Readable.from(call.data(), { objectMode: false }).once('close', () => {
      call.cancel();
    });
    if (first) tar.unshift(first.payload);
    return tar;
  }

  /** For good: calls in progress and later ones fail with the code `disconnected`. Commands keep running. */
  close(): void {
    this.#link.close();
    this.peersClosed ??= Promise.all([...this.peers].map((peer) => peer.close()));
  }

  async #untilAnswered(call: () => Promise<unknown>): Promise<void> {
    for (;;) {
      try {
        await call();
        return;
      } catch (error) {
        if (this.#link.isClosed || !isAgentError(error, 'disconnected')) throw error;
        await sleep(10);
      }
    }
  }

  async #connect(signal?: AbortSignal): Promise<Connection> {
    const timeout = AbortSignal.timeout(CONNECT_TIMEOUT_MS);
    try {
      return await this.#link.connect(signal ? AbortSignal.any([signal, timeout]) : timeout);
    } catch (error) {
      throw error === timeout.reason ? new AgentError('disconnected', 'The sandbox does not answer.') : error;
    }
  }
}
