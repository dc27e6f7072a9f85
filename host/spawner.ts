import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { openSync } from 'node:fs';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import { execa } from 'execa';
import { z } from 'zod';

const Reply = z.object({ id: z.int(), result: z.string().default(''), error: z.string().optional() });

export interface Program {
  program: string;
  args: string[];
  input: string;
}

/** Runs a program in the host's namespace, and gives its output. */
export type Run = (program: string, args: string[], input?: string) => Promise<string>;

/** For a process that has no `Namespaces`, or has closed it. */
export const runDirectly: Run = async (program, args, input = '') => (await execa(program, args, { input })).stdout;

interface Helper {
  child: ChildProcessByStdio<Writable, Readable, null>;
  pending: Map<number, PromiseWithResolvers<string>>;
}

/**
 * Makes network namespaces and runs programs in them, through one `aenv-netns` that lives as long as this does. Each
 * program that the worker started itself would cost it more than that program's work.
 */
export class Namespaces {
  readonly #program: string;
  #helper: Helper | undefined;
  #lastId = 0;
  #closed = false;

  constructor(program: string) {
    this.#program = program;
  }

  /** The descriptor of a new namespace. `sysctls` are paths under /proc/sys/net. */
  async create(sysctls: Record<string, string>): Promise<number> {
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

  close(): void {
    this.#closed = true;
    this.#helper?.child.stdin.end();
  }

  #ask(operation: object): Promise<string> {
    if (this.#closed) return Promise.reject(new Error('the network is stopping'));
    const { child, pending } = (this.#helper ??= this.#start());
    const reply = Promise.withResolvers<string>();
    pending.set(++this.#lastId, reply);
    child.stdin.write(`${JSON.stringify({ id: this.#lastId, operation })}\n`);
    return reply.promise;
  }

  #start(): Helper {
    // Detached, so that Ctrl-C does not fail a start that is under way. It ends with its input.
    const child = spawn(this.#program, [], {
      detached: true,
      stdio: ['pipe', 'pipe', 'inherit'],
      env: { PATH: process.env.PATH },
    });
    const helper: Helper = { child, pending: new Map() };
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
