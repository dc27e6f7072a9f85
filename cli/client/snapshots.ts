import { z } from 'zod';
import { DurabilityReport } from '../../domain/durability.ts';
import { Fallback } from '../../domain/template.ts';
import { type Api, route, unlessNotFound } from './api.ts';
import { waitUntilDurable } from './durability.ts';
import { sandboxId, withTemplate } from './ids.ts';
import { formatTime, type OutputOptions, print, printList } from './output.ts';
import { withProgress } from './progress.ts';

const Snapshot = z.looseObject({
  snapshotID: z.string(),
  sandboxID: z.string().optional(),
  createdAt: z.string().optional(),
  ...DurabilityReport.partial().shape,
  fallback: Fallback.optional(),
});

interface WaitOptions {
  wait?: boolean;
}

export async function create(api: Api, prefix: string, { name, wait }: WaitOptions & { name?: string }): Promise<void> {
  const path = route`/sandboxes/${await sandboxId(api, prefix)}/snapshots`;
  const { snapshotID } = await withProgress('Taking a snapshot', () => api.post(path, { name }, Snapshot));
  print(snapshotID);
  if (wait) await waitUntilDurable(api, route`/snapshots/${snapshotID}`, snapshotID);
}

export async function list(api: Api, options: OutputOptions & { sandboxId?: string }): Promise<void> {
  const sandboxID = options.sandboxId === undefined ? undefined : await sandboxId(api, options.sandboxId);
  printList(await api.list('/snapshots', Snapshot, { sandboxID }), options, {
    SNAPSHOT: (row) => row.snapshotID,
    SANDBOX: (row) => row.sandboxID,
    CREATED: (row) => row.createdAt && formatTime(row.createdAt),
    DURABILITY: (row) => row.durability,
    ERROR: (row) => row.fallback?.message ?? row.durabilityError,
  });
}

export async function remove(api: Api, references: string[]): Promise<void> {
  for (const text of references) {
    await withTemplate(api, text, async (reference) => {
      // The route would also delete a template of that name.
      await api.get(route`/snapshots/${reference}`, Snapshot);
      await api.send('DELETE', route`/snapshots/${reference}`);
      print(reference);
    });
  }
}

/** `text` names a snapshot or a paused sandbox. */
export async function retry(api: Api, text: string, { wait }: WaitOptions): Promise<void> {
  const found = withTemplate(api, text, (reference) => api.get(route`/snapshots/${reference}`, Snapshot));
  const snapshot = await unlessNotFound(found);
  const sandbox = snapshot ? undefined : await unlessNotFound(sandboxId(api, text));
  const name = sandbox ?? (snapshot ?? (await found)).snapshotID;
  await api.send('POST', route`/snapshots/${name}/retry`);
  print(name);
  if (wait) await waitUntilDurable(api, sandbox ? route`/sandboxes/${name}` : route`/snapshots/${name}`, name);
}
