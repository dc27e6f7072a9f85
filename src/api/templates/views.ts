import { type BuildRecord, hasEnded } from '../../domain/build.ts';
import { ENVD_VERSION } from '../../domain/guest.ts';
import { FORMAT } from '../../domain/record.ts';
import { type Build, DEFAULT_TAG, qualifiedName, type Template } from '../../domain/template.ts';

export const namesOf = (name: string | undefined): { names: string[]; aliases: string[] } =>
  name === undefined ? { names: [], aliases: [] } : { names: [qualifiedName(name)], aliases: [name] };

/** A build that is known only from the catalog, such as that of `base` or a snapshot. */
export const recordOf = (template: Template, { id, snapshot, resources, createdAt }: Build): BuildRecord => ({
  format: FORMAT,
  id,
  templateId: template.id,
  name: template.name ?? template.id,
  tags: template.tags.filter(({ build }) => build.id === id).map(({ tag }) => tag),
  size: resources,
  status: 'ready',
  createdAt,
  updatedAt: createdAt,
  product: { snapshot, resources },
});

function sizeView({ size, product }: BuildRecord): object {
  const { cpuCount, memoryMiB, diskMiB = 0 } = product?.resources ?? size;
  return { cpuCount, memoryMB: memoryMiB, diskSizeMB: diskMiB, envdVersion: ENVD_VERSION };
}

export function buildView(record: BuildRecord): object {
  const { id, status, tags, createdAt, updatedAt } = record;
  const finishedAt = hasEnded(record) ? updatedAt : undefined;
  return { buildID: id, status, tags, createdAt, updatedAt, finishedAt, ...sizeView(record) };
}

/** The build that a list shows: one under way, else the one that sandboxes get, else the latest attempt. */
export function shownBuild(template: Template | undefined, latest: BuildRecord | undefined): BuildRecord | undefined {
  const current = template?.tags.find(({ tag }) => tag === DEFAULT_TAG) ?? template?.tags.at(-1);
  return template && current && latest?.status !== 'building' ? recordOf(template, current.build) : latest;
}

export const templateView = (template: Template | undefined, shown: BuildRecord): object => ({
  templateID: shown.templateId,
  buildID: shown.id,
  buildStatus: shown.status,
  ...namesOf(template ? template.name : shown.name),
  ...sizeView(shown),
  public: template?.public ?? false,
  createdAt: template?.createdAt ?? shown.createdAt,
  updatedAt: template?.updatedAt ?? shown.updatedAt,
  buildCount: template?.buildCount ?? 0,
  createdBy: null,
  lastSpawnedAt: null,
  spawnCount: 0,
});

/** The SDKs show only the message, so the step's last lines are in it too. */
export function reasonView({ failure, output = [] }: BuildRecord): object | undefined {
  if (!failure) return undefined;
  const lines = output.map(({ message }) => message).filter((line) => !failure.message.startsWith(`${line}: `));
  return { message: [failure.message, ...lines].join('\n'), step: failure.step, logEntries: output };
}
