import { runServer } from '../config/lifetime.ts';
import { startMetrics } from '../config/metrics.ts';
import type { Settings } from '../config/settings/schema.ts';
import { requireHostCertificate } from '../config/tls.ts';
import { connectCluster } from '../fleet/cluster.ts';
import type { Platform } from '../host/index.ts';
import type { Toolchain } from '../host/setup/toolchain.ts';
import { joinSharedFolder } from '../host/volumes/folder.ts';
import { lockHome } from '../store/home.ts';
import { installRuntime } from '../temporal/workers.ts';
import { shieldFromOomKiller } from '../util/oom.ts';
import { startWorker } from './index.ts';
import { addressTowards } from './server.ts';

/** Runs one host of a fleet. Its machines keep running after a stop. Returns the exit status. */
export async function runWorker(settings: Settings, toolchain: Toolchain, platform?: Platform): Promise<number> {
  requireHostCertificate(settings);
  shieldFromOomKiller();
  await lockHome(settings.home);
  const cluster = await connectCluster(settings);
  const { logger } = cluster;
  if (settings.volumesDir) await joinSharedFolder(cluster.store, settings.volumesDir);
  installRuntime(logger);
  const address = settings.workerAddress ?? (await addressTowards(cluster.endpoint.address));
  return runServer(logger, async ({ cleanup, stop, isRestart }) => {
    const metrics = await startMetrics({ ...cluster, settings }, cleanup);
    const worker = await startWorker(
      { ...cluster, settings, toolchain, platform, metrics, address, port: settings.workerPort },
      cleanup,
    );
    if ((await Promise.race([worker.prepare(), stop, worker.finished])) === 'stop') return;
    logger.info(`Host ${worker.name} is ready at ${address}:${settings.workerPort}.`);
    await Promise.race([stop, worker.finished]);
    // A pod's machines end with it.
    if (settings.kubernetesNode && !isRestart()) await worker.evacuate();
  });
}
