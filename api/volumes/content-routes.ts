// E2B's routes for a volume's files. They need a host, and neither Temporal nor the database.
import { finished, pipeline } from 'node:stream/promises';
import type { Response } from 'express';
import { z } from 'zod';
import { Attributes, MAX_MODE, MAX_OWNER } from '../../domain/volume-requests.ts';
import { VolumeEntry } from '../../domain/volumes.ts';
import type { RpcMethod, RpcRequest, RpcResponse } from '../../fleet/rpc.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

const MAX_PATH_BYTES = 4_095;
const MAX_DEPTH = 10;
const LISTINGS_AT_ONCE = 4;
const BYTES = 'application/octet-stream';

/** A guest chose these bytes, so a browser must never take them for a page or a script of this origin. */
const INERT = {
  'Content-Type': BYTES,
  'Content-Disposition': 'attachment',
  'Content-Security-Policy': "sandbox; default-src 'none'",
  'X-Content-Type-Options': 'nosniff',
  'Cache-Control': 'no-store',
};

/** Coercion alone would read an empty `uid` as root. */
const decimal = (min: number, max: number): z.ZodType<number> =>
  z.preprocess(
    (text) => (typeof text === 'string' && /^\d+$/.test(text) ? Number(text) : text),
    z.int().min(min).max(max),
  );

const PathQuery = z.object({
  path: z
    .string()
    .min(1)
    .refine((path) => Buffer.byteLength(path) <= MAX_PATH_BYTES, `must be at most ${MAX_PATH_BYTES} bytes`)
    .refine((path) => !path.includes('\0'), 'must not hold a NUL')
    .describe("From the volume's root"),
});

const ListQuery = PathQuery.extend({ depth: decimal(1, MAX_DEPTH).optional().describe('By default 1') });

const CreationQuery = PathQuery.extend({
  uid: decimal(0, MAX_OWNER).optional(),
  gid: decimal(0, MAX_OWNER).optional(),
  mode: decimal(0, MAX_MODE).optional().describe('In decimal'),
  force: z.stringbool('must be true or false').optional().describe('Adds parents, and replaces a file'),
});

const UploadHeaders = z.object({
  'content-encoding': z.literal('identity', 'must be left out; send the bytes as they are').optional(),
});

/** Aborts if the client leaves before it has its answer. */
function whileAwaited(res: Response): AbortSignal {
  if (res.closed) return AbortSignal.abort();
  const left = new AbortController();
  res.once('close', () => res.writableFinished || left.abort());
  return left.signal;
}

export function volumeContentRoutes({ volumes, fleet }: Services): Route[] {
  /** A large tree takes long to list or remove, so only the client limits the wait. */
  async function call<M extends RpcMethod>(
    res: Response,
    method: M,
    request: RpcRequest<M> & { id: string },
  ): Promise<RpcResponse<M>> {
    const host = await volumes.hosts.hostOf(request.id);
    return fleet.channel.call(host, method, request, { signal: whileAwaited(res), timeoutMs: Infinity });
  }

  const listings = new KeyedMutex();
  let listingCount = 0;

  /** A listing is in memory until its client has read it, so a team gets only a few at a time. */
  function turnToList(teamId: string, res: Response): Promise<void> {
    return new Promise((begin) => {
      void listings.run(`${teamId} ${listingCount++ % LISTINGS_AT_ONCE}`, async () => {
        begin();
        await finished(res).catch(() => undefined);
      });
    });
  }

  const common = { volumeToken: true, query: PathQuery } as const;
  const creating = { ...common, query: CreationQuery, status: 201, answer: VolumeEntry };

  return [
    route(
      'GET /volumecontent/{id}/path',
      { ...common, summary: 'Describe what is at a path in a volume', answer: VolumeEntry },
      ({ params: { id }, query }) => volumes.hosts.call(id, 'statInVolume', { id, ...query }),
    ),

    route(
      'PATCH /volumecontent/{id}/path',
      { ...common, summary: "Change a path's owner or mode", body: Attributes, answer: VolumeEntry },
      ({ params: { id }, query, body, res }) => call(res, 'changeInVolume', { id, ...query, ...body }),
    ),

    route(
      'DELETE /volumecontent/{id}/path',
      { ...common, summary: 'Delete a path, and all that is below it' },
      async ({ params: { id }, query, res }) => {
        await call(res, 'removeInVolume', { id, ...query });
      },
    ),

    route(
      'GET /volumecontent/{id}/dir',
      { ...common, summary: 'List a folder in a volume', query: ListQuery, answer: z.array(VolumeEntry) },
      async ({ params: { id }, query: { path, depth = 1 }, caller, res }) => {
        await turnToList(caller.team.id, res);
        return call(res, 'listInVolume', { id, path, depth });
      },
    ),

    route(
      'POST /volumecontent/{id}/dir',
      { ...creating, summary: 'Make a folder in a volume' },
      ({ params: { id }, query, res }) => call(res, 'makeFolderInVolume', { id, ...query }),
    ),

    route(
      'GET /volumecontent/{id}/file',
      { ...common, summary: 'Read a file in a volume', status: 200, gives: BYTES },
      async ({ params: { id }, query, req, res }) => {
        const host = await volumes.hosts.hostOf(id);
        const { size, content } = await fleet.channel.download(
          host,
          'readInVolume',
          { id, ...query },
          whileAwaited(res),
        );
        res.writeHead(200, { ...INERT, 'Content-Length': size });
        if (req.method === 'HEAD') res.end(() => content.destroy());
        // The client sees a break as a body that is short of its length.
        else await pipeline(content, res).catch(() => undefined);
      },
    ),

    route(
      'PUT /volumecontent/{id}/file',
      { ...creating, summary: 'Write a file in a volume, whole or not at all', headers: UploadHeaders, streams: BYTES },
      async ({ params: { id }, query, req, res }) => {
        const host = await volumes.hosts.hostOf(id);
        // A client that is refused early does not read the answer until it has sent all.
        return fleet.channel
          .upload(host, 'writeInVolume', { id, ...query }, req, whileAwaited(res))
          .finally(() => req.resume());
      },
    ),
  ].flat();
}
