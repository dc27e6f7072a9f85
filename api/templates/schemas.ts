import { z } from 'zod';
import {
  type BuildSize,
  BuildStatus,
  DEFAULT_CPU_COUNT,
  DEFAULT_MEMORY_MIB,
  LOG_LEVELS,
} from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { MEMORY_STEP_MIB, Resources } from '../../domain/machine.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { CommaList, pageToken, Paging } from '../routes/paging.ts';

const MAX_TAGS = 100;
const MAX_LOG_PAGE = 1000;
export const MAX_DISK_MIB = 2 ** 20;
const DiskMiB = z.int().max(MAX_DISK_MIB);

export const SizeFields = z.object({
  cpuCount: Resources.shape.cpuCount.nullish(),
  memoryMB: Resources.shape.memoryMiB.nullish(),
  diskSizeMB: DiskMiB.min(64).nullish(),
});

export const sizeOf = ({ cpuCount, memoryMB, diskSizeMB }: z.infer<typeof SizeFields>): BuildSize => ({
  cpuCount: cpuCount ?? DEFAULT_CPU_COUNT,
  memoryMiB: memoryMB ?? DEFAULT_MEMORY_MIB,
  diskMiB: diskSizeMB ?? undefined,
});

export const TemplateSizeFields = SizeFields.extend({
  maxCpuCount: Resources.shape.cpuCount.nullish().describe('The most that a sandbox may ask for'),
  maxMemoryMB: Resources.shape.memoryMiB.nullish().describe(`The same: memoryMB plus a multiple of ${MEMORY_STEP_MIB}`),
});

export function templateSizeOf({ maxCpuCount, maxMemoryMB, ...fields }: z.infer<typeof TemplateSizeFields>): BuildSize {
  const size = sizeOf(fields);
  const max = { cpuCount: maxCpuCount ?? size.cpuCount, memoryMiB: maxMemoryMB ?? size.memoryMiB };
  if (max.cpuCount < size.cpuCount) throw new AenvError('invalid', `maxCpuCount: must be at least ${size.cpuCount}`);
  if (max.memoryMiB < size.memoryMiB || (max.memoryMiB - size.memoryMiB) % MEMORY_STEP_MIB !== 0) {
    throw new AenvError('invalid', `maxMemoryMB: must be ${size.memoryMiB} plus a multiple of ${MEMORY_STEP_MIB}`);
  }
  return (maxCpuCount ?? maxMemoryMB) ? { ...size, max } : size;
}

/** `tag` is absent unless the text has one. */
export const TaggedName = z.string().transform((text, context) => {
  const reference = parseTemplateReference(text);
  if (!reference) context.addIssue('must be [namespace/]name[:tag], of letters, digits, "-" and "_"');
  return reference ? { name: reference.name, tag: text.includes(':') ? reference.tag : undefined } : z.NEVER;
});

const Tag = z
  .string()
  .toLowerCase()
  .regex(/^[\w.-]{1,128}$/, 'must be letters, digits and "_.-"');

const Tags = z
  .array(Tag.refine((tag) => !z.uuid().safeParse(tag).success, "must not look like a build's id"))
  .max(MAX_TAGS);

export const BuildRequest = TemplateSizeFields.extend({
  name: TaggedName.nullish(),
  alias: TaggedName.nullish(),
  tags: Tags.nullish(),
  public: z.boolean().nullish().describe('If true, the template is marked as public when the build succeeds'),
  minFreeDiskMb: DiskMiB.min(0).nullish(),
  pull: z
    .object({
      source: z.string().max(4096).describe("The image's full reference, or the archive's path"),
      otherNames: z
        .array(TaggedName)
        .max(8)
        .optional()
        .describe(
          "With these, no other source's tag moves: the first name whose tag is free is used, and gets the default tag too if that is free",
        ),
    })
    .optional(),
});

export const AssignTags = z.object({ target: TaggedName, tags: Tags.min(1) });
export const RemoveTags = z.object({ name: TaggedName, tags: Tags.min(1) });
export const UpdateTemplate = z.object({ public: z.boolean().nullish() });

export const Count = z.coerce.number().int().min(0);
const LogFilter = z.object({ level: z.enum(LOG_LEVELS).optional(), limit: Count.max(MAX_LOG_PAGE).default(100) });
export const StatusQuery = LogFilter.extend({ logsOffset: Count.max(999_999_999).default(0) });
export const LogsQuery = LogFilter.extend({
  cursor: Count.optional().describe('Inclusive, in milliseconds since 1970'),
  direction: z.enum(['forward', 'backward']).default('forward'),
});

const TagPage = Count.min(1).max(MAX_TAGS).default(MAX_TAGS);
const TagCursor = z.string().max(256).optional().describe('The nextCursor of the page before');
export const TagQuery = z.object({ tag: Tag });
export const AssignmentsQuery = z.object({ limit: TagPage, cursor: TagCursor });
export const TagGroupsQuery = z.object({
  search: z.string().toLowerCase().optional().describe("A part of the tag's name"),
  sort: z.enum(['latest_desc', 'latest_asc', 'name_asc', 'name_desc']).default('latest_desc'),
  tagsLimit: TagPage,
  tagsCursor: TagCursor,
  assignmentLimit: TagPage,
});

/** E2B's CLI reads one page of `GET /templates` and takes it for all, so that page is larger. */
export const UnpagedList = Paging.extend({ limit: Count.min(1).max(1000).default(1000) });

export const BuildsQuery = Paging.extend({
  nextToken: pageToken(/^\d{14}-[0-9a-f-]{36}$/).optional(),
});

export const FilteredBuildsQuery = BuildsQuery.extend({
  statuses: CommaList.pipe(z.array(BuildStatus)).optional().describe('Any of these, with commas between'),
  tags: CommaList.pipe(z.array(Tag)).optional().describe('Requested with any of these, with commas between'),
});
