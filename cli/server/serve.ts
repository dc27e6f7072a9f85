import { join } from 'node:path';
import { createApiServer } from '../../api/index.ts';
import { runServer } from '../../config/lifetime.ts';
import { ensureLocalTls } from '../../config/local-tls.ts';
import { secretsIn } from '../../config/log-secrets.ts';
import { createLogger } from '../../config/logger.ts';
import { startMetrics } from '../../config/metrics.ts';
import type { Settings } from '../../config/settings/schema.ts';
import { openTls, requireHostCertificate } from '../../config/tls.ts';
import { Database } from '../../db/database.ts';
import { bindFleet } from '../../db/meta.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import type { Platform } from '../../host/index.ts';
import { findProgram } from '../../host/setup/programs.ts';
import type { Toolchain } from '../../host/setup/toolchain.ts';
import { homeVolumesDir } from '../../host/volumes/folder.ts';
import { ensureSecret, lockHome, recordStart } from '../../store/home.ts';
import { bindNamespace, joinFleet } from '../../store/fleet.ts';
import { openStore } from '../../store/open-store.ts';
import { temporalClient } from '../../temporal/connection.ts';
import { embeddedEndpoint, EmbeddedTemporal } from '../../temporal/embedded.ts';
import { identifyNamespace } from '../../temporal/namespace.ts';
import { installRuntime } from '../../temporal/workers.ts';
import { shieldFromOomKiller } from '../../util/oom.ts';
import { startWorker } from '../../worker/index.ts';

/** Runs Temporal, an API server and a worker until a signal asks for a stop. Returns the exit status. */
export async function serve(given: Settings, toolchain: Toolchain, platform?: Platform): Promise<number> {
  const { home } = given;
  requireHostCertificate(given);
  shieldFromOomKiller();
  await lockHome(home);
  const { authority = given.tlsCa, ...local } = given.localTls ? await ensureLocalTls(given) : {};
  const settings = { ...given, ...local, volumesDir: given.volumesDir ?? homeVolumesDir(home) };
  const apiKey = settings.apiKey ?? (await ensureSecret(home, 'api-key'));
  const secretText = settings.clusterSecret ?? (await ensureSecret(home, 'cluster-secret'));
  const secret = new ClusterSecret(secretText);
  const logger = createLogger(settings, [apiKey, secretText, ...secretsIn(process.env)]);
  const tls = await openTls(settings, { logger });
  const store = await openStore(settings);
  await joinFleet(store, secret);
  const endpoint = embeddedEndpoint(settings.temporalPort, apiKey);
  installRuntime(logger);

  return runServer(logger, async ({ cleanup, stop, isRestart }) => {
    const database = await Database.open(settings);
    cleanup.add(() => database.close());
    const metrics = await startMetrics({ settings, tls, logger }, cleanup);
    const shared = { store, secret, client: temporalClient(endpoint), tls, metrics, logger };
    const temporalUiUrl = settings.temporalUiUrl ?? `http://127.0.0.1:${settings.temporalUiPort}`;
    const apiServer = createApiServer({ ...shared, settings: { ...settings, temporalUiUrl }, database, apiKey });
    cleanup.add(() => apiServer.close());
    await apiServer.listen();
    await recordStart({ ...settings, tlsCa: authority });

    const temporal = await EmbeddedTemporal.start({
      program: toolchain.temporal,
      otherProgram: findProgram('temporal'),
      directory: join(home, 'temporal'),
      port: settings.temporalPort,
      uiPort: settings.temporalUiPort,
      rootKey: apiKey,
      logger,
    });
    cleanup.add(() => temporal.stop());
    const namespace = await identifyNamespace(shared.client);
    await bindNamespace(store, namespace);
    await bindFleet(database, secret, namespace);
    const workflows = await apiServer.runWorkflows(endpoint);
    cleanup.add(() => workflows.stop());

    const place = { address: '127.0.0.1', port: 0 };
    const worker = await startWorker({ ...shared, ...place, settings, toolchain, platform, endpoint }, cleanup);
    cleanup.add(() => (isRestart() ? undefined : worker.suspendAll()));
    cleanup.add(() => apiServer.refuse('The server is stopping.'));
    const finished = Promise.race([workflows.finished, worker.finished]);
    if ((await Promise.race([worker.prepare(), stop, finished])) === 'stop') return;
    await apiServer.admit();
    logger.info(
      `Serving on ${apiServer.url}, with the console on ${apiServer.consoleUrl} and Temporal UI on ${temporal.uiUrl}. \`aenv env\` prints the key.`,
    );
    await Promise.race([stop, finished]);
  });
}
