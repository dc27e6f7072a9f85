import { once } from 'node:events';
import { open, rm } from 'node:fs/promises';
import { createServer, type RequestListener } from 'node:http';
import { extname, join } from 'node:path';
import { Worker } from 'node:worker_threads';
import type { Logger } from 'pino';
import { z } from 'zod';
import type { Tls } from '../../config/tls.ts';
import type { RunningSandbox } from '../../host/sandboxes/running.ts';
import type { Cleanup } from '../../util/cleanup.ts';
import { messageOf } from '../../util/errors.ts';
import { SERVER_OPTIONS } from '../../util/http.ts';
import { BACKLOG } from '../server.ts';
import type { Gate, Knock } from './gate.ts';
import type { FromThread, ThreadData, ToThread } from './messages.ts';

const THREAD = join(import.meta.dirname, `thread${extname(import.meta.filename)}`);
const RPC_SOCKET = 'rpc.sock';

const LogLine = z.looseObject({ msg: z.string(), level: z.int(), time: z.int(), err: z.unknown().optional() });

export interface TrafficThreadsOptions extends Pick<ThreadData, 'host' | 'port' | 'key'> {
  count: number;
  /** A folder that only root can enter. */
  directory: string;
  tls: Tls;
  gate: Gate<RunningSandbox>;
  rpc: RequestListener;
  logger: Logger;
}

/** The main thread's end of one traffic thread. It decides who gets in, and sees none of their bytes. */
class TrafficThread {
  readonly started: Promise<void>;
  /** Rejects if the thread breaks down. */
  readonly finished: Promise<unknown>;
  readonly #options: TrafficThreadsOptions;
  readonly #worker: Worker;
  readonly #numbers = new WeakMap<RunningSandbox, number>();
  /** What the thread knows of each. A change of network policy replaces a sandbox's variables. */
  readonly #envs = new WeakMap<RunningSandbox, RunningSandbox['env']>();
  readonly #machines = new Map<number, RunningSandbox>();
  readonly #requests = new Map<number, () => void>();
  readonly #calls = new Map<number, () => void>();
  #lastNumber = 0;

  constructor(options: TrafficThreadsOptions, rpcPath: string) {
    const { host, port, key, tls } = options;
    this.#options = options;
    const workerData: ThreadData = { host, port, key, identity: tls.identity?.current, rpcPath };
    this.#worker = new Worker(THREAD, { workerData }).on('message', (message: FromThread) => this.#receive(message));
    this.finished = once(this.#worker, 'exit');
    this.#worker.once('exit', () => this.#calls.forEach((resolve) => resolve()));
    this.started = this.#answerTo(0);
    tls.identity?.onChange((identity) => this.#post({ type: 'identity', identity }));
  }

  async stop(): Promise<void> {
    await this.#worker.terminate();
  }

  #receive(message: FromThread): void {
    if (message.type === 'knock') {
      void this.#admit(message.request, message.knock);
    } else if (message.type === 'leave') {
      this.#requests.get(message.request)?.();
      this.#requests.delete(message.request);
    } else if (message.type === 'done') {
      this.#calls.get(message.call)?.();
      this.#calls.delete(message.call);
    } else if (message.type === 'step') {
      void this.#step(message);
    } else {
      const { logger } = this.#options;
      const { msg, level, time: _, err: cause, ...fields } = LogLine.parse(JSON.parse(message.line));
      logger[logger.levels.labels[level] === 'warn' ? 'warn' : 'error']({ ...fields, cause }, msg);
    }
  }

  async #step({ machine, method, args, call }: Extract<FromThread, { type: 'step' }>): Promise<void> {
    let failure: string | undefined;
    try {
      const steps = this.#machines.get(machine)?.steps;
      if (!steps) throw new Error('The machine has stopped.');
      await (steps[method] as (...args: unknown[]) => unknown).apply(steps, args);
    } catch (error) {
      failure = messageOf(error);
    }
    if (call !== undefined) this.#post({ type: 'stepped', call, failure });
  }

  async #admit(request: number, knock: Knock): Promise<void> {
    const entry = await this.#options.gate(knock);
    if ('denied' in entry) return this.#post({ type: 'denied', request, denial: entry });
    const { sandbox, leave } = entry;
    if (sandbox.gone.aborted) {
      leave();
      return this.#post({ type: 'denied', request, denial: { denied: 'absent' } });
    }
    this.#requests.set(request, leave);
    const machine = this.#numbers.get(sandbox) ?? this.#introduce(sandbox);
    const { env } = sandbox;
    if ((this.#envs.get(sandbox) ?? env) !== env) this.#post({ type: 'env', machine, env });
    this.#envs.set(sandbox, env);
    this.#post({ type: 'entered', request, machine });
  }

  #introduce(sandbox: RunningSandbox): number {
    const machine = ++this.#lastNumber;
    const { id, address, accessToken, unsecured, ingress, env, user, workdir, checkpoints, recordOutput, agent } =
      sandbox;
    const description = { id, address, accessToken, unsecured, ingress, env, user, workdir, checkpoints, recordOutput };
    this.#numbers.set(sandbox, machine);
    this.#machines.set(machine, sandbox);
    this.#post({
      type: 'add',
      machine,
      description,
      isOutputHeld: agent.processes.outputHeld,
      hasSteps: sandbox.steps !== undefined,
    });
    agent.peers.add({
      holdOutput: () => this.#call('holdOutput', machine),
      releaseOutput: () => this.#post({ type: 'releaseOutput', machine }),
      close: () => this.#call('close', machine).then(() => void this.#machines.delete(machine)),
    });
    return machine;
  }

  #call(type: 'holdOutput' | 'close', machine: number): Promise<void> {
    const call = ++this.#lastNumber;
    this.#post({ type, machine, call });
    return this.#answerTo(call);
  }

  /** Also resolves once the thread has ended, since it then holds nothing. */
  #answerTo(call: number): Promise<void> {
    return this.#worker.threadId < 0 ? Promise.resolve() : new Promise((resolve) => this.#calls.set(call, resolve));
  }

  #post(message: ToThread): void {
    this.#worker.postMessage(message);
  }
}

/**
 * Starts threads that share the worker's port, so that transfers use other cores than heartbeats and page faults do.
 * They pass RPCs to this thread. `finished` rejects if one breaks down.
 */
export async function startTrafficThreads(
  options: TrafficThreadsOptions,
  cleanup: Cleanup,
): Promise<{ finished: Promise<unknown> }> {
  const { count, directory, rpc } = options;
  await rm(join(directory, RPC_SOCKET), { force: true });
  // A socket's address holds only 107 bytes.
  const folder = await open(directory, 'r');
  cleanup.add(() => folder.close());
  const rpcPath = `/proc/self/fd/${folder.fd}/${RPC_SOCKET}`;
  const server = createServer(SERVER_OPTIONS, rpc);
  await once(server.listen({ path: rpcPath, backlog: BACKLOG }), 'listening');
  cleanup.add(() => server.close().closeAllConnections());

  const threads = Array.from({ length: count }, () => new TrafficThread(options, rpcPath));
  cleanup.add(() => Promise.all(threads.map((thread) => thread.stop())));
  const finished = Promise.all(threads.map((thread) => thread.finished));
  await Promise.race([finished, Promise.all(threads.map(({ started }) => started))]);
  return { finished };
}
