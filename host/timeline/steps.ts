import { LRUCache } from 'lru-cache';
import type { Logger } from 'pino';
import { MIB } from '../../domain/manifest.ts';
import type { StepEnd } from '../../domain/timeline/record.ts';
import {
  MAX_COMMAND_LENGTH,
  MAX_OUTPUT_BYTES,
  MAX_PATHS,
  type StepCause,
  type StepOutcome,
  type StepStart,
} from '../../domain/timeline/steps.ts';
import { rest } from '../../util/timers.ts';
import type { AgentClient } from '../agent/client.ts';
import { isAgentError } from '../agent/errors.ts';
import { type ProcessExit, statusOf } from '../agent/processes.ts';
import type { Checkpointer } from './checkpointer.ts';
import { OutputTail, type Streams } from './output-tail.ts';
import { BATCH_MS, type Recorder } from './recorder.ts';

const RETRY_MS = 1_000;
/** As many as the agent remembers. */
const REMEMBERED_EXITS = 1_024;
/** With checkpoints a step outlives its host, so one that lasts longer than this is stored before its end. */
const BEGIN_WITHIN_MS = 500;
/** ext4 keeps back up to 16 MiB, which it counts as free. */
const FULL_BELOW_BYTES = 17 * MIB;
const DISK_CHECK_TIMEOUT_MS = 2_000;
const NO_SPACE = 'No space left on device';

/** What those who serve a sandbox's calls tell of them. A promise resolves once the client may have its answer. */
export interface StepCalls {
  begin(key: string, start: StepStart): void;
  end(key: string, outcome: StepOutcome): Promise<void>;
  /** The step is a process, which has one reader. It ends with that process. */
  started(key: string, pid: number): void;
  attached(pid: number): void;
  detached(pid: number, output: Streams): void;
  exited(pid: number, exit: ProcessExit, output: Streams): Promise<void>;
  /** For a change that is no step of its own. */
  checkpoint(): Promise<void>;
}

export interface StepLogOptions {
  id: string;
  epoch: number;
  agent: AgentClient;
  gone: AbortSignal;
  recordOutput: boolean;
  recorder: Recorder;
  checkpointer: Checkpointer | undefined;
  logger: Logger;
}

interface OpenProcess {
  key: string;
  readers: number;
  output: OutputTail;
  /** Present while nobody reads it, and the agent is asked for its end. */
  watch?: AbortController;
}

function causeOf({ cause, signal }: ProcessExit): StepCause | undefined {
  return cause === 'deadline' ? 'timeout' : (cause ?? (signal === null ? undefined : 'signal'));
}

/** Through a buffer, because a slice would keep all of a long string alive. */
const shortened = (text: string): string => Buffer.from(text.slice(0, MAX_COMMAND_LENGTH)).toString();

const bounded = <T extends StepStart | StepOutcome>(part: T): T => ({
  ...part,
  ...('user' in part && { user: part.user && shortened(part.user) }),
  ...('error' in part && { error: part.error && shortened(part.error) }),
  command: part.command && shortened(part.command),
  paths: part.paths?.slice(0, MAX_PATHS).map(shortened),
});

/** Records the steps of one machine, and follows its commands to their ends, also those that nobody waits for. */
export class StepLog implements StepCalls {
  readonly #options: StepLogOptions;
  readonly #processes = new Map<number, OpenProcess>();
  /** Whether each is durable. */
  readonly #exits = new LRUCache<number, Promise<void>>({ max: REMEMBERED_EXITS });
  /** This machine's own steps, until it has taken over those of the machines before it. */
  #own: Set<string> | undefined;

  constructor(options: StepLogOptions) {
    this.#options = options;
  }

  get isCheckpointing(): boolean {
    return this.#options.checkpointer?.isBusy ?? false;
  }

  /** The same in each process, since a start that a crash has cut short is made again. */
  get #rollbackKey(): string {
    return `rollback-${this.#options.epoch}`;
  }

  /** Takes over the steps that the record has as open. Their processes are in this machine, or they were interrupted. */
  async inherit({ keepsProcesses }: { keepsProcesses: boolean }): Promise<void> {
    const { id, gone, recorder } = this.#options;
    const own = (this.#own = new Set([this.#rollbackKey]));
    let record;
    while (!gone.aborted && !(record = await recorder.read(id).catch(() => undefined))) await rest(BATCH_MS, gone);
    this.#own = undefined;
    for (const { key, pid, endedAt } of gone.aborted ? [] : (record?.steps ?? [])) {
      if (endedAt !== undefined || own.has(key)) continue;
      // A machine that has gone back to a checkpoint gives out the same pids again.
      if (pid === undefined || !keepsProcesses || this.#processes.has(pid) || this.#exits.has(pid)) {
        this.#interrupt(key);
        continue;
      }
      this.#processes.set(pid, { key, readers: 0, output: new OutputTail() });
      void this.#watch(pid);
    }
  }

  /** The first checkpoint of a machine whose past is not that of the last one. Call it in the sandbox's turn. */
  async open(rolledBackTo: string | undefined): Promise<void> {
    const key = this.#rollbackKey;
    if (rolledBackTo === undefined) return this.#options.checkpointer?.save(undefined, { hasTurn: true });
    this.begin(key, { kind: 'rollback', command: rolledBackTo });
    await this.#conclude({ type: 'end', key, at: Date.now(), outcome: {} }, { hasTurn: true });
  }

  begin(key: string, start: StepStart): void {
    const { id, epoch, recorder, checkpointer } = this.#options;
    this.#own?.add(key);
    recorder.add(
      id,
      { type: 'begin', key, epoch, at: Date.now(), start: bounded(start) },
      checkpointer && BEGIN_WITHIN_MS,
    );
  }

  end(key: string, { stdout, stderr, ...outcome }: StepOutcome, at = Date.now()): Promise<void> {
    const output = this.#options.recordOutput && { stdout, stderr };
    return this.#conclude({ type: 'end', key, at, outcome: { ...bounded(outcome), ...output } });
  }

  started(key: string, pid: number): void {
    const earlier = this.#processes.get(pid);
    earlier?.watch?.abort();
    if (earlier) this.#interrupt(earlier.key);
    this.#processes.set(pid, { key, readers: 1, output: new OutputTail() });
    this.#options.recorder.add(this.#options.id, { type: 'pid', key, pid });
  }

  attached(pid: number): void {
    const process = this.#processes.get(pid);
    if (!process) return;
    process.readers++;
    process.watch?.abort();
  }

  detached(pid: number, output: Streams): void {
    const process = this.#processes.get(pid);
    if (!process || process.readers === 0 || --process.readers > 0) return;
    process.output.addAll(output);
    void this.#watch(pid);
  }

  exited(pid: number, exit: ProcessExit | undefined, output: Streams): Promise<void> {
    const process = this.#processes.get(pid);
    // Its end was an earlier machine's or another reader's, and may not have become durable.
    if (!process) return this.#exits.get(pid)?.catch(() => this.checkpoint()) ?? this.checkpoint();
    this.#processes.delete(pid);
    process.watch?.abort();
    process.output.addAll(output);
    const durable = this.#endProcess(process, exit);
    this.#exits.set(pid, durable);
    return durable;
  }

  async checkpoint(): Promise<void> {
    await this.#options.checkpointer?.save();
  }

  /** Without `exit` the process has ended, and its agent cannot say how. */
  async #endProcess({ key, output }: OpenProcess, exit: ProcessExit | undefined): Promise<void> {
    const [at, text] = [Date.now(), output.text];
    if (!exit) return this.end(key, text, at);
    const exitCode = exit.code ?? 128 + (exit.signal ?? 0);
    let cause = causeOf(exit);
    if (!cause && exitCode !== 0 && (text.stderr.includes(NO_SPACE) || (await this.#isDiskFull()))) cause = 'disk-full';
    return this.end(key, { ...text, exitCode, cause, error: exitCode === 0 ? undefined : statusOf(exit) }, at);
  }

  #isDiskFull(): Promise<boolean> {
    return this.#options.agent.metrics(AbortSignal.timeout(DISK_CHECK_TIMEOUT_MS)).then(
      ({ diskTotal, diskUsed }) => diskTotal - diskUsed < Math.min(FULL_BELOW_BYTES, diskTotal / 40),
      () => false,
    );
  }

  async #conclude(end: StepEnd, options?: { hasTurn: boolean }): Promise<void> {
    const { id, gone, recorder, checkpointer } = this.#options;
    if (checkpointer) await checkpointer.save(end, options);
    else recorder.add(id, end, gone.aborted ? 0 : undefined);
  }

  #interrupt(key: string): void {
    this.#options.recorder.add(this.#options.id, {
      type: 'end',
      key,
      at: Date.now(),
      outcome: { cause: 'interrupted' },
    });
  }

  async #watch(pid: number): Promise<void> {
    const { id, agent, gone, logger } = this.#options;
    const process = this.#processes.get(pid);
    if (!process) return;
    const signal = AbortSignal.any([gone, (process.watch = new AbortController()).signal]);
    while (!signal.aborted) {
      const unread = new OutputTail();
      try {
        const exit = await agent.processes.awaitExit(pid, 2 * MAX_OUTPUT_BYTES, unread.add.bind(unread), signal);
        if (!signal.aborted) this.exited(pid, exit, unread.text).catch(() => undefined);
        return;
      } catch (err) {
        if (signal.aborted) return;
        if (isAgentError(err, 'disconnected')) {
          await rest(RETRY_MS, signal);
          continue;
        }
        logger.debug({ err, sandbox: id, pid }, 'lost track of a command');
        this.#processes.delete(pid);
        return this.#interrupt(process.key);
      }
    }
  }
}
