import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Client } from '@temporalio/client';
import type { Registry } from 'prom-client';
import { createBaseActivities } from '../activities/base.ts';
import { guarded } from '../activities/define.ts';
import { createHookActivities } from '../activities/hooks.ts';
import { createMachineActivities } from '../activities/machines.ts';
import { createPersistActivities } from '../activities/persist.ts';
import { createPresenceActivities } from '../activities/presence.ts';
import { ANY_HOST_QUEUE, hostQueue } from '../domain/names.ts';
import { channelKey } from '../fleet/channel/tls.ts';
import { DurableSnapshots } from '../fleet/durable-snapshots.ts';
import { scheduleGc } from '../fleet/gc/schedule.ts';
import { type HostOptions, openHost } from '../host/index.ts';
import { Catalog } from '../store/catalog.ts';
import type { TemporalEndpoint } from '../temporal/connection.ts';
import { startTemporalWorkers } from '../temporal/workers.ts';
import type { Cleanup } from '../util/cleanup.ts';
import { AutoscalerGuard } from './autoscaler.ts';
import { ensureBaseTemplate } from './base-template.ts';
import { buildActivities } from './builds.ts';
import { DiskReclaimer } from './disk-reclaimer.ts';
import { Drain } from './drain.ts';
import { FailedUploads } from './failed-uploads.ts';
import { Membership } from './membership.ts';
import { MemoryReclaimer } from './memory-reclaimer.ts';
import { addHostMetrics, phaseTimer } from './metrics.ts';
import { OrphanReclaimer } from './orphans.ts';
import { PersistRetries } from './persist-retries.ts';
import { rpcServer } from './rpc.ts';
import { rpcHandlers } from './rpc-handlers.ts';
import { Sampler } from './sampler.ts';
import { listen, type ListenOptions } from './server.ts';
import { serveHost } from './traffic/index.ts';
import { WorkflowClient } from './workflow-client.ts';

/** Half of the time that `deploy/kubernetes` gives a pod to stop. The rest is for saving what has not moved. */
const MOVING_MS = 300_000;
const CHECK_MS = 250;

export interface WorkerOptions extends HostOptions, ListenOptions {
  endpoint: TemporalEndpoint;
  client: Client;
  metrics: Registry;
}

export interface RunningWorker {
  name: string;
  /** Resolves once sandboxes can be created here, and those that the last stop suspended run again. */
  prepare(): Promise<void>;
  /** For a stop that is to leave no machine running. */
  suspendAll(): Promise<void>;
  /** For a stop that the host may not survive: resolves once its sandboxes are elsewhere, or in the store. */
  evacuate(): Promise<void>;
  /** Rejects if the worker breaks down. */
  finished: Promise<unknown>;
}

/** Starts the host process's parts. `cleanup` gets what stops them, which leaves the machines running. */
export async function startWorker(options: WorkerOptions, cleanup: Cleanup): Promise<RunningWorker> {
  const { settings, toolchain, store, secret, endpoint, client, metrics, logger } = options;
  const host = await openHost({ ...options, timed: phaseTimer(metrics) }, cleanup);
  addHostMetrics(metrics, host, settings);
  const { name, admission, supervisor, blocks, snapshots } = host;
  const catalog = new Catalog(store);
  const durable = new DurableSnapshots(store, client);

  const { server, url } = await listen(name, options);
  cleanup.add(() => server.close().closeAllConnections());
  const lostAfterSeconds = settings.hostLostSeconds;
  const { maxSandboxes, memoryMiB } = admission.load();
  const record = {
    name,
    url,
    vmm: host.vmm,
    maxSandboxes,
    memoryMiB,
    volumesId: host.volumes?.folderId,
    hasHooks: host.hooks && true,
  };
  const membership = new Membership({ record, lostAfterSeconds, client, store, supervisor, admission, logger });
  const workflows = new WorkflowClient({ client, supervisor, logger });
  const drain = new Drain({ host, workflows, durable, logger });
  const reclaimer = new MemoryReclaimer({ host, workflows, idleSeconds: settings.idleSeconds, logger });
  const diskReclaimer = new DiskReclaimer({ home: settings.home, host, client, logger });
  const retries = new PersistRetries({ host: name, snapshots, durable, store, logger });
  const orphans = new OrphanReclaimer({ client, supervisor, logger });
  const sampler = new Sampler(supervisor, host.recorder, logger);
  const failedUploads = new FailedUploads();
  const handlers = rpcHandlers({
    host,
    membership,
    drain,
    orphans,
    sampler,
    secret,
    failedUploads,
    home: settings.home,
  });
  const traffic = await serveHost(
    server,
    {
      supervisor,
      membership,
      threads: settings.trafficThreads,
      directory: join(settings.home, 'host'),
      key: channelKey(secret, name),
      tls: options.tls,
      rpc: rpcServer(handlers, logger),
      logger,
    },
    cleanup,
  );

  const builds = buildActivities(options, host, cleanup);
  const hostActivities = {
    ...createMachineActivities(supervisor),
    ...createHookActivities(host.hooks),
    ...builds.host,
    ...createPersistActivities(host, settings.persistAttempts, failedUploads),
    ...createBaseActivities({ base: toolchain.base, blocks, snapshots }, supervisor),
  };
  const activities = {
    ...guarded(
      hostActivities,
      () => membership.require(),
      (work) => drain.track(work),
    ),
    ...createPresenceActivities(lostAfterSeconds),
  };
  const workers = await startTemporalWorkers({ endpoint, identity: `host/${name}`, metrics, logger }, [
    { taskQueue: hostQueue(name), activities },
    { taskQueue: ANY_HOST_QUEUE, activities: builds.anyHost, maxConcurrentActivityTaskPolls: 2 },
  ]);
  cleanup.add(() => workers.stop());
  const stopping = new AbortController();
  cleanup.add(async () => {
    drain.stop();
    stopping.abort();
    await supervisor.stopStarting();
    workflows.stop();
    membership.stop();
  });

  const localSnapshots = async (): Promise<number> => (await snapshots.notDurable()).length;
  const isBusy = async (): Promise<boolean> =>
    admission.load().sandboxCount > 0 || drain.hasActivities || (await localSnapshots()) > 0;
  const { kubernetesNode: node } = settings;
  if (node) void new AutoscalerGuard({ node, env: process.env, isBusy, logger }).watch(stopping.signal);

  async function suspendAll(): Promise<void> {
    await supervisor.stopStarting();
    const running = supervisor.running().length;
    if (running > 0) logger.info(`Pausing ${running} sandboxes; the next start resumes them.`);
    const left = await workflows.suspendAll();
    if (left === 0) return;
    throw new Error(`${left} sandboxes could not be paused; they keep running, and the next start adopts them`);
  }

  return {
    name,
    finished: Promise.all([workers.finished, traffic.finished]),
    async prepare() {
      await membership.join();
      workflows.watch();
      drain.watch();
      for (const watcher of [orphans, retries, reclaimer, diskReclaimer, sampler]) void watcher.watch(stopping.signal);
      await membership.register();
      await scheduleGc(client, settings, logger);
      if (!admission.draining)
        await ensureBaseTemplate({
          client,
          catalog,
          host,
          store,
          durable,
          toolchain,
          kernelArguments: settings.kernelArguments,
          logger,
        });
      await workflows.reportMissing(name);
      await workflows.wakeAll();
    },
    suspendAll,
    async evacuate() {
      logger.info('Draining before the stop.');
      admission.retire();
      const deadline = Date.now() + MOVING_MS;
      const isMoving = async (): Promise<boolean> => drain.progress(await localSnapshots())?.waitingFor !== undefined;
      // A sandbox that cannot move can be saved. A build cannot.
      const isWorthWaiting = (): boolean => !drain.isHeldUp || supervisor.running().some(({ isBuild }) => isBuild);
      while ((await isMoving()) && isWorthWaiting() && Date.now() < deadline) await sleep(CHECK_MS);
      try {
        await suspendAll();
      } finally {
        while ((await localSnapshots()) > 0) await sleep(CHECK_MS);
      }
    },
  };
}
