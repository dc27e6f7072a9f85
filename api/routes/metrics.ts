import { z } from 'zod';
import { isId } from '../../domain/names.ts';
import { Metric, TimeWindow, within } from '../../domain/telemetry.ts';
import { gather } from '../../fleet/gather.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { CommaList, MAX_PAGE } from './paging.ts';

const SamplesQuery = TimeWindow.extend({
  fresh: z.stringbool('must be true or false').default(true).describe('False takes no new sample of an idle guest'),
});
const LatestQuery = z.object({
  sandbox_ids: CommaList.pipe(z.array(z.string().max(64)).max(MAX_PAGE)).describe(
    `Up to ${MAX_PAGE}, with commas between`,
  ),
});

export const metricRoutes = ({ fleet, index, timeline }: Services): Route[] =>
  [
    route(
      'GET /sandboxes/{id}/metrics',
      {
        summary: "Give a sandbox's samples, the oldest first, also after its end",
        query: SamplesQuery,
        answer: z.array(Metric),
      },
      async ({ params: { id }, query }) => {
        const { metrics } = await timeline.recordOf(await timeline.get(id), { sample: query.fresh });
        return metrics.filter(within(query)).sort((a, b) => a.timestampUnix - b.timestampUnix);
      },
    ),

    route(
      'GET /sandboxes/metrics',
      {
        summary: 'Give the latest sample of each of these sandboxes that has a machine',
        query: LatestQuery,
        answer: z.object({ sandboxes: z.record(z.string(), Metric) }),
      },
      async ({ query, caller }) => {
        const running = await index.runningAmong(caller.team.id, query.sandbox_ids.filter(isId));
        const [ids, names] = [running.map(({ id }) => id), new Set(running.map(({ host }) => host))];
        const hosts = (await fleet.live()).filter(({ name }) => names.has(name));
        const latest = await gather(fleet, hosts, 'latestMetrics', { ids });
        return { sandboxes: Object.fromEntries(latest.map(({ id, metric }) => [id, metric])) };
      },
    ),
  ].flat();
