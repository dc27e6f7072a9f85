import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { openSync } from 'node:fs';
import { Socket } from 'node:net';
import { constants } from 'node:os';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { execa } from 'execa';
import { z } from 'zod';
import { type DetachedProcess, identifyProcess, isAlive } from '../util/process.ts';

const WATCH_MS = 500;

const Reply = z.object({ id: z.int(), result: z.string().default(''), error: z.string().optional() });

export interface Program {
  program: string;
  args: string[];
  input: string;
}

/** Runs a program in the host's namespace, and gives its output. */
export type Run = (program: string, args: string[], input?: string) => Promise<string>;

/** For a process that has no `Spawner`, or has closed it. */
export const runDirectly: Run = async (program, args, input = '') => (await execa(program, args, { input })).stdout;

function withSignalName(ending: string): string {
  const [name] = Object.entries(constants.signals).find(([, number]) => ending === `signal ${number}`) ?? [];
  return name ? `signal ${name}` : ending;
}

interface Helper {
  child: ChildProcessByStdio<Writable, Readable, null>;
  pending: Map<number, PromiseWithResolvers<string>>;
  /** How many of those keep this process alive. */
  awaited: number;
}

/**
 * Starts programs and makes network namespaces, through one `aenv-netns` that ends with this process. A fork of the
 * worker itself stops its event loop for about 10 ms, which is more than most of these programs' work.
 */
export class Spawner {
  readonly #program: string;
  #helper: Helper | undefined;
  #lastId = 0;
  #closed = false;

  constructor(program: string) {
    this.#program = program;
  }

  /** The descriptor of a new namespace. `sysctls` are paths under /proc/sys/net. */
  async createNamespace(sysctls: Record<string, string>): Promise<number> {
    const path = await this.#ask({ create: { sysctls } });
    try {
      return openSync(path, 'r');
    } finally {
      // This fails only if the helper has ended, which lets go of it too.
      this.#ask({ release: { path } }).catch(() => undefined);
    }
  }

  /** Runs in the namespace at that path, or else in the host's, and gives the output. */
  run(program: Program, namespace?: string): Promise<string> {
    return this.#ask({ run: { ...program, namespace } });
  }

  /** Where a TCP connection was made to, before that namespace translated it. All three are `address:port`. */
  originalDestination(namespace: string, ends: { server: string; client: string }): Promise<string> {
    return this.#ask({ originalDestination: { namespace, ...ends } });
  }

  /** Starts a program that outlives this process. */
  async start(program: string, args: string[], options: { cwd: string; logPath: string }): Promise<DetachedProcess> {
    const pid = Number(await this.#ask({ start: { program, args, ...options } }));
    // It is not reaped before the wait, so the pid is still its own.
    const id = identifyProcess(pid);
    if (!id) throw new Error(`${program} did not start`);
    const exit = this.#ask({ wait: { pid } }, { keepsAlive: false }).then(withSignalName, async () => {
      while (isAlive(id)) await sleep(WATCH_MS, undefined, { ref: false });
      return 'an unknown status';
    });
    return { id, exit };
  }

  close(): void {
    this.#closed = true;
    this.#helper?.child.stdin.end();
  }

  async #ask(operation: object, { keepsAlive = true } = {}): Promise<string> {
    if (this.#closed) throw new Error('the host is stopping');
    const helper = (this.#helper ??= this.#startHelper());
    const reply = Promise.withResolvers<string>();
    helper.pending.set(++this.#lastId, reply);
    helper.child.stdin.write(`${JSON.stringify({ id: this.#lastId, operation })}\n`);
    if (!keepsAlive) return reply.promise;
    if (helper.awaited++ === 0) helper.child.ref();
    return reply.promise.finally(() => --helper.awaited === 0 && helper.child.unref());
  }

  #startHelper(): Helper {
    // Detached, so that Ctrl-C does not fail a start that is under way. It ends with its input.
    const child = spawn(this.#program, [], {
      detached: true,
      stdio: ['pipe', 'pipe', 'inherit'],
      env: { PATH: process.env.PATH },
    });
    child.unref();
    for (const pipe of [child.stdin, child.stdout]) if (pipe instanceof Socket) pipe.unref();
    const helper: Helper = { child, pending: new Map(), awaited: 0 };
    const ended = (cause: unknown): void => {
      if (this.#helper === helper) this.#helper = undefined;
      for (const { reject } of helper.pending.values()) reject(new Error('aenv-netns ended', { cause }));
      helper.pending.clear();
    };
    child.on('error', ended).on('close', ended).stdin.on('error', ended);
    createInterface(child.stdout).on('line', (line) => {
      let reply: z.infer<typeof Reply>;
      try {
        reply = Reply.parse(JSON.parse(line));
      } catch {
        // Half a line, from a helper that was killed. `ended` follows.
        return void child.kill();
      }
      const waiting = helper.pending.get(reply.id);
      helper.pending.delete(reply.id);
      if (reply.error === undefined) waiting?.resolve(reply.result);
      else waiting?.reject(new Error(reply.error));
    });
    return helper;
  }
}
