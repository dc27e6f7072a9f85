import { posix } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { Response } from 'express';
import { z } from 'zod';
import { restores } from '../../domain/compatibility.ts';
import { AenvError } from '../../domain/errors.ts';
import type { HostRecord } from '../../domain/hosts/host.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { Diff } from '../../domain/timeline/changes.ts';
import { checkpointName } from '../../domain/timeline/checkpoints.ts';
import { type Step, StepView } from '../../domain/timeline/steps.ts';
import type { CallOptions } from '../../fleet/channel/index.ts';
import { shuffled } from '../../fleet/placement.ts';
import { retentionDays } from '../../temporal/namespace.ts';
import { parse } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Recorded } from '../sandboxes/timeline.ts';
import type { Services } from '../services.ts';
import { paged, Paging } from './paging.ts';
import { RunRecord } from './sandbox-views.ts';

/** A host may first have to fetch the layers, and let a copy of the guest flush its cache. */
const INSPECTION_TIMEOUT_MS = 600_000;
const HOSTS_TRIED = 4;
const DAY_MS = 86_400_000;

const StepNumber = z
  .string()
  .regex(/^\d{1,9}$/, "must be a step's number, or 0 for the start")
  .transform(Number);
const StepsQuery = Paging.extend({
  nextToken: z
    .string()
    .regex(/^[1-9]\d{0,8}$/, 'must come from the X-Next-Token of an earlier page')
    .transform(Number)
    .optional()
    .describe("The number of the page's first step"),
});
const AbsolutePath = z.string().regex(/^\/[^\0]{0,4095}$/, 'must be an absolute path');
const DiffQuery = z.object({
  path: AbsolutePath.default('/').describe('Only this path and what is below it. Links in it are not followed'),
  from: StepNumber.optional().describe('By default the start'),
  to: StepNumber.optional().describe('By default now, or the last checkpoint of a sandbox that has ended'),
  text: z.stringbool('must be true or false').default(false).describe('Adds both versions of each text file'),
});
const FileParams = z.object({ step: StepNumber });
const FileQuery = z.object({ path: AbsolutePath });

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

function whileWanted(res: Response): CallOptions {
  const closed = new AbortController();
  res.once('close', () => closed.abort());
  return { signal: closed.signal, timeoutMs: INSPECTION_TIMEOUT_MS };
}

/** The routes that show what a sandbox did, and what that changed. */
export function timelineRoutes({ client, durable, fleet, timeline, views }: Services): Route[] {
  /** A sandbox without checkpoints has only its start, and that only until its end. */
  async function snapshotAt(sandbox: Recorded, step: number): Promise<SnapshotRef> {
    const { facts, status } = sandbox;
    if (step > 0 || facts.checkpoints || status.state === 'ended') return timeline.checkpoint(sandbox, step);
    if (facts.origin) return facts.origin;
    if (!status.snapshot.id.startsWith(facts.id)) return status.snapshot;
    throw new AenvError(
      'conflict',
      `Sandbox ${facts.id} is from release 0.1.0, which did not keep what it started from.`,
    );
  }

  /** Undefined while it has a machine. */
  async function latestOf(sandbox: Recorded): Promise<SnapshotRef | undefined> {
    const { state, snapshot } = sandbox.status;
    if (state === 'ended') return timeline.checkpoint(sandbox, 'newest');
    return state === 'running' ? undefined : snapshot;
  }

  async function isHealthy(host: HostRecord): Promise<boolean> {
    const health = await fleet.tryCall(host, 'health', {});
    return health !== undefined && health.problem === undefined;
  }

  /** The sandbox's own host has most of its layers, and may be the only one that has them all. */
  async function hostFor(sandbox: Recorded, snapshot: SnapshotRef | undefined): Promise<HostRecord> {
    const own = await fleet.find(sandbox.status.host);
    if (own && (!snapshot || (await isHealthy(own)))) return own;
    const manifest = snapshot && (await durable.manifestOf(snapshot.id));
    const able = (await fleet.live()).filter(
      (host) => manifest && host.name !== own?.name && restores(host.vmm, manifest.memory?.vmm),
    );
    for (const host of shuffled(able).slice(0, HOSTS_TRIED)) if (await isHealthy(host)) return host;
    throw new AenvError('unavailable', `No healthy host can read sandbox ${sandbox.facts.id}; see \`aenv node ls\`.`);
  }

  return [
    route(
      'GET /sandboxes/{id}/steps',
      {
        summary: "List a sandbox's steps, the oldest first, also after its end",
        query: StepsQuery,
        answer: z.object({ steps: z.array(StepView) }),
        paged: true,
      },
      async ({ params, query: { limit, nextToken: first = 1 }, res }) => {
        const sandbox = await timeline.get(params.id);
        const record = await timeline.recordOf(sandbox);
        const next = first + limit;
        const steps = (await timeline.steps(sandbox, record, first, next - 1)).map((step) => viewOf(sandbox, step));
        return paged(res, { steps }, next <= record.stepCount ? String(next) : undefined);
      },
    ),

    route(
      'GET /sandboxes/{id}/diff',
      { summary: 'List the files that differ between two steps', query: DiffQuery, answer: Diff },
      async ({ params: { id }, query, res }) => {
        const [options, sandbox] = [whileWanted(res), await timeline.get(id)];
        const from = await snapshotAt(sandbox, query.from ?? 0);
        const to = await (query.to === undefined ? latestOf(sandbox) : snapshotAt(sandbox, query.to));
        const request = { id, from: from.id, to: to?.id, path: posix.normalize(query.path), text: query.text };
        return fleet.channel.call(await hostFor(sandbox, to), 'diff', request, options);
      },
    ),

    route(
      'GET /sandboxes/{id}/steps/{step}/files',
      {
        summary: 'Read a file as it was at the end of a step',
        params: FileParams,
        query: FileQuery,
        answer: z.string().meta({ format: 'binary' }).optional(),
        answerType: 'application/octet-stream',
      },
      async ({ params, query: { path }, res }) => {
        const [options, sandbox] = [whileWanted(res), await timeline.get(params.id)];
        const snapshot = await snapshotAt(sandbox, parse(FileParams, params).step);
        const host = await hostFor(sandbox, snapshot);
        const request = { id: params.id, snapshotId: snapshot.id, path };
        const { size, hex } = await fleet.channel.call(host, 'readFile', { ...request, offset: 0 }, options);
        async function* content(): AsyncGenerator<Buffer> {
          for (let part = hex, offset = 0; part !== '';) {
            yield Buffer.from(part, 'hex');
            offset += part.length / 2;
            part =
              offset < size ? (await fleet.channel.call(host, 'readFile', { ...request, offset }, options)).hex : '';
          }
        }
        // A guest wrote it, so no browser may take it for a page.
        res.type('application/octet-stream').set({ 'content-length': size, 'x-content-type-options': 'nosniff' });
        await pipeline(content(), res).catch(() => res.destroy());
        return undefined;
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
