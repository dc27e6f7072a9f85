import { z } from 'zod';
import { checkpointName } from '../../domain/timeline/checkpoints.ts';
import { hasFailed, type Step, StepView } from '../../domain/timeline/steps.ts';
import { retentionDays } from '../../temporal/namespace.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Recorded } from '../sandboxes/timeline.ts';
import type { Services } from '../services.ts';
import { paged, Paging } from './paging.ts';
import { RunRecord } from './sandbox-views.ts';

const DAY_MS = 86_400_000;
/** A page of failed steps is taken from so many steps. */
const SEARCHED_STEPS = 1_000;

const StepsQuery = Paging.extend({
  nextToken: z
    .string()
    .regex(/^[1-9]\d{0,8}$/, 'must come from the X-Next-Token of an earlier page')
    .transform(Number)
    .optional()
    .describe("The number of the page's first step"),
  order: z.enum(['asc', 'desc']).default('asc'),
  failed: z
    .stringbool('must be true or false')
    .default(false)
    .describe(`Only failed steps, from up to ${SEARCHED_STEPS}. So a page may be empty, and not the last`),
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
        const [way, first] = order === 'asc' ? [1, nextToken ?? 1] : [-1, Math.min(nextToken ?? Infinity, stepCount)];
        const last = Math.max(1, first + way * ((failed ? SEARCHED_STEPS : limit) - 1));
        const read = await timeline.steps(sandbox, record, Math.max(1, Math.min(first, last)), Math.max(first, last));
        const found = (order === 'asc' ? read : read.toReversed())
          .map((step) => viewOf(sandbox, step))
          .filter((step) => !failed || hasFailed(step));
        const next = found[limit]?.number ?? last + way;
        return paged(res, { steps: found.slice(0, limit) }, next >= 1 && next <= stepCount ? String(next) : undefined);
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
