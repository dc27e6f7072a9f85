import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { AenvError } from '../domain/errors.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import { privateFolder } from '../store/files.ts';
import { temporalClient, type TemporalEndpoint } from './connection.ts';
import { ATTRIBUTE_TYPES, RETENTION } from './namespace.ts';
import { DYNAMIC_CONFIG, SQLITE_PRAGMAS } from './tuning.ts';

const LOOPBACK = '127.0.0.1';
const START_TIMEOUT_MS = 120_000;
const STOP_TIMEOUT_MS = 1_000;

export interface EmbeddedTemporalOptions {
  program: string;
  directory: string;
  port: number;
  uiPort: number;
  logger: Logger;
}

export const embeddedEndpoint = (port: number): TemporalEndpoint => ({
  address: `${LOOPBACK}:${port}`,
  namespace: 'default',
});

function serverArguments({ directory, port, uiPort }: EmbeddedTemporalOptions): string[] {
  return [
    ...['server', 'start-dev', '--disable-config-file', '--disable-config-env', '--log-level=error'],
    ...[`--ip=${LOOPBACK}`, `--port=${port}`, `--ui-port=${uiPort}`, `--db-filename=${join(directory, 'temporal.db')}`],
    ...SQLITE_PRAGMAS.map((pragma) => `--sqlite-pragma=${pragma}`),
    ...Object.entries(DYNAMIC_CONFIG).map(([key, value]) => `--dynamic-config-value=${key}=${JSON.stringify(value)}`),
    ...Object.values(SEARCH_ATTRIBUTES).map(
      ({ name, type }) => `--search-attribute=${name}=${ATTRIBUTE_TYPES[type].name}`,
    ),
  ];
}

/** Otherwise we would take whatever listens there for our own server. A killed predecessor gets a moment to go. */
async function requireFreePort(port: number, setting: string): Promise<void> {
  for (let attempt = 0; attempt < 20; attempt++) {
    const probe = createServer();
    try {
      await once(probe.listen(port, LOOPBACK), 'listening');
      await once(probe.close(), 'close');
      return;
    } catch {
      await sleep(50);
    }
  }
  throw new AenvError('conflict', `Port ${port} is in use; stop what listens there, or set ${setting}.`);
}

/** Temporal's server and UI on a SQLite file. It is restarted if it dies, and dies with this process. */
export class EmbeddedTemporal {
  readonly endpoint: TemporalEndpoint;
  readonly uiUrl: string;
  readonly #options: EmbeddedTemporalOptions;
  readonly #logPath: string;
  #child: ChildProcess | undefined;
  #restart: NodeJS.Timeout | undefined;
  #supervised = false;

  private constructor(options: EmbeddedTemporalOptions) {
    this.#options = options;
    this.#logPath = join(options.directory, 'temporal.log');
    this.endpoint = embeddedEndpoint(options.port);
    this.uiUrl = `http://${LOOPBACK}:${options.uiPort}`;
  }

  static async start(options: EmbeddedTemporalOptions): Promise<EmbeddedTemporal> {
    await privateFolder(options.directory);
    await requireFreePort(options.port, 'AENV_TEMPORAL_PORT');
    await requireFreePort(options.uiPort, 'AENV_TEMPORAL_UI_PORT');
    const server = new EmbeddedTemporal(options);
    server.#spawn();
    try {
      await server.#prepareNamespace();
    } catch (error) {
      await server.stop();
      throw error;
    }
    server.#supervised = true;
    return server;
  }

  async stop(): Promise<void> {
    this.#supervised = false;
    clearTimeout(this.#restart);
    const child = this.#child;
    if (!child) return;
    // Its graceful stop waits for long polls, and SQLite loses nothing to a kill.
    const force = setTimeout(() => child.kill('SIGKILL'), STOP_TIMEOUT_MS);
    child.kill('SIGTERM');
    await once(child, 'close');
    clearTimeout(force);
  }

  #spawn(): void {
    const { program, directory, logger } = this.#options;
    const log = openSync(this.#logPath, 'a');
    // In its own session, because Ctrl-C must leave it running until the sandboxes are paused.
    const child = spawn('setpriv', ['--pdeathsig', 'KILL', program, ...serverArguments(this.#options)], {
      detached: true,
      stdio: ['ignore', log, log],
      env: { PATH: process.env.PATH, HOME: directory },
    });
    closeSync(log);
    this.#child = child;
    child.on('error', (error) => logger.error({ err: error }, 'could not run the Temporal server'));
    child.once('close', () => {
      this.#child = undefined;
      if (!this.#supervised) return;
      logger.error(`The Temporal server ended, and is being restarted; see ${this.#logPath}.`);
      this.#restart = setTimeout(() => this.#spawn(), 500);
    });
  }

  /** Waits until the server can run a sandbox's workflow. */
  async #prepareNamespace(): Promise<void> {
    const client = temporalClient(this.endpoint);
    const deadline = Date.now() + START_TIMEOUT_MS;
    // The search attributes are registered last, and a query that names one fails until then.
    const query = Object.values(SEARCH_ATTRIBUTES)
      .map(({ name }) => `${name} IS NULL`)
      .join(' AND ');
    try {
      for (;;) {
        try {
          await client.withDeadline(deadline, async () => {
            await client.workflow.count(`WorkflowId = '' AND ${query}`);
            await client.workflowService.updateNamespace({
              namespace: this.endpoint.namespace,
              config: { workflowExecutionRetentionTtl: RETENTION },
            });
          });
          return;
        } catch (cause) {
          if (!this.#child || Date.now() > deadline) {
            throw new AenvError('failed', `The Temporal server did not start; see ${this.#logPath}.`, { cause });
          }
          await sleep(50);
        }
      }
    } finally {
      await client.connection.close();
    }
  }
}
