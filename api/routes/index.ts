import { exportRoutes } from '../exports/routes.ts';
import { withOpenApi } from '../http/openapi.ts';
import type { Route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { buildRoutes } from '../templates/build-routes.ts';
import { importRoutes } from '../templates/import-routes.ts';
import { templateRoutes } from '../templates/routes.ts';
import { tagRoutes } from '../templates/tags.ts';
import { uploadRoutes } from '../templates/uploads.ts';
import { versionRoutes } from '../templates/versions.ts';
import { volumeContentRoutes } from '../volumes/content-routes.ts';
import { volumeRoutes } from '../volumes/routes.ts';
import { webhookRoutes } from '../webhooks/routes.ts';
import { adminTeamRoutes } from './admin-teams.ts';
import { bulkRoutes } from './bulk.ts';
import { createRoutes } from './create.ts';
import { diskRoutes } from './disks.ts';
import { extensionRoutes } from './extension.ts';
import { feedRoutes } from './feed.ts';
import { forkRoutes } from './fork.ts';
import { healthRoutes } from './health.ts';
import { keyRoutes } from './keys.ts';
import { lifecycleRoutes } from './lifecycle.ts';
import { logRoutes } from './logs.ts';
import { metricRoutes } from './metrics.ts';
import { networkRoutes } from './network.ts';
import { nodeRoutes } from './nodes.ts';
import { portRoutes } from './ports.ts';
import { queryRoutes } from './queries.ts';
import { secretRoutes } from './secrets.ts';
import { snapshotRoutes } from './snapshots.ts';
import { statsRoutes } from './stats.ts';
import { teamRoutes } from './teams.ts';
import { timelineRoutes } from './timeline.ts';
import { treeRoutes } from './tree.ts';
import { usageRoutes } from './usage.ts';

/** A route that is declared with `route` in one of these is both served and published. */
const GROUPS = [
  createRoutes,
  forkRoutes,
  queryRoutes,
  lifecycleRoutes,
  networkRoutes,
  extensionRoutes,
  secretRoutes,
  metricRoutes,
  logRoutes,
  timelineRoutes,
  diskRoutes,
  treeRoutes,
  portRoutes,
  bulkRoutes,
  statsRoutes,
  snapshotRoutes,
  templateRoutes,
  tagRoutes,
  versionRoutes,
  buildRoutes,
  importRoutes,
  exportRoutes,
  uploadRoutes,
  volumeRoutes,
  volumeContentRoutes,
  teamRoutes,
  adminTeamRoutes,
  usageRoutes,
  feedRoutes,
  webhookRoutes,
  nodeRoutes,
  keyRoutes,
  healthRoutes,
];

export const allRoutes = (services: Services): Route[] => withOpenApi(GROUPS.flatMap((group) => group(services)));
