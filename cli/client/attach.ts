// Joins this process's standard streams to a process in a sandbox.
import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { PassThrough, pipeline } from 'node:stream';
import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import type { Guest } from './guest.ts';
import { note } from './output.ts';
import { onStop, statusOf, type StopSignal } from './scratch.ts';

const MAX_KEPT_BYTES = 64 << 10;
const GRACE_MS = 2_000;
const INPUT_BATCH_BYTES = 1 << 20;
/** Every image that has any terminal descriptions has this one. */
const TERM = 'xterm-256color';
/** Leaves the alternate screen, shows the cursor, and ends mouse reports and bracketed paste. */
const RESET_SCREEN = '\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l\x1b[0m\r\n';

/** The protocol gives a signal as its number, or as one of these words. */
const SIGNALS: Partial<Record<string, number>> = {
  hangup: 1,
  interrupt: 2,
  aborted: 6,
  killed: 9,
  'segmentation fault': 11,
  'broken pipe': 13,
  terminated: 15,
};

const Bytes = z.string().optional();
const Exit = z.object({ exitCode: z.int().default(0), status: z.string().default('') });
const Event = z.object({
  event: z.object({
    start: z.object({ pid: z.int() }).optional(),
    data: z.object({ stdout: Bytes, stderr: Bytes, pty: Bytes }).optional(),
    end: Exit.optional(),
  }),
});

function exitStatus({ exitCode, status }: z.infer<typeof Exit>): number {
  const [, signal = '', cause] = /^(?:signal: ([\w ]+?)|.*?)(?: \((.+)\))?$/.exec(status) ?? [];
  if (cause) note(`aenv: The command was killed: ${cause}.`);
  return exitCode >= 0 ? exitCode : 128 + (SIGNALS[signal] ?? (Number(signal) || 0));
}

async function write(stream: NodeJS.WriteStream, base64: string | undefined): Promise<void> {
  if (base64 && !stream.write(Buffer.from(base64, 'base64'))) await once(stream, 'drain').catch(() => undefined);
}

const noStatus = (): AenvError =>
  new AenvError('failed', 'The command ended without a status; check the version of the server.');

const terminalSize = (): object => ({ size: { cols: process.stdout.columns || 80, rows: process.stdout.rows || 24 } });

class Attachment {
  readonly #guest: Guest;
  readonly #hasTerminal: boolean;
  #process: { pid: number } | undefined;
  #stoppedBy: NodeJS.Signals | undefined;
  #inputFailure: AenvError | undefined;
  #resized: Promise<void> = Promise.resolve();

  constructor(guest: Guest, hasTerminal: boolean) {
    this.#guest = guest;
    this.#hasTerminal = hasTerminal;
  }

  async run([cmd, ...args]: string[]): Promise<number> {
    const request = this.#hasTerminal
      ? { process: { cmd, args, envs: { TERM } }, pty: terminalSize() }
      : { process: { cmd, args }, stdin: true };
    for await (const { event } of this.#guest.stream('process.Process/Start', request, Event)) {
      if (event.start) this.#began(event.start);
      await write(process.stdout, event.data?.stdout ?? event.data?.pty);
      await write(process.stderr, event.data?.stderr);
      if (event.end && event.end.exitCode !== 0 && this.#inputFailure) throw this.#inputFailure;
      if (event.end) return this.#stoppedBy ? statusOf(this.#stoppedBy) : exitStatus(event.end);
    }
    throw noStatus();
  }

  /** The process does not outlive us: it is asked to end, and then made to. */
  stop(signal: StopSignal | 'SIGPIPE'): void {
    if (this.#stoppedBy) return;
    this.#stoppedBy = signal;
    this.#signal();
    setTimeout(() => void this.#tell('SendSignal', { signal: 'SIGNAL_SIGKILL' }), GRACE_MS).unref();
    setTimeout(() => process.exit(statusOf(signal)), 3 * GRACE_MS).unref();
  }

  /** In turn, so that the last size is the one that stays. */
  resize(): void {
    this.#resized = this.#resized.then(() => this.#tell('Update', { pty: terminalSize() }));
  }

  #began(started: { pid: number }): void {
    this.#process = started;
    if (this.#stoppedBy) return this.#signal();
    void this.#feed();
  }

  /** An interactive shell ignores SIGTERM. */
  #signal(): void {
    void this.#tell('SendSignal', { signal: this.#hasTerminal ? 'SIGNAL_SIGKILL' : 'SIGNAL_SIGTERM' });
  }

  /** A failure means that the process or its sandbox has gone, which the output's stream reports. */
  async #tell(method: string, request: object): Promise<void> {
    if (!this.#process) return;
    const call = this.#guest.call(`process.Process/${method}`, { process: this.#process, ...request }, z.unknown());
    await call.catch(() => undefined);
  }

  /** By single calls, since a proxy may buffer a streamed request or end an idle one. */
  async #feed(): Promise<void> {
    const channel = this.#hasTerminal ? 'pty' : 'stdin';
    const batches = pipeline(process.stdin, new PassThrough({ highWaterMark: INPUT_BATCH_BYTES }), () => undefined);
    try {
      for await (const bytes of batches.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
        const request = { process: this.#process, input: { [channel]: bytes.toString('base64') } };
        await this.#guest.call('process.Process/SendInput', request, z.unknown());
      }
    } catch (error) {
      // A command need not read its input, but must not take a broken connection for the end of it.
      if (!isKind(error, 'unavailable')) return this.#tell('CloseStdin', {});
      this.#inputFailure = error;
      return this.#signal();
    }
    if (this.#hasTerminal) this.stop('SIGHUP');
    else await this.#tell('CloseStdin', {});
  }
}

async function attached(attachment: Attachment, argv: string[]): Promise<number> {
  const release = onStop((signal) => attachment.stop(signal));
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => attachment.stop('SIGPIPE'));
  try {
    return await attachment.run(argv);
  } finally {
    release();
  }
}

/** Passes input and output through as bytes, and returns the status that a shell would report. */
export const runPiped = (guest: Guest, argv: string[]): Promise<number> => attached(new Attachment(guest, false), argv);

/** Runs a program with no input, and returns its status and the end of its standard error. */
export async function runQuietly(
  guest: Guest,
  command: { cmd: string; args: string[]; cwd: string; envs: Record<string, string> },
): Promise<{ status: number; stderr: string }> {
  let stderr = Buffer.alloc(0);
  for await (const { event } of guest.stream('process.Process/Start', { process: command, stdin: false }, Event)) {
    stderr = Buffer.concat([stderr, Buffer.from(event.data?.stderr ?? '', 'base64')]).subarray(-MAX_KEPT_BYTES);
    if (event.end) return { status: exitStatus(event.end), stderr: stderr.toString() };
  }
  throw noStatus();
}

/** Gives the process this terminal: every key goes to it, Ctrl-C included. */
export async function runInTerminal(guest: Guest, argv: string[]): Promise<number> {
  const { stdin, stdout } = process;
  const attachment = new Attachment(guest, true);
  const resize = (): void => attachment.resize();
  stdin.setRawMode(true);
  // Node's raw mode still adds a carriage return to each line feed, which garbles programs that draw the screen.
  spawnSync('stty', ['-opost'], { stdio: ['inherit', 'ignore', 'ignore'] });
  stdout.on('resize', resize);
  try {
    return await attached(attachment, argv);
  } catch (error) {
    stdout.write(RESET_SCREEN);
    throw error;
  } finally {
    stdout.off('resize', resize);
    // It fails if the terminal has gone.
    stdin.on('error', () => undefined).setRawMode(false);
  }
}
