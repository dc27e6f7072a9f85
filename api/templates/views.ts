import { z } from 'zod';
import { type BuildRecord, BuildStatus, hasEnded, LogEntry } from '../../domain/builds/record.ts';
import { DriveView, driveViews } from '../../domain/drives.ts';
import { ENVD_VERSION } from '../../domain/guest.ts';
import { FORMAT } from '../../domain/record.ts';
import type { Owned } from '../../domain/teams.ts';
import { type Build, DEFAULT_TAG, Fallback, type Template } from '../../domain/template.ts';
import type { TeamCatalog } from './team-catalog.ts';

export const Names = z.object({ names: z.array(z.string()), aliases: z.array(z.string()) });

const SizeView = z.object({
  cpuCount: z.int(),
  memoryMB: z.int(),
  maxCpuCount: z.int().optional(),
  maxMemoryMB: z.int().optional(),
  diskSizeMB: z.int(),
  attachedDrives: z.array(DriveView).optional(),
  envdVersion: z.string(),
});
const Times = z.object({ createdAt: z.iso.datetime(), updatedAt: z.iso.datetime() });

export const BuildView = SizeView.extend({
  buildID: z.uuid(),
  status: BuildStatus,
  tags: z.array(z.string()),
  ...Times.shape,
  finishedAt: z.iso.datetime().optional(),
}).meta({ id: 'Build' });

export const TemplateView = SizeView.extend({
  templateID: z.string(),
  buildID: z.uuid(),
  buildStatus: BuildStatus,
  ...Names.shape,
  ...Times.shape,
  public: z.boolean(),
  buildCount: z.int(),
  source: z.string().optional().describe("Of a pull: the image's full reference, or the archive's path"),
  digest: z.string().optional().describe('Of a pull from a registry: what the reference stood for'),
  fallback: Fallback.optional(),
  createdBy: z.null(),
  lastSpawnedAt: z.null(),
  spawnCount: z.int().describe('Not counted: always 0'),
}).meta({ id: 'Template' });
export type TemplateView = z.infer<typeof TemplateView>;

export const ReasonView = z.object({ message: z.string(), step: z.string().optional(), logEntries: z.array(LogEntry) });

export const namesOf = (visible: TeamCatalog, { name, teamId }: Owned & { name?: string }): z.infer<typeof Names> =>
  name === undefined ? { names: [], aliases: [] } : { names: [visible.fullName({ name, teamId })], aliases: [name] };

/** A build that is known only from the catalog, such as that of `base` or a snapshot. */
export const recordOf = (
  template: Template,
  { id, snapshot, resources, maxSize, source, digest, createdAt }: Build,
): BuildRecord => ({
  format: FORMAT,
  id,
  teamId: template.teamId,
  templateId: template.id,
  name: template.name ?? template.id,
  tags: template.tags.filter(({ build }) => build.id === id).map(({ tag }) => tag),
  source,
  digest,
  size: { ...resources, max: maxSize },
  status: 'ready',
  createdAt,
  updatedAt: createdAt,
  product: { snapshot, resources },
});

function sizeView({ size, product }: BuildRecord): z.infer<typeof SizeView> {
  const { cpuCount, memoryMiB, diskMiB = 0 } = product?.resources ?? size;
  return {
    cpuCount,
    memoryMB: memoryMiB,
    maxCpuCount: size.max?.cpuCount,
    maxMemoryMB: size.max?.memoryMiB,
    diskSizeMB: diskMiB,
    attachedDrives: driveViews(product?.resources.drives),
    envdVersion: ENVD_VERSION,
  };
}

export function buildView(record: BuildRecord): z.infer<typeof BuildView> {
  const { id, status, tags, createdAt, updatedAt } = record;
  const finishedAt = hasEnded(record) ? updatedAt : undefined;
  return { buildID: id, status, tags, createdAt, updatedAt, finishedAt, ...sizeView(record) };
}

/** The build that a list shows: one under way, else the one that sandboxes get, else the latest attempt. */
export function shownBuild(template: Template | undefined, latest: BuildRecord | undefined): BuildRecord | undefined {
  const current = template?.tags.find(({ tag }) => tag === DEFAULT_TAG) ?? template?.tags.at(-1);
  return template && current && latest?.status !== 'building' ? recordOf(template, current.build) : latest;
}

export const templateView = (
  visible: TeamCatalog,
  template: Template | undefined,
  shown: BuildRecord,
): TemplateView => ({
  templateID: shown.templateId,
  buildID: shown.id,
  buildStatus: shown.status,
  ...namesOf(visible, template ?? shown),
  ...sizeView(shown),
  public: template?.public ?? false,
  createdAt: template?.createdAt ?? shown.createdAt,
  updatedAt: template?.updatedAt ?? shown.updatedAt,
  source: shown.source,
  digest: shown.digest,
  buildCount: template?.buildCount ?? 0,
  fallback: template?.tags.find(({ fallback }) => fallback)?.fallback,
  createdBy: null,
  lastSpawnedAt: null,
  spawnCount: 0,
});

/** The SDKs show only the message, so the step's last lines are in it too. */
export function reasonView({ failure, output = [] }: BuildRecord): z.infer<typeof ReasonView> | undefined {
  if (!failure) return undefined;
  const lines = output.map(({ message }) => message).filter((line) => !failure.message.startsWith(`${line}: `));
  return { message: [failure.message, ...lines].join('\n'), step: failure.step, logEntries: output };
}
