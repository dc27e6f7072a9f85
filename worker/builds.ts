import { setMaxListeners } from 'node:events';
import { join } from 'node:path';
import { createBuildStepActivities } from '../activities/build-steps.ts';
import { longWork } from '../activities/build-work.ts';
import { createExportActivities } from '../activities/exports.ts';
import { createImageActivities, createRegistryActivities } from '../activities/images.ts';
import { derivedId } from '../domain/ids.ts';
import { Builder } from '../host/builds/builder.ts';
import { Images } from '../host/builds/images.ts';
import { LogWriters } from '../host/builds/log.ts';
import type { BuildTools } from '../host/builds/tools.ts';
import { Exporter } from '../host/exports/exporter.ts';
import type { Host, HostOptions } from '../host/index.ts';
import { BuildCache } from '../store/build-cache.ts';
import { BuildLogs } from '../store/build-logs.ts';
import { Builds } from '../store/builds.ts';
import { CacheMounts } from '../store/cache-mounts.ts';
import { Exports } from '../store/exports.ts';
import { Pullers } from '../store/pullers.ts';
import { Uploads } from '../store/uploads.ts';
import type { Cleanup } from '../util/cleanup.ts';

/** The activities of pulls, builds and exports: those that any host can run, and those of this host. */
export function buildActivities(
  { settings, toolchain, store, secret, logger }: HostOptions,
  { registry, blocks, snapshots, persister, supervisor, inspector, vmm }: Host,
  cleanup: Cleanup,
): { anyHost: object; host: object } {
  const stop = new AbortController();
  setMaxListeners(0, stop.signal);
  cleanup.add(() => stop.abort());
  const builds = new Builds(store, secret);
  const logs = new BuildLogs(store);
  const tools: BuildTools = {
    store,
    builds,
    cache: new BuildCache(store),
    uploads: new Uploads(store),
    cacheMounts: new CacheMounts(store),
    logs: new LogWriters(logs, logger),
    secret,
    registry,
    pullers: new Pullers(store),
    blocks,
    snapshots,
    persister,
    supervisor,
    program: join(toolchain.nativeDir, 'aenv-convert'),
    limits: settings.maxLayerBytes === undefined ? {} : { maxBytes: settings.maxLayerBytes },
    platform: derivedId(toolchain.kernel, toolchain.initramfs, vmm.name, vmm.version, vmm.cpu),
    stopping: stop.signal,
  };
  const long = longWork(stop.signal);
  const images = new Images(tools);
  const scratchDirectory = join(settings.home, 'host/scratch');
  const exporter = new Exporter({ ...tools, records: new Exports(store), inspector, scratchDirectory, logger });
  return {
    anyHost: createRegistryActivities(images, long),
    host: {
      ...createImageActivities(images, long),
      ...createBuildStepActivities(new Builder(tools), long),
      ...createExportActivities(exporter),
    },
  };
}
