// An export writes a snapshot's root disk as an OCI image, to a registry or to an archive in the store.
import { z } from 'zod';
import type { Need } from './hosts/placement.ts';
import { Digest } from './images/image.ts';
import { SnapshotRef } from './manifest.ts';
import { Id } from './names.ts';
import type { Owned } from './teams.ts';

export const MAX_RUNNING_EXPORTS = 4;
export const MAX_LISTED_EXPORTS = 100;
/** How long an export is listed after its end, and its archive kept. */
export const EXPORT_KEPT_MS = 24 * 3600 * 1000;

export const ExportProgress = z.object({
  phase: z.enum(['waiting', 'preparing', 'packing', 'uploading']),
  bytes: z.int().optional(),
  totalBytes: z.int().optional(),
});
export type ExportProgress = z.infer<typeof ExportProgress>;

export const ExportResult = z.object({
  digest: Digest.describe("Of the image's manifest"),
  layers: z.int(),
  sourceLayers: z.int().describe("How many of those are the source image's own"),
  notes: z.array(z.string()).describe('Where the image is not what one would expect, and why'),
});
export type ExportResult = z.infer<typeof ExportResult>;

/** `id` is of the attempt that wrote it. */
export const StoredArchive = z.object({ id: z.uuid(), bytes: z.int(), digest: Digest });
export type StoredArchive = z.infer<typeof StoredArchive>;

const ExportState = z.enum(['running', 'finished', 'failed', 'cancelled']);

export const Export = z.object({
  id: Id,
  /** As its client named it. */
  snapshotName: z.string(),
  snapshot: SnapshotRef,
  templateId: Id,
  /** Where it is pushed, or its name in the archive. */
  image: z.string(),
  toArchive: z.boolean(),
  force: z.boolean(),
  /** Of an archive. */
  maxBytes: z.int().optional(),
  /** By registry, encrypted. They go when it ends. */
  sealedLogins: z.string().optional(),
  state: ExportState,
  createdAt: z.iso.datetime(),
  endedAt: z.iso.datetime().optional(),
  result: ExportResult.optional(),
  archive: StoredArchive.optional(),
  error: z.string().optional(),
});
export type Export = z.infer<typeof Export>;

export type ExportProduct = Pick<Export, 'archive'> & { result: ExportResult };
export type ExportOutcome =
  ({ state: 'finished' } & ExportProduct) | { state: 'failed'; error: string } | { state: 'cancelled' };

export const expiryOf = ({ endedAt }: Export): number => (endedAt ? Date.parse(endedAt) + EXPORT_KEPT_MS : Infinity);

export interface ExportRef extends Owned {
  id: string;
}

export interface ExportInput extends ExportRef {
  host: string;
  /** What the next host must offer, if that one is lost. */
  need: Need;
}

export const ExportView = z
  .object({
    exportID: z.string(),
    snapshotID: z.string(),
    image: z.string(),
    archive: z.boolean(),
    state: ExportState,
    createdAt: z.iso.datetime(),
    expiresAt: z.iso.datetime().optional(),
    progress: ExportProgress.optional(),
    ...ExportResult.partial().shape,
    archiveBytes: z.int().optional(),
    archiveDigest: Digest.optional(),
    error: z.string().optional(),
  })
  .meta({ id: 'Export' });
export type ExportView = z.infer<typeof ExportView>;

/** The answer of `GET /snapshots/{id}/source`. */
export const SnapshotSource = z.object({
  image: z.string().optional().describe('With its digest. Absent unless this team pulled it from a registry'),
});
