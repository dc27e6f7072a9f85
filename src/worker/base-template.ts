import type { Client } from '@temporalio/client';
import type { Logger } from 'pino';
import { derivedId, randomId } from '../domain/ids.ts';
import { buildWorkflowId, SHARED_QUEUE } from '../domain/names.ts';
import { BASE_TEMPLATE, DEFAULT_TAG } from '../domain/template.ts';
import type { Toolchain } from '../domain/toolchain.ts';
import type { Host } from '../host/host.ts';
import { type Catalog, templateIdOf } from '../store/catalog.ts';
import { failureOf } from '../temporal/failures.ts';
import type { buildBaseTemplate } from '../workflows/base-template.ts';

const RECIPE_PREFIX = 'base-';

export interface BaseTemplateOptions {
  client: Client;
  catalog: Catalog;
  host: Host;
  toolchain: Toolchain;
  logger: Logger;
}

async function canRestore({ snapshots, driver }: Host, snapshotId: string): Promise<boolean> {
  const manifest = await snapshots.load(snapshotId).catch(() => undefined);
  return manifest?.memory !== undefined && driver.incompatibility(manifest.memory.vmm) === undefined;
}

/** Builds `base` if it is missing, or if its file system, kernel, agent, VMM or CPU has changed. A user's own `base` stays. */
export async function ensureBaseTemplate({
  client,
  catalog,
  host,
  toolchain,
  logger,
}: BaseTemplateOptions): Promise<void> {
  const { base, kernel, initramfs } = toolchain;
  const recipe = RECIPE_PREFIX + derivedId(base.layerId, kernel, initramfs, host.vmm.name, host.vmm.version);
  const current = (await catalog.resolve({ name: BASE_TEMPLATE, tag: DEFAULT_TAG }))?.build;
  if (current && !current.recipe?.startsWith(RECIPE_PREFIX)) return;
  if (current?.recipe === recipe && (await canRestore(host, current.snapshot.id))) return;

  logger.info('Booting the base template.');
  const workflowId = buildWorkflowId(recipe);
  // A second emulated CPU only slows a guest down.
  const size = { cpuCount: host.vmm.name === 'qemu' ? 1 : 2, memoryMiB: 512 };
  const build = (): Promise<void> =>
    client.workflow.execute<typeof buildBaseTemplate>('buildBaseTemplate', {
      workflowId,
      workflowIdConflictPolicy: 'USE_EXISTING',
      taskQueue: SHARED_QUEUE,
      staticSummary: 'Build the base template',
      args: [{ host: host.name, templateId: templateIdOf(BASE_TEMPLATE), machineId: randomId(), recipe, size }],
    });
  // The first try may have joined a build whose machine ended with the last run.
  await build()
    .catch(build)
    .catch((error: unknown) => {
      throw failureOf(error);
    });
}
