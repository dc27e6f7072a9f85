import { startFrontDoor } from '../../api/index.ts';
import type { Settings } from '../../domain/settings.ts';
import { connectCluster, sharedSecret } from './cluster.ts';
import { runServer } from './lifetime.ts';
import { createLogger } from './logger.ts';

/** Runs one front door of a fleet. It keeps nothing on disk. Returns the exit status. */
export async function runApi(settings: Settings): Promise<number> {
  const logger = createLogger(settings);
  const apiKey = await sharedSecret(settings, 'api-key');
  const cluster = await connectCluster(settings, logger);
  return runServer(logger, async ({ cleanup, stop }) => {
    const frontDoor = await startFrontDoor({ ...cluster, settings, apiKey });
    cleanup.add(() => frontDoor.close());
    await frontDoor.admit();
    logger.info(`Serving on ${frontDoor.url}.`);
    await stop;
  });
}
