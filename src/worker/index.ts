import { once } from 'node:events';
import type { AddressInfo } from 'node:net';
import type { Client } from '@temporalio/client';
import { createBaseActivities } from '../activities/base.ts';
import { createCatalogActivities } from '../activities/catalog.ts';
import { createMachineActivities } from '../activities/machines.ts';
import { createPersistActivities } from '../activities/persist.ts';
import type { Cleanup } from '../domain/cleanup.ts';
import { FORMAT } from '../domain/record.ts';
import { type HostOptions, openHost } from '../host/host.ts';
import { Catalog } from '../store/catalog.ts';
import { registerHost } from '../store/hosts.ts';
import type { TemporalEndpoint } from '../temporal/connection.ts';
import { ensureBaseTemplate } from './base-template.ts';
import { buildActivities } from './builds.ts';
import { workflowBundle } from './bundle.ts';
import { Owners } from './owners.ts';
import { createHostServer } from './server.ts';
import { startTemporalWorkers } from './temporal-workers.ts';

export interface WorkerOptions extends HostOptions {
  endpoint: TemporalEndpoint;
  client: Client;
}

export interface RunningWorker {
  /** Resolves once sandboxes can be created here, and those that the last stop suspended run again. */
  prepare(): Promise<void>;
  /** Rejects if the worker breaks down. */
  finished: Promise<unknown>;
}

/** Starts the host process's parts. `cleanup` gets what stops them, which begins by suspending the sandboxes. */
export async function startWorker(options: WorkerOptions, cleanup: Cleanup): Promise<RunningWorker> {
  const { settings, toolchain, store, secret, endpoint, client, logger } = options;
  const bundlePath = await workflowBundle(settings.cacheDir);
  const host = await openHost(options, cleanup);
  const { supervisor, blocks, snapshots } = host;
  const catalog = new Catalog(store);

  const server = createHostServer({ supervisor, secret, logger });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  cleanup.add(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  await registerHost(store, { format: FORMAT, name: host.name, url, vmm: host.vmm });

  const builds = buildActivities(options, host, cleanup);
  const workers = await startTemporalWorkers({
    endpoint,
    host: host.name,
    bundlePath,
    sharedActivities: { ...createCatalogActivities(catalog), ...builds.shared },
    hostActivities: {
      ...createMachineActivities(supervisor),
      ...builds.host,
      ...createPersistActivities(host.persister),
      ...createBaseActivities({ base: toolchain.base, blocks, snapshots }, supervisor),
    },
    logger,
  });
  cleanup.add(() => workers.stop());

  const owners = new Owners({ client, supervisor, logger });
  owners.watch();
  cleanup.add(async () => {
    await supervisor.stopStarting();
    const running = supervisor.running().length;
    if (running > 0) logger.info(`Pausing ${running} sandboxes; the next start resumes them.`);
    const left = await owners.suspendAll().finally(() => owners.stop());
    if (left > 0)
      throw new Error(`${left} sandboxes could not be paused; they keep running, and the next start adopts them`);
  });

  return {
    finished: workers.finished,
    async prepare() {
      await ensureBaseTemplate({ client, catalog, host, toolchain, logger });
      await owners.wakeAll();
    },
  };
}
