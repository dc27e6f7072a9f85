import { z } from 'zod';
import { DurabilityReport } from './durability.ts';
import { Resources, Size } from './machine.ts';
import { SnapshotRef } from './manifest.ts';
import { Id } from './names.ts';
import { Format } from './record.ts';
import { type Owned, TeamId } from './teams.ts';

export const BASE_TEMPLATE = 'base';
export const DEFAULT_TAG = 'default';

const REFERENCE = /^((?:[a-z0-9_-]{1,128}\/)?[a-z0-9_-]{1,128})(?::([a-z0-9_.-]{1,128}))?$/;

export interface TemplateReference {
  /** An id, or a name with the namespace that it was given. */
  name: string;
  tag: string;
}

/** Parses `[namespace/]name[:tag]` or `id[:tag]`, in any case. */
export function parseTemplateReference(text: string): TemplateReference | undefined {
  const [, name, tag = DEFAULT_TAG] = REFERENCE.exec(text.toLowerCase()) ?? [];
  return name === undefined ? undefined : { name, tag };
}

/** A template's disk, started at that size by some class of host. It is a cache: without it, that is done again. */
export const Boot = z.object({ snapshot: SnapshotRef, size: Size });
export type Boot = z.infer<typeof Boot>;

/** One version of a template. */
export const Build = z.object({
  id: z.uuid(),
  snapshot: SnapshotRef,
  resources: Resources,
  /** The most that a sandbox may ask for. Without it, each has the template's size. */
  maxSize: Size.optional(),
  /** For other sizes and other hosts than `snapshot` fits, the latest first. */
  boots: z.array(Boot).optional(),
  createdAt: z.iso.datetime(),
  /** When it was asked for, if that was before `createdAt`. */
  requestedAt: z.iso.datetime().optional(),
  /** Identifies what it was built from, so that an equal build can be skipped. */
  recipe: z.string().optional(),
  /** Of a pull: as in its build's record. */
  source: z.string().optional(),
  digest: z.string().optional(),
  /** The sandbox that it is a snapshot of. */
  sandboxId: Id.optional(),
  /** That sandbox's `customExtensionParams`, encrypted. */
  sealedParams: z.string().optional(),
  /** Its start and ready commands, encrypted, which builds on it inherit. */
  sealedStart: z.string().optional(),
});
export type Build = z.infer<typeof Build>;

/** That a tag was pointed at a build. It keeps nothing of the build from being collected. */
const TagAssignment = z.object({
  assignedAt: z.iso.datetime(),
  buildId: z.uuid(),
  buildCreatedAt: z.iso.datetime(),
  buildFinishedAt: z.iso.datetime(),
});

const TagEntry = z.object({
  tag: z.string(),
  build: Build,
  assignedAt: z.iso.datetime().optional(),
  /** What the tag named before, the latest first. */
  earlier: z.array(TagAssignment).optional(),
  /** The versions that it keeps until `build` is durable, the latest first, back to a durable one. */
  previous: z.array(Build).optional(),
});

/** That a tag's latest version was lost, and it stands for an earlier one. */
export const Fallback = z
  .object({ lostBuildID: z.uuid(), lostCreatedAt: z.iso.datetime(), message: z.string() })
  .meta({ id: 'Fallback' });
export type Fallback = z.infer<typeof Fallback>;

/** Has a fallback's `message`, in the answer to a call that used one. */
export const FALLBACK_HEADER = 'x-aenv-fallback';

/** `fallback` is never stored: a reader adds it, and puts the earlier version in `build`. */
export type TagEntry = z.infer<typeof TagEntry> & { fallback?: Fallback };

export const versionsOf = ({ build, previous = [] }: TagEntry): Build[] => [build, ...previous];

/** Each create reads its template's record, so that stays small. */
const MAX_EARLIER_ASSIGNMENTS = 19;
const MAX_PREVIOUS_VERSIONS = 32;

export const assignmentOf = ({ build, assignedAt }: TagEntry): z.infer<typeof TagAssignment> => ({
  assignedAt: assignedAt ?? build.createdAt,
  buildId: build.id,
  buildCreatedAt: build.requestedAt ?? build.createdAt,
  buildFinishedAt: build.createdAt,
});

/** A tag's entry once it has been pointed at a build. Pointing it at the same one again adds nothing to its history. */
export function reassigned(before: TagEntry | undefined, after: TagEntry): TagEntry {
  if (!before) return after;
  if (before.build.id === after.build.id) return { ...before, build: after.build };
  return {
    ...after,
    earlier: [assignmentOf(before), ...(before.earlier ?? [])].slice(0, MAX_EARLIER_ASSIGNMENTS),
    // The oldest stay, since they are durable or the next to be.
    previous: versionsOf(before)
      .filter(({ id }) => id !== after.build.id)
      .slice(-MAX_PREVIOUS_VERSIONS),
  };
}

/** A catalog entry. Users' snapshots are templates too. */
export const Template = z.object({
  format: Format,
  id: Id,
  teamId: TeamId.optional(),
  /** Without its team's namespace. */
  name: z.string().optional(),
  public: z.boolean(),
  /** The sandboxes' snapshots that it had when it was marked public. Other teams get no other. */
  publicSnapshots: z.array(z.uuid()).optional(),
  createdAt: z.iso.datetime(),
  updatedAt: z.iso.datetime(),
  buildCount: z.int(),
  /** The latest last. */
  tags: z.array(TagEntry),
  /** On a record with no tags: until then, in milliseconds, the collector may delete it, so nothing may be written. */
  removingUntil: z.int().optional(),
});
export type Template = Omit<z.infer<typeof Template>, 'tags'> & { tags: TagEntry[] };

/** Points `tags` of a template at a build, and makes the template if it is new. */
export interface Publication extends Owned {
  templateId: string;
  name?: string;
  tags: string[];
  build: Build;
  /** Leaves alone each tag whose build was requested later. */
  keepNewer?: boolean;
  /** Also marks the template as public. */
  public?: true;
}

/** An item of `GET /templates/{id}/versions`. */
export const TemplateVersion = DurabilityReport.extend({
  tag: z.string(),
  buildID: z.uuid(),
  createdAt: z.iso.datetime(),
  source: z.string().optional().describe("Of a pull: the image's full reference, or the archive's path"),
  sandboxID: z.string().optional().describe('Of a snapshot'),
  cpuCount: z.int(),
  memoryMB: z.int(),
  diskSizeMB: z.int(),
  storedBytes: z.int().optional().describe('Of all its layers, which others may share. Absent until it is durable'),
}).meta({ id: 'TemplateVersion' });
export type TemplateVersion = z.infer<typeof TemplateVersion>;
