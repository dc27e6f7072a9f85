import { type ChildProcess, spawn, type StdioOptions } from 'node:child_process';
import { closeSync, openSync, statSync, writeFileSync } from 'node:fs';
import { open } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { setPriority } from 'node:os';
import { dirname, extname, join } from 'node:path';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import type { GatewayOptions, Handover } from './gateway.ts';
import { ATTRIBUTE_TYPES } from './namespace.ts';
import { DYNAMIC_CONFIG, SQLITE_PRAGMAS } from './tuning.ts';

const GATEWAY = join(import.meta.dirname, `gateway${extname(import.meta.filename)}`);
/** Nothing else listens in the namespace, and the kernel hands out none of these to a socket that asks for any. */
const PORTS = { grpc: 7233, ui: 8233, http: 7243, metrics: 7253 };
const STOP_TIMEOUT_MS = 1_000;
const QUOTED_BYTES = 2_000;
const NICENESS = -10;

export interface ServerProcessOptions {
  program: string;
  database: string;
  logPath: string;
  rootKey: string;
}

function serverArguments(database: string): string[] {
  return [
    ...['server', 'start-dev', '--disable-config-file', '--disable-config-env', '--log-level=error'],
    ...['--ip=127.0.0.1', `--port=${PORTS.grpc}`, `--ui-port=${PORTS.ui}`],
    ...[`--http-port=${PORTS.http}`, `--metrics-port=${PORTS.metrics}`, `--db-filename=${database}`],
    ...SQLITE_PRAGMAS.map((pragma) => `--sqlite-pragma=${pragma}`),
    ...Object.entries(DYNAMIC_CONFIG).map(([key, value]) => `--dynamic-config-value=${key}=${JSON.stringify(value)}`),
    ...Object.values(SEARCH_ATTRIBUTES).map(
      ({ name, type }) => `--search-attribute=${name}=${ATTRIBUTE_TYPES[type].name}`,
    ),
  ];
}

/** Among a hundred busy guests, an equal share of the CPUs would leave Temporal unable to answer in time. */
function favour(pid: number): void {
  try {
    setPriority(pid, NICENESS);
    // Where the kernel groups processes by session, only this counts.
    writeFileSync(`/proc/${pid}/autogroup`, String(NICENESS));
  } catch {
    // A container may not allow it, and a kernel may not group.
  }
}

/** One run of Temporal and its gateway, in a network namespace of their own. Both die with this process. */
export class ServerProcess {
  /** Says how the first of the two ended, once it has. */
  readonly ended: Promise<string>;
  readonly #options: ServerProcessOptions;
  readonly #logStart: number;
  readonly #children = new Map<ChildProcess, Promise<string>>();
  /** Those that the gateway has yet to take. */
  readonly #waiting = new Set<Socket>();
  #gateway: ChildProcess | undefined;
  #isStopped = false;

  constructor(options: ServerProcessOptions) {
    this.#options = options;
    this.#logStart = statSync(options.logPath, { throwIfNoEntry: false })?.size ?? 0;
    this.ended = this.#run().catch(String);
  }

  /** Gives the gateway a connection that nobody has read from. */
  accept(socket: Socket, handover: Handover): void {
    if (!this.#gateway?.connected) return void socket.destroy();
    this.#waiting.add(socket);
    this.#gateway.send(handover, socket, (error) => {
      this.#waiting.delete(socket);
      if (error) socket.destroy();
    });
  }

  /** The start of what this run has logged, where the cause of a failed start stands before any stack trace. */
  async output(): Promise<string> {
    const log = await open(this.#options.logPath);
    const { buffer, bytesRead } = await log
      .read({ position: this.#logStart, length: QUOTED_BYTES })
      .finally(() => log.close());
    return buffer.toString('utf8', 0, bytesRead).trim();
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    this.#gateway = undefined;
    const signal = (name: NodeJS.Signals): void => this.#children.forEach((_ended, child) => child.kill(name));
    // Its graceful stop waits for long polls, and SQLite loses nothing to a kill.
    const force = setTimeout(() => signal('SIGKILL'), STOP_TIMEOUT_MS);
    signal('SIGTERM');
    await Promise.all(this.#children.values());
    clearTimeout(force);
    for (const socket of this.#waiting) socket.destroy();
  }

  async #run(): Promise<string> {
    const { program, database, rootKey } = this.#options;
    const gateway = this.#spawn('its gateway', ['unshare', '--net', process.execPath, GATEWAY], ['ipc']);
    gateway.send({ rootKey, ports: PORTS } satisfies GatewayOptions);
    const ready = new Promise<undefined>((resolve) => gateway.once('message', () => resolve(undefined)));
    const early = await Promise.race([ready, ...this.#children.values()]);
    if (early !== undefined || this.#isStopped) return early ?? 'it was stopped';
    this.#gateway = gateway;
    this.#spawn('it', ['nsenter', `--net=/proc/${gateway.pid}/ns/net`, program, ...serverArguments(database)]);
    return Promise.race(this.#children.values());
  }

  #spawn(name: string, command: string[], channels: 'ipc'[] = []): ChildProcess {
    const { logPath } = this.#options;
    const log = openSync(logPath, 'a');
    const stdio: StdioOptions = ['ignore', log, log, ...channels];
    const folder = dirname(logPath);
    const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin`, HOME: folder };
    // In its own session, because Ctrl-C must leave it running until the sandboxes are paused.
    const child = spawn('setpriv', ['--pdeathsig', 'KILL', ...command], { detached: true, stdio, env });
    closeSync(log);
    if (child.pid !== undefined) favour(child.pid);
    const ended = new Promise<string>((resolve) => {
      child.once('exit', (status, signal) => resolve(`${name} ended with ${signal ?? `status ${status}`}`));
      child.on('error', (error) => child.pid ?? resolve(`${name} could not be run (${error.message})`));
    });
    this.#children.set(child, ended);
    return child;
  }
}
