import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import type { VolumeMount } from '../../domain/volumes.ts';
import { messageOf } from '../../util/errors.ts';
import { rest } from '../../util/timers.ts';
import type { VolumeExports } from './service.ts';

const ANSWER_TIMEOUT_MS = 30_000;
const STOP_TIMEOUT_MS = 2_000;
const FIRST_RESTART_MS = 20;
const LAST_RESTART_MS = 5_000;
const WAIT_WHILE_DOWN_MS = 5_000;

const Line = z.union([z.object({ port: z.int() }), z.object({ error: z.string() })]);

type Mounts = Pick<VolumeMount, 'volumeId' | 'readOnly'>[];

export interface VolumeDaemonOptions {
  /** The path of `aenv-volumed`. */
  program: string;
  /** The only folder that the program can see. */
  root: string;
  /** Where it makes its socket. */
  directory: string;
  /** On which it listens for guests. */
  address: string;
  logger: Logger;
}

interface Run {
  pid: number | undefined;
  /** Sends grants by address, and gives the port once they are in force. Null ends one. */
  send(grants: Record<string, Mounts | null>): Promise<number>;
  /** With the reason. */
  ended: Promise<string>;
  stop(): Promise<void>;
}

function startRun({ program, root, directory, address, logger }: VolumeDaemonOptions, port?: number): Run {
  const args = [root, address, ...(port ? [String(port)] : [])];
  // Detached, so that guests can still sync while Ctrl-C has them saved. It ends with its input.
  const child = spawn(program, args, { cwd: directory, detached: true, env: {} });
  const waiting: PromiseWithResolvers<number>[] = [];
  const ended = Promise.withResolvers<string>();
  let failure: Error | undefined;
  const end = (reason: string): void => {
    failure ??= new Error(reason);
    for (const { reject } of waiting.splice(0)) reject(failure);
    ended.resolve(reason);
    // It may linger, waiting for a shared file system, but it serves nothing more.
    child.kill('SIGKILL');
  };
  child.on('error', (error) => end(error.message));
  child.on('close', (status, signal) => end(`it ended with ${signal ?? `status ${status}`}`));
  child.stdin.on('error', () => undefined);
  createInterface(child.stderr).on('line', (line) => logger.warn(`The volume server: ${line}`));
  createInterface(child.stdout).on('line', (text) => {
    // A line is short enough to be written whole.
    const line = Line.parse(JSON.parse(text));
    if ('port' in line) waiting.shift()?.resolve(line.port);
    else end(line.error);
  });
  return {
    pid: child.pid,
    ended: ended.promise,
    send(grants) {
      if (failure) return Promise.reject(failure);
      const answer = Promise.withResolvers<number>();
      waiting.push(answer);
      child.stdin.write(`${JSON.stringify(grants)}\n`);
      const timer = setTimeout(() => end('it does not answer'), ANSWER_TIMEOUT_MS);
      return answer.promise.finally(() => clearTimeout(timer));
    },
    async stop() {
      child.stdin.end();
      const timer = setTimeout(() => end('it was stopped'), STOP_TIMEOUT_MS);
      await ended.promise;
      clearTimeout(timer);
    },
  };
}

/** Runs `aenv-volumed`, and when it dies starts another with the same port and grants. */
export class VolumeDaemon implements VolumeExports {
  readonly #options: VolumeDaemonOptions;
  readonly #grants = new Map<string, Mounts>();
  readonly #stopped = new AbortController();
  #run: Run | undefined;
  #port = 0;
  /** Settled while the program serves. */
  #up = Promise.withResolvers<undefined>();
  #problem: string | undefined;

  private constructor(options: VolumeDaemonOptions) {
    this.#options = options;
  }

  static async start(options: VolumeDaemonOptions): Promise<VolumeDaemon> {
    const daemon = new VolumeDaemon(options);
    void daemon.#keepRunning(await daemon.#launch());
    return daemon;
  }

  get port(): number {
    return this.#port;
  }

  get pid(): number | undefined {
    return this.#run?.pid;
  }

  async grant(address: string, mounts: Mounts): Promise<void> {
    const granted = mounts.map(({ volumeId, readOnly }) => ({ volumeId, readOnly }));
    this.#grants.set(z.ipv4().parse(address), granted);
    await this.#tell(address, granted);
  }

  async revoke(address: string): Promise<void> {
    if (this.#grants.delete(address)) await this.#tell(address, null);
  }

  /** Waits a little for a restart. */
  async requireRunning(): Promise<void> {
    if (this.#problem !== undefined) {
      await Promise.race([this.#up.promise, sleep(WAIT_WHILE_DOWN_MS, undefined, { ref: false })]);
    }
    if (this.#problem === undefined) return;
    throw new AenvError('unavailable', `This host's volume server is down: ${this.#problem}.`);
  }

  async stop(): Promise<void> {
    this.#stopped.abort();
    await this.#run?.stop();
  }

  async #tell(address: string, mounts: Mounts | null): Promise<void> {
    // This fails only when the program has ended, and the next one is given every grant.
    await this.#run?.send({ [address]: mounts }).catch(() => undefined);
  }

  async #launch(): Promise<Run> {
    const run = (this.#run = startRun(this.#options, this.#port));
    this.#port = await run.send(Object.fromEntries(this.#grants));
    this.#problem = undefined;
    this.#up.resolve(undefined);
    return run;
  }

  async #keepRunning(first: Run): Promise<void> {
    const { signal } = this.#stopped;
    let [ending, delayMs] = [first.ended, FIRST_RESTART_MS];
    for (;;) {
      const since = Date.now();
      const reason = await ending;
      if (this.#problem === undefined) this.#up = Promise.withResolvers();
      if (!signal.aborted && reason !== this.#problem) {
        this.#options.logger.error(`The volume server is started again, because ${reason}.`);
      }
      this.#problem = reason;
      delayMs = Date.now() - since > LAST_RESTART_MS ? FIRST_RESTART_MS : Math.min(delayMs * 2, LAST_RESTART_MS);
      await rest(delayMs, signal);
      if (signal.aborted) return;
      ending = this.#launch().then((run) => run.ended, messageOf);
    }
  }
}
