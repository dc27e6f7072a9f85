import type { Logger } from 'pino';
import { Cleanup } from '../../domain/cleanup.ts';

export interface Lifetime {
  cleanup: Cleanup;
  /** Resolves when a signal asks for a stop. */
  stop: Promise<'stop'>;
}

/** Runs a server until `run` returns, undoes what it started, and gives the exit status. */
export async function runServer(logger: Logger, run: (lifetime: Lifetime) => Promise<void>): Promise<number> {
  let status = 0;
  const cleanup = new Cleanup((error) => {
    logger.error({ err: error }, 'the stop was not clean');
    status = 1;
  });
  // npm and the terminal both deliver one Ctrl-C, so a second signal changes nothing.
  const stop = new Promise<'stop'>((resolve) => {
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => resolve('stop'));
  });
  try {
    await run({ cleanup, stop });
    logger.info('Stopping.');
  } finally {
    await cleanup.run();
  }
  return status;
}
