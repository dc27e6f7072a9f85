import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import {
  ask,
  type ByteSource,
  type Call,
  Nothing,
  type OpenCall,
  openStream,
  parsePayload,
  type Request,
} from './call.ts';
import { AgentError, isAgentError, protocolError } from './errors.ts';
import { costOf, type Frame, Kind, WINDOW } from './frames.ts';

export type ProcessSelector = { pid: number } | { tag: string };
export type OutputChannel = 'stdout' | 'stderr' | 'pty';
/** The output counts as received, and more is read, once the returned promise resolves. */
export type OutputHandler = (data: Buffer, channel: OutputChannel) => unknown;

export interface Output {
  data: Buffer;
  channel: OutputChannel;
}

export interface TerminalSize {
  cols: number;
  rows: number;
}

export interface ProcessMount {
  /** Absolute. If it is missing, it exists only while the process runs. */
  target: string;
  /** A file or a folder to show there. @default a new tmpfs */
  source?: string;
  /** The size of that tmpfs. @default half of the memory */
  bytes?: number;
  readOnly: boolean;
}

export interface StartOptions {
  /** A path, or a name to find in PATH. Where `/bin/bash` or `/bin/sh` is missing, another shell stands in. */
  command: string;
  args?: string[];
  /** Over the user's PATH, HOME, USER and LOGNAME. A PATH given here survives a login shell's /etc/profile. */
  env?: Record<string, string>;
  /** A name or a uid, optionally with `:group`. @default root */
  user?: string;
  /** Relative to the user's home. @default the home, or `/` if that is missing */
  cwd?: string;
  terminal?: TerminalSize;
  /** @default false, which gives it /dev/null */
  stdin?: boolean;
  tag?: string;
  /** Kills the process and all that it started after this much of the guest's running time. */
  timeoutMs?: number;
  /** Kills the command if it tries to exceed this many processes and threads. @default 2 for each MiB, at least 512 */
  maxTasks?: number;
  /** Returned by `list`. */
  label?: string;
  /** Gives it mounts of its own, and with `noNetwork` only a loopback interface. All that it starts ends with it. */
  isolation?: { mounts: ProcessMount[]; noNetwork: boolean };
}

const Started = z.object({ pid: z.int32().positive(), droppedBytes: z.int().nonnegative() });
const Listed = z.object({ pid: z.int32().positive(), tag: z.string().nullable(), label: z.string().nullable() });
const Exit = z.object({
  code: z.int().min(0).max(255).nullable(),
  signal: z.int().min(1).max(127).nullable(),
  /** Why the agent or the kernel killed it, or one of its processes. */
  cause: z.enum(['deadline', 'out-of-memory', 'too-many-processes']).nullable(),
});
export type ListedProcess = z.infer<typeof Listed>;
export type ProcessExit = z.infer<typeof Exit>;

const CHANNELS: Partial<Record<number, OutputChannel>> = { 1: 'stdout', 2: 'stderr', 3: 'pty' };
const SHELLS = new Map([
  ['/bin/bash', ['/bin/bash', 'bash', '/bin/sh', 'sh']],
  ['/bin/sh', ['/bin/sh', 'sh']],
]);
/** How long a command's end waits for busy helpers that hold its output open, such as a `tee`. */
const LINGER_MS = 2000;
const MAX_LISTING_BYTES = 64 << 20;
const POLL_MS = { first: 250, last: 5_000 };

/** The words that E2B's own server uses for the common ones. */
const SIGNAL_WORDS: Partial<Record<number, string>> = {
  1: 'hangup',
  2: 'interrupt',
  6: 'aborted',
  9: 'killed',
  11: 'segmentation fault',
  13: 'broken pipe',
  15: 'terminated',
};
const CAUSES: Record<NonNullable<ProcessExit['cause']>, string> = {
  deadline: 'its timeout passed',
  'out-of-memory': 'the sandbox ran out of memory',
  'too-many-processes': 'it started too many processes',
};

export function statusOf({ code, signal, cause }: ProcessExit): string {
  const how = code === null ? `signal: ${SIGNAL_WORDS[signal ?? 0] ?? String(signal)}` : `exit status ${code}`;
  return cause ? `${how} (${CAUSES[cause]})` : how;
}

function outputIn({ channel: number, payload: data }: Frame): Output {
  const channel = CHANNELS[number];
  if (!channel) throw protocolError('output on an unknown channel');
  return { data, channel };
}

/** A reader of one process. The process goes on without it, and keeps its output for the next. */
export class AttachedProcess {
  readonly pid: number;
  /** Output that no client received, and that had to make way for newer output. */
  readonly droppedBytes: number;
  readonly #call: Call;
  readonly #onDetach: () => void;
  #gaveOutput = false;

  constructor(call: Call, { pid, droppedBytes }: z.infer<typeof Started>, onDetach: () => void) {
    this.#onDetach = onDetach;
    this.#call = call;
    this.pid = pid;
    this.droppedBytes = droppedBytes;
  }

  /** The next output, and at last the exit. Asking for it tells the agent that the output before was received. */
  async read(): Promise<Output | ProcessExit> {
    if (this.#gaveOutput) this.#call.acknowledge();
    const frame = await this.#call.next();
    if (!frame) throw protocolError('no exit status');
    if (frame.kind === Kind.message) {
      this.#call.acknowledge();
      return parsePayload(Exit, frame.payload);
    }
    this.#gaveOutput = true;
    return outputIn(frame);
  }

  /** Hands over the output until the process ends. */
  async wait(onOutput?: OutputHandler): Promise<ProcessExit> {
    try {
      let next;
      while ('data' in (next = await this.read())) await onOutput?.(next.data, next.channel);
      return next;
    } finally {
      this.detach();
    }
  }

  detach(): void {
    this.#call.cancel();
    this.#onDetach();
  }
}

const isLoginShell = ({ command, args = [] }: StartOptions): boolean =>
  /(^|\/)(ba|da|a)?sh$/.test(command) && args.slice(0, 3).some((arg) => /^(-[a-z]*l[a-z]*|--login)$/.test(arg));

export class Processes {
  readonly #open: OpenCall;
  readonly #readers = new Set<Call>();
  #held = false;
  #attachments = 0;

  constructor(open: OpenCall) {
    this.#open = open;
  }

  get outputHeld(): boolean {
    return this.#held;
  }

  /** Stays the same for as long as no output is acknowledged. Undefined while there is a reader. */
  get outputMark(): number | undefined {
    return this.#readers.size === 0 ? this.#attachments : undefined;
  }

  /** While output is held no reader gets any more, and all that one has been given counts as received. */
  setOutputHeld(held: boolean): void {
    this.#held = held;
    for (const call of this.#readers) call.setHeld(held);
  }

  /** An abort only detaches. The caller must `wait` or `detach`, or the process stops once its output backs up. */
  async start(options: StartOptions, signal?: AbortSignal): Promise<AttachedProcess> {
    const { command, args = [], user = 'root', stdin = false, cwd, terminal, tag, label, isolation } = options;
    const limits = { timeoutMs: options.timeoutMs, maxTasks: options.maxTasks, lingerMs: LINGER_MS };
    const env = { ...options.env };
    // The agent's script in /etc/profile.d puts it back.
    if (env.PATH && isLoginShell(options)) env.AENV_PATH = env.PATH;
    const programs = SHELLS.get(command) ?? [command];
    try {
      const start = { programs, args, env, user, cwd, terminal, stdin, tag, label, isolation, ...limits };
      return await this.#attach({ start }, signal);
    } catch (error) {
      if (!SHELLS.has(command) || !isAgentError(error, 'no-program')) throw error;
      const message = 'This sandbox has no shell to run commands with; use an image that has bash or sh.';
      throw new AgentError('no-program', message);
    }
  }

  /** Begins with the output that no client has received. Also finds a process that has ended. */
  attach(process: ProcessSelector, signal?: AbortSignal): Promise<AttachedProcess> {
    return this.#attach({ attach: { process } }, signal);
  }

  /**
   * Waits for a process to end, and shows the end of the output that no client has received, which stays for the next
   * reader. Undefined if the process has ended and its agent cannot say how.
   */
  async awaitExit(
    pid: number,
    tailBytes: number,
    onOutput: OutputHandler,
    signal: AbortSignal,
  ): Promise<ProcessExit | undefined> {
    let call: Call;
    try {
      [call] = await openStream(this.#open, { awaitExit: { process: { pid }, tailBytes } }, Nothing, signal);
    } catch (error) {
      if (isAgentError(error, 'unsupported')) return this.#pollForExit(pid, onOutput, signal);
      throw error;
    }
    for (let frame, bytes = 0; (frame = await call.next());) {
      if ((bytes += frame.payload.length || 1) > tailBytes) call.cancel(protocolError('more than it was asked for'));
      const { data, channel } = outputIn(frame);
      onOutput(data, channel);
    }
    return call.result(Exit);
  }

  async list(signal?: AbortSignal): Promise<ListedProcess[]> {
    const call = await this.#open({ listProcesses: {} }, signal);
    const processes: ListedProcess[] = [];
    for await (const process of call.messages(Listed, MAX_LISTING_BYTES)) processes.push(process);
    return processes;
  }

  /** Resolves once all of it is in the process's pipe or terminal. */
  async input(process: ProcessSelector, source: ByteSource, signal?: AbortSignal): Promise<void> {
    await (await this.#open({ input: { process } }, signal)).upload(source, Nothing);
  }

  async closeInput(process: ProcessSelector, signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { closeInput: { process } }, Nothing, signal);
  }

  /** With SIGKILL, `all` reaches descendants that have left the group, and the answer waits for the process's end. */
  async kill(
    process: ProcessSelector,
    how: { signal: number; scope: 'process' | 'group' | 'all' },
    signal?: AbortSignal,
  ): Promise<void> {
    await ask(this.#open, { signal: { process, ...how } }, Nothing, signal);
  }

  async resize(process: ProcessSelector, size: TerminalSize, signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { resize: { process, size } }, Nothing, signal);
  }

  /** For the agent of 0.1.0, which tells an exit only after the output. That is read, but never acknowledged. */
  async #pollForExit(pid: number, onOutput: OutputHandler, signal: AbortSignal): Promise<ProcessExit | undefined> {
    for (let waitMs = POLL_MS.first; (await this.list(signal)).some((listed) => listed.pid === pid); waitMs *= 2) {
      await sleep(Math.min(waitMs, POLL_MS.last), undefined, { signal });
    }
    const [call] = await openStream(this.#open, { attach: { process: { pid } } }, Started, signal);
    try {
      for (let frame, cost = 0; cost < WINDOW / 5 && (frame = await call.next()); cost += costOf(frame.payload)) {
        if (frame.kind === Kind.message) return parsePayload(Exit, frame.payload);
        const { data, channel } = outputIn(frame);
        onOutput(data, channel);
      }
      return undefined;
    } finally {
      call.cancel();
    }
  }

  async #attach(request: Request, signal?: AbortSignal): Promise<AttachedProcess> {
    const [call, started] = await openStream(this.#open, request, Started, signal);
    this.#readers.add(call);
    this.#attachments++;
    if (this.#held) call.setHeld(true);
    return new AttachedProcess(call, started, () => this.#readers.delete(call));
  }
}
