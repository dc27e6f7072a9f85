import { runServer } from '../config/lifetime.ts';
import { startMetrics } from '../config/metrics.ts';
import type { Settings } from '../config/settings/schema.ts';
import { Database, requireFleetDatabase } from '../db/database.ts';
import { bindFleet } from '../db/meta.ts';
import { connectCluster, sharedSecret } from '../fleet/cluster.ts';
import { untilWorkersAreUpgraded } from '../fleet/upgrade.ts';
import { identifyNamespace } from '../temporal/namespace.ts';
import { installRuntime } from '../temporal/workers.ts';
import { createApiServer } from './index.ts';

/** Runs one API server of a fleet, and with it the workflows. It needs no disk. Returns the exit status. */
export async function runApi(settings: Settings): Promise<number> {
  const apiKey = await sharedSecret(settings, 'api-key');
  const cluster = await connectCluster(settings, apiKey);
  const { logger } = cluster;
  requireFleetDatabase(settings);
  installRuntime(logger);
  return runServer(logger, async ({ cleanup, stop }) => {
    if ((await Promise.race([untilWorkersAreUpgraded(cluster), stop])) === 'stop') return;
    const database = await Database.open(settings);
    cleanup.add(() => database.close());
    await bindFleet(database, cluster.secret, await identifyNamespace(cluster.client));
    const metrics = await startMetrics({ ...cluster, settings }, cleanup);
    const apiServer = createApiServer({ ...cluster, settings, database, apiKey, metrics });
    cleanup.add(() => apiServer.close());
    const workflows = await apiServer.runWorkflows(cluster.endpoint);
    cleanup.add(() => workflows.stop());
    cleanup.add(() => apiServer.refuse('The server is stopping.'));
    await apiServer.admit();
    // Last, since load balancers take an open port for a server that is ready.
    await apiServer.listen();
    logger.info(`Serving on ${apiServer.url}, with the console on ${apiServer.consoleUrl}`);
    await Promise.race([stop, workflows.finished]);
  });
}
