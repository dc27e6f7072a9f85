import { join } from 'node:path';
import { startFrontDoor } from '../../api/index.ts';
import { Cleanup } from '../../domain/cleanup.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import type { Settings } from '../../domain/settings.ts';
import type { Toolchain } from '../../domain/toolchain.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { temporalClient } from '../../temporal/connection.ts';
import { embeddedEndpoint, EmbeddedTemporal } from '../../temporal/embedded.ts';
import { startWorker } from '../../worker/index.ts';
import { ensureSecret, lockHome, recordStart } from './home.ts';
import { createLogger } from './logger.ts';

/** npm and the terminal both deliver one Ctrl-C, so a second signal changes nothing. */
const stopRequested = (): Promise<'stop'> =>
  new Promise((resolve) => {
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => resolve('stop'));
  });

/** Runs Temporal, a front door and a worker until a signal asks for a stop. Returns the exit status. */
export async function serve(settings: Settings, toolchain: Toolchain): Promise<number> {
  const { home, port } = settings;
  const logger = createLogger(settings);
  await lockHome(home);
  const apiKey = settings.apiKey ?? (await ensureSecret(home, 'api-key'));
  const secret = new ClusterSecret(await ensureSecret(home, 'cluster-secret'));
  const store = new DirectoryStore(join(home, 'store'));
  const endpoint = embeddedEndpoint(settings.temporalPort);
  const client = temporalClient(endpoint);

  let status = 0;
  const cleanup = new Cleanup((error) => {
    logger.error({ err: error }, 'the stop was not clean');
    status = 1;
  });
  const stop = stopRequested();
  try {
    const domain = settings.domain ?? `localhost:${port}`;
    const frontDoor = await startFrontDoor({ port, apiKey, domain, client, store, secret, logger });
    cleanup.add(() => frontDoor.close());
    await recordStart(settings);

    const temporal = await EmbeddedTemporal.start({
      program: toolchain.temporal,
      directory: join(home, 'temporal'),
      port: settings.temporalPort,
      uiPort: settings.temporalUiPort,
      logger,
    });
    cleanup.add(() => temporal.stop());

    const worker = await startWorker({ settings, toolchain, store, secret, endpoint, client, logger }, cleanup);
    cleanup.add(() => frontDoor.refuse('The server is stopping.'));
    if ((await Promise.race([worker.prepare(), stop, worker.finished])) !== 'stop') {
      frontDoor.admit();
      logger.info(`Serving on ${frontDoor.url}, with Temporal UI on ${temporal.uiUrl}. \`aenv env\` prints the key.`);
      await Promise.race([stop, worker.finished]);
    }
    logger.info('Stopping.');
  } finally {
    await cleanup.run();
  }
  return status;
}
