import { z } from 'zod';
import { listFailedUploads } from '../../db/failed-uploads.ts';
import { FailedSnapshot } from '../../domain/durability.ts';
import { SnapshotId } from '../../domain/names.ts';
import { HostStats, SandboxStats, StatsRange } from '../../domain/stats.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { listedTeam } from './list-filter.ts';
import { NodesQuery, pageOfHosts } from './nodes.ts';
import { paged, Paging } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';

const Range = z.object({ range: StatsRange.default('1h') });
const Scope = ListQuery.pick({ allTeams: true });
const HostsQuery = Range.extend({ ...NodesQuery.shape, limit: Paging.shape.limit });
const FailuresQuery = Scope.extend({ limit: Paging.shape.limit, nextToken: SnapshotId.optional() });

/** How the fleet is doing. These routes read what API servers have sampled, and ask no host. */
export const statsRoutes = ({ database, fleet, stats }: Services): Route[] =>
  [
    route(
      'GET /stats',
      {
        summary: "Count the team's sandboxes by state, and give their starts and ends over time",
        query: Range.extend(Scope.shape),
        answer: SandboxStats,
      },
      ({ query, caller }) => stats.ofSandboxes(listedTeam(caller, query), query.range),
    ),

    route(
      'GET /admin/stats',
      {
        summary: "Give the upload backlog, and each host's memory and disk, over time",
        admin: 'fleet',
        query: HostsQuery,
        answer: HostStats,
        paged: true,
      },
      async ({ query, res }) => {
        const names = pageOfHosts(res, await fleet.live(), query).map(({ name }) => name);
        return stats.ofHosts(names, query.range);
      },
    ),

    route(
      'GET /failed-snapshots',
      {
        summary: 'List the snapshots and pauses whose uploads have failed',
        query: FailuresQuery,
        answer: z.array(FailedSnapshot),
        paged: true,
      },
      async ({ query, caller, res }) => {
        const { limit, nextToken: from } = query;
        const rows = await listFailedUploads(database, { teamId: listedTeam(caller, query), from, limit: limit + 1 });
        const page = rows.slice(0, limit).map((row) => ({
          snapshotID: row.snapshot_id,
          sandboxID: row.sandbox_id ?? undefined,
          teamID: row.team_id ?? undefined,
          node: row.host,
          error: row.error,
          failedAt: new Date(row.failed_at).toISOString(),
        }));
        return paged(res, page, rows[limit]?.snapshot_id);
      },
    ),
  ].flat();
