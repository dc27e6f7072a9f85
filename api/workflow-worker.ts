import { hostname } from 'node:os';
import { ApplicationFailure } from '@temporalio/common';
import { createBuildRecordActivities } from '../activities/build-records.ts';
import { createCatalogActivities } from '../activities/catalog.ts';
import { createExportRecordActivities } from '../activities/exports.ts';
import { createFleetActivities } from '../activities/fleet.ts';
import { createGcActivities } from '../activities/gc.ts';
import type { RegistryActivities } from '../activities/images.ts';
import { createImportActivities } from '../activities/import.ts';
import { createRecoveryActivities } from '../activities/recovery.ts';
import { createIndexActivities } from '../activities/sandbox-index.ts';
import { createStorageActivities } from '../activities/storage.ts';
import { leaseMs } from '../domain/hosts/timing.ts';
import { NEEDS_HOST, SHARED_QUEUE } from '../domain/names.ts';
import { GarbageCollector } from '../fleet/gc/index.ts';
import { BuildLogs } from '../store/build-logs.ts';
import { Builds } from '../store/builds.ts';
import { Catalog } from '../store/catalog.ts';
import { SandboxRecords } from '../store/sandbox-records.ts';
import { workflowBundle } from '../temporal/bundle.ts';
import type { TemporalEndpoint } from '../temporal/connection.ts';
import { startTemporalWorkers, type TemporalWorkers } from '../temporal/workers.ts';
import type { Services } from './services.ts';
import { pullAll } from './templates/importer.ts';
import { collectVolumes } from './volumes/garbage.ts';
import { startDeliveryWorker } from './webhooks/worker.ts';

const handBack = (): Promise<never> => Promise.reject(ApplicationFailure.nonRetryable('A host does this.', NEEDS_HOST));

/** Open workflows of earlier releases may have these scheduled on the shared task queue. */
const MOVED_TO_HOSTS: RegistryActivities = { inspectImage: handBack, resolveImage: handBack };

/** The activities that need no host, local ones too. */
function sharedActivities(services: Services): object {
  const { settings, client, store, secret, registry, fleet, indexer, placement, durable, metrics, logger } = services;
  // Unlike the routes' catalog, it shows each name as it is stored, with no fallback to an earlier version.
  const catalog = new Catalog(store);
  const builds = new Builds(store, secret);
  const { meter } = services.storage;
  const waitMs = settings.gcIntervalSeconds * 1000;
  const collector = new GarbageCollector({
    client,
    store,
    channel: fleet.channel,
    indexer,
    meter,
    retention: settings,
    waitMs,
    metrics,
    logger,
  });
  const activities = {
    ...MOVED_TO_HOSTS,
    ...createCatalogActivities(catalog),
    ...createIndexActivities(indexer),
    ...createBuildRecordActivities({ client, builds, logs: new BuildLogs(store), catalog, secret }),
    ...createImportActivities((...call) => pullAll(services, ...call)),
    ...createExportRecordActivities(services.exports.records, meter),
    ...createRecoveryActivities(new SandboxRecords(store), durable),
    ...createGcActivities(collector, (graceMs) => collectVolumes(services, graceMs)),
    ...createFleetActivities({ client, registry, placement, durable, leaseMs: leaseMs(settings.hostLostSeconds) }),
  };
  return { ...activities, ...createStorageActivities(meter, builds, activities) };
}

/** Polls the API servers' task queues, and so runs every workflow. */
export async function startWorkflowWorker(services: Services, endpoint: TemporalEndpoint): Promise<TemporalWorkers> {
  const { settings, registry, metrics, logger } = services;
  // Before any workflow chooses a host.
  await registry.reconcile();
  const bundle = await workflowBundle(settings.cacheDir);
  const options = { endpoint, identity: `api/${process.pid}@${hostname()}`, metrics, logger };
  const shared = await startTemporalWorkers(options, [
    {
      taskQueue: SHARED_QUEUE,
      workflowBundle: bundle,
      activities: sharedActivities(services),
      maxCachedWorkflows: 1_000,
      // After a restart, a workflow's next task waits this long for the API server that had it cached.
      stickyQueueScheduleToStartTimeout: '1s',
    },
  ]);
  const deliveries = startDeliveryWorker(services, options, bundle);
  const finished = Promise.race([shared.finished, deliveries.finished]);
  finished.catch(() => undefined);
  return { finished, stop: () => Promise.all([shared.stop(), deliveries.stop()]).then(() => undefined) };
}
