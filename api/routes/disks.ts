import { posix } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { Response } from 'express';
import { z } from 'zod';
import { restores } from '../../domain/compatibility.ts';
import { AenvError } from '../../domain/errors.ts';
import type { HostRecord } from '../../domain/hosts/host.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { Diff, Folder } from '../../domain/timeline/changes.ts';
import type { CallOptions } from '../../fleet/channel/index.ts';
import { formatBytes } from '../../util/format.ts';
import { shuffled } from '../../util/shuffled.ts';
import { parse } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import type { Recorded } from '../sandboxes/timeline.ts';
import type { Services } from '../services.ts';
import { paged, pageToken } from './paging.ts';

/** A host may first have to fetch the layers, and let a copy of the guest flush its cache. */
const INSPECTION_TIMEOUT_MS = 600_000;
const HOSTS_TRIED = 4;

const StepNumber = z
  .string()
  .regex(/^\d{1,9}$/, "must be a step's number, or 0 for the start")
  .transform(Number);
const AbsolutePath = z.string().regex(/^\/[^\0]{0,4095}$/, 'must be an absolute path');
const DiffQuery = z.object({
  path: AbsolutePath.default('/').describe('Only this path and what is below it. Links in it are not followed'),
  from: StepNumber.optional().describe('By default the start'),
  to: StepNumber.optional().describe('By default now, or the last checkpoint of a sandbox that has ended'),
  text: z.stringbool('must be true or false').default(false).describe('Adds both versions of each text file'),
});
const FileParams = z.object({ step: StepNumber });
const FileQuery = z.object({ path: AbsolutePath });
const FolderQuery = FileQuery.extend({
  step: StepNumber.optional().describe('By default now, or the last checkpoint of a sandbox that has ended'),
  nextToken: pageToken(/^\d{1,9}$/)
    .transform(Number)
    .optional(),
});

const SENDS_FILE = {
  query: FileQuery,
  answer: z.string().meta({ format: 'binary' }).optional(),
  answerType: 'application/octet-stream',
};

function whileWanted(res: Response): CallOptions {
  const closed = new AbortController();
  res.once('close', () => closed.abort());
  return { signal: closed.signal, timeoutMs: INSPECTION_TIMEOUT_MS };
}

/** The routes that look into a sandbox's disk, now or at a step. None of them wakes it. */
export function diskRoutes({ durable, fleet, timeline }: Services): Route[] {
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

  const stateAt = (sandbox: Recorded, step: number | undefined): Promise<SnapshotRef | undefined> =>
    step === undefined ? latestOf(sandbox) : snapshotAt(sandbox, step);

  async function sendFile(res: Response, id: string, step: number | undefined, path: string): Promise<undefined> {
    const [options, sandbox] = [whileWanted(res), await timeline.get(id)];
    const snapshot = await stateAt(sandbox, step);
    const host = await hostFor(sandbox, snapshot);
    const request = { id, snapshotId: snapshot?.id, path };
    const { size, hex } = await fleet.channel.call(host, 'readFile', { ...request, offset: 0 }, options);
    // Each further part would be of a later moment.
    if (!snapshot && size > hex.length / 2) {
      const remedy = 'pause the sandbox, or download the file with an SDK or `aenv download`';
      throw new AenvError(
        'conflict',
        `Of a running sandbox, this reads up to ${formatBytes(hex.length / 2)}; ${remedy}.`,
      );
    }
    async function* content(): AsyncGenerator<Buffer> {
      for (let part = hex, offset = 0; part !== '';) {
        yield Buffer.from(part, 'hex');
        offset += part.length / 2;
        part = offset < size ? (await fleet.channel.call(host, 'readFile', { ...request, offset }, options)).hex : '';
      }
    }
    // A guest wrote it, so no browser may take it for a page.
    res.type('application/octet-stream').set({ 'content-length': size, 'x-content-type-options': 'nosniff' });
    await pipeline(content(), res).catch(() => res.destroy());
    return undefined;
  }

  return [
    route(
      'GET /sandboxes/{id}/diff',
      { summary: 'List the files that differ between two steps', query: DiffQuery, answer: Diff },
      async ({ params: { id }, query, res }) => {
        const [options, sandbox] = [whileWanted(res), await timeline.get(id)];
        const from = await snapshotAt(sandbox, query.from ?? 0);
        const to = await stateAt(sandbox, query.to);
        const request = { id, from: from.id, to: to?.id, path: posix.normalize(query.path), text: query.text };
        return fleet.channel.call(await hostFor(sandbox, to), 'diff', request, options);
      },
    ),

    route(
      'GET /sandboxes/{id}/steps/{step}/files',
      { summary: 'Read a file as it was at the end of a step', params: FileParams, ...SENDS_FILE },
      ({ params, query, res }) => sendFile(res, params.id, parse(FileParams, params).step, query.path),
    ),

    route(
      'GET /sandboxes/{id}/files',
      { summary: 'Read a file as it is now, or as it was at the last checkpoint', ...SENDS_FILE },
      ({ params, query, res }) => sendFile(res, params.id, undefined, query.path),
    ),

    route(
      'GET /sandboxes/{id}/files/list',
      { summary: 'List a directory', query: FolderQuery, answer: Folder, paged: true },
      async ({ params: { id }, query: { path, step, nextToken: offset = 0 }, res }) => {
        const [options, sandbox] = [whileWanted(res), await timeline.get(id)];
        const snapshot = await stateAt(sandbox, step);
        const request = { id, snapshotId: snapshot?.id, path, offset };
        const folder = await fleet.channel.call(await hostFor(sandbox, snapshot), 'listFolder', request, options);
        const next = offset + folder.entries.length;
        return paged(res, folder, next < folder.total ? String(next) : undefined);
      },
    ),
  ].flat();
}
