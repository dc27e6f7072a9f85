import { z } from 'zod';
import { checkpointName } from '../../domain/timeline/checkpoints.ts';
import { type Step, StepView } from '../../domain/timeline/steps.ts';
import { retentionDays } from '../../temporal/namespace.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Recorded } from '../sandboxes/timeline.ts';
import type { Services } from '../services.ts';
import { paged, pageToken, Paging } from './paging.ts';
import { RunRecord } from './sandbox-views.ts';

const DAY_MS = 86_400_000;

const StepsQuery = Paging.extend({
  nextToken: pageToken(/^[1-9]\d{0,8}$/)
    .transform(Number)
    .optional()
    .describe("The number of the page's first step"),
  order: z.enum(['asc', 'desc']).default('asc'),
  failed: z.stringbool('must be true or false').default(false).describe('Only the steps that failed'),
});

function viewOf({ facts, hasCheckpoints }: Recorded, step: Step): StepView {
  const { number, kind, startedAt, endedAt, paths = [], error, stdout, stderr } = step;
  const named = (at: number | undefined): string | null =>
    hasCheckpoints && at !== undefined ? checkpointName(facts.id, at) : null;
  return {
    number,
    kind,
    startedAt: new Date(startedAt).toISOString(),
    durationMs: endedAt === undefined ? null : endedAt - startedAt,
    command: step.command ?? null,
    path: paths[0] ?? null,
    paths: paths.length > 1 ? paths : undefined,
    user: step.user ?? null,
    exitCode: step.exitCode ?? null,
    cause: step.cause ?? null,
    error,
    checkpoint: named(step.checkpoint === undefined ? undefined : number),
    checkpointBefore: named(step.before),
    stdout,
    stderr,
  };
}

/** The routes that show what a sandbox did. */
export function timelineRoutes({ client, timeline, views }: Services): Route[] {
  return [
    route(
      'GET /sandboxes/{id}/steps',
      {
        summary: "List a sandbox's steps, by default the oldest first, also after its end",
        query: StepsQuery,
        answer: z.object({ steps: z.array(StepView) }),
        paged: true,
      },
      async ({ params, query: { limit, nextToken, order, failed }, res }) => {
        const sandbox = await timeline.get(params.id);
        const record = await timeline.recordOf(sandbox);
        const { stepCount } = record;
        const way = order === 'asc' ? 1 : -1;
        const from = order === 'asc' ? (nextToken ?? 1) : Math.min(nextToken ?? Infinity, stepCount);
        // One more shows where the next page begins.
        const found = failed
          ? await timeline.failures(sandbox, record, { from, way, count: limit + 1 })
          : order === 'asc'
            ? await timeline.steps(sandbox, record, from, from + limit)
            : (await timeline.steps(sandbox, record, Math.max(1, from - limit), from)).toReversed();
        const steps = found.slice(0, limit).map((step) => viewOf(sandbox, step));
        return paged(res, { steps }, found[limit]?.number.toString());
      },
    ),

    route(
      'GET /unstable/sandboxes/{id}/record',
      { summary: 'Describe a sandbox, also after its end', answer: RunRecord },
      async ({ params: { id } }) => {
        const sandbox = await timeline.find(id);
        if (!sandbox) throw sandboxNotFound(id);
        const eventsUntil = sandbox.endedAt + (await retentionDays(client)) * DAY_MS;
        return {
          ...views.run(sandbox),
          retentionExpired: !sandbox.hasRecord,
          eventsRetentionExpired: eventsUntil < Date.now(),
        };
      },
    ),
  ].flat();
}
