import type { ClusterSecret } from '../../domain/secrets.ts';
import type { BuildCache } from '../../store/build-cache.ts';
import type { Builds } from '../../store/builds.ts';
import type { CacheMounts } from '../../store/cache-mounts.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import type { Pullers } from '../../store/pullers.ts';
import type { Uploads } from '../../store/uploads.ts';
import type { LayerLimits, RegistryClient } from '../images/index.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { Supervisor } from '../sandboxes/supervisor.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import type { Persister } from '../snapshots/persister.ts';
import type { LogWriters } from './log.ts';

/** What the parts of a build work with. */
export interface BuildTools {
  store: ObjectStore;
  builds: Builds;
  cache: BuildCache;
  uploads: Uploads;
  cacheMounts: CacheMounts;
  logs: LogWriters;
  secret: ClusterSecret;
  registry: RegistryClient;
  pullers: Pullers;
  blocks: Blocks;
  snapshots: LocalSnapshots;
  persister: Persister;
  supervisor: Supervisor;
  /** The path of `aenv-convert`. */
  program: string;
  limits: Partial<LayerLimits>;
  /** Identifies the kernel, agent, VMM and CPU, which a snapshot's memory depends on. */
  platform: string;
  /** Aborts when the host stops. */
  stopping: AbortSignal;
}
