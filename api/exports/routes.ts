import { pipeline } from 'node:stream/promises';
import type { Request, Response } from 'express';
import { z } from 'zod';
import { RegistryLogin } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { expiryOf, ExportView, SnapshotSource, type StoredArchive } from '../../domain/exports.ts';
import { formatImageReference, parseImageReference } from '../../domain/images/reference.ts';
import type { Origin, SnapshotRef } from '../../domain/manifest.ts';
import { owns } from '../../domain/teams.ts';
import type { WatchedExport } from '../../fleet/exports.ts';
import { keys } from '../../store/keys.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { resolveSnapshot, tellFallback } from '../templates/find.ts';

const PART_BYTES = 4 << 20;
const MAX_LOGINS_BYTES = 64 << 10;

const ExportBody = z.object({
  snapshotID: z.string().min(1).max(512).describe('A snapshot, a template or a checkpoint'),
  image: z.string().max(512).describe('Where to push it, or its name in the archive'),
  archive: z.boolean().default(false).describe('Makes an archive to download, and pushes nothing'),
  force: z.boolean().default(false).describe('Moves a tag that stands for another image'),
  logins: z
    .record(z.string(), RegistryLogin)
    .refine((logins) => Buffer.byteLength(JSON.stringify(logins)) <= MAX_LOGINS_BYTES, 'must be at most 64 KiB')
    .default({})
    .describe('By registry, such as docker.io: for the push, and for reading the source image'),
});

function viewOf(record: WatchedExport): ExportView {
  const { id, snapshotName, image, toArchive, state, createdAt, endedAt, progress, result, archive, error } = record;
  return {
    exportID: id,
    snapshotID: snapshotName,
    image,
    archive: toArchive,
    state,
    createdAt,
    expiresAt: endedAt && new Date(expiryOf(record)).toISOString(),
    progress,
    ...result,
    archiveBytes: archive?.bytes,
    archiveDigest: archive?.digest,
    error,
  };
}

function taggedName(text: string): string {
  const reference = parseImageReference(text);
  if (reference.digest === undefined) return formatImageReference(reference);
  throw new AenvError('invalid', 'image: must have no digest, which is known only afterwards');
}

/** Sets the answer's headers. All of the archive is sent unless one range of it is asked for. */
function rangeOf(req: Request, res: Response, { bytes, digest }: StoredArchive): { start: number; end: number } {
  const etag = `"${digest}"`;
  const ranges = (req.get('if-range') ?? etag) === etag ? req.range(bytes) : undefined;
  const range = typeof ranges === 'object' && ranges.type === 'bytes' && ranges.length === 1 ? ranges[0] : undefined;
  const { start, end } = range ?? { start: 0, end: bytes - 1 };
  if (range) res.status(206).set('content-range', `bytes ${start}-${end}/${bytes}`);
  res
    .type('application/x-tar')
    .set({ etag, 'accept-ranges': 'bytes', 'content-length': end - start + 1, 'x-content-type-options': 'nosniff' });
  return { start, end: end + 1 };
}

export function exportRoutes({ catalogOf, durable, exports, fleet, store, timeline }: Services): Route[] {
  async function originOf({ id, host }: SnapshotRef): Promise<Origin | undefined> {
    const manifest = await durable.manifestOf(id);
    if (manifest) return manifest.guest.origin;
    const maker = await fleet.find(host);
    return (maker && (await fleet.channel.call(maker, 'snapshotOrigin', { id }))) ?? undefined;
  }

  return [
    route(
      'GET /snapshots/{id}/source',
      { summary: 'Name the image that a snapshot or a template began as', answer: SnapshotSource },
      async ({ params, caller }) => {
        const origin = await originOf((await resolveSnapshot(timeline, catalogOf(caller), params.id)).build.snapshot);
        return { image: origin && owns(caller.team, origin) ? origin.image : undefined };
      },
    ),

    route(
      'POST /exports',
      {
        summary: 'Write a snapshot as an OCI image, to a registry or an archive',
        audited: true,
        body: ExportBody,
        status: 202,
        answer: ExportView,
      },
      async ({ body: { snapshotID: snapshotName, image, archive: toArchive, force, logins }, caller, res }) => {
        const request = { snapshotName, image: taggedName(image), toArchive, force, logins };
        const found = await resolveSnapshot(timeline, catalogOf(caller), snapshotName);
        tellFallback(res, found);
        return viewOf(await exports.start(caller.team, found, request));
      },
    ),

    route(
      'GET /exports',
      { summary: 'List exports, the newest first', answer: z.array(ExportView) },
      async ({ caller }) => (await exports.list(caller.team)).map(viewOf),
    ),

    route(
      'GET /exports/{id}',
      { summary: "Give an export's progress or result", answer: ExportView },
      async ({ params, caller }) => viewOf(await exports.get(caller.team, params.id)),
    ),

    route(
      'GET /exports/{id}/archive',
      {
        summary: "Download an export's archive, or one range of it",
        status: [200, 206],
        answer: z.string().meta({ format: 'binary' }).optional(),
        answerType: 'application/x-tar',
      },
      async ({ params, caller, req, res }) => {
        const { id, archive, toArchive, state } = await exports.get(caller.team, params.id);
        if (!archive) {
          const why = toArchive ? `its state is ${state}` : 'it is a push to a registry';
          throw new AenvError('conflict', `Export ${id} has no archive: ${why}.`);
        }
        const key = keys.archive(id, archive.id);
        if ((await store.size(key)) !== archive.bytes) {
          throw new AenvError('failed', `The archive of export ${id} is missing from the store; export again.`);
        }
        const { start, end } = rangeOf(req, res, archive);
        async function* content(): AsyncGenerator<Buffer> {
          for (let at = start; at < end; at += PART_BYTES)
            yield store.readRange(key, at, Math.min(PART_BYTES, end - at));
        }
        res.flushHeaders();
        await pipeline(content(), res).catch(() => res.destroy());
        return undefined;
      },
    ),

    route(
      'DELETE /exports/{id}',
      { summary: 'Cancel an export that runs, or delete one that has ended and its archive', audited: true },
      ({ params, caller }) => exports.cancelOrRemove(caller.team, params.id),
    ),
  ].flat();
}
