import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { shortDigest } from '../../domain/images/image.ts';
import { type Api, route } from './api.ts';
import { follow } from './builds.ts';
import { withTemplate } from './ids.ts';
import { formatTime, type OutputOptions, print, printList } from './output.ts';

const Listed = z.looseObject({
  templateID: z.string(),
  aliases: z.array(z.string()),
  buildStatus: z.string(),
  cpuCount: z.number(),
  memoryMB: z.number(),
  diskSizeMB: z.number(),
  updatedAt: z.string(),
  source: z.string().optional(),
  digest: z.string().optional(),
});

const Detail = z.object({
  templateID: z.string(),
  builds: z.array(z.object({ buildID: z.string(), createdAt: z.string() })),
});

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/templates', Listed), options, {
    ID: (row) => row.templateID,
    NAME: (row) => row.aliases.join(', '),
    STATUS: (row) => row.buildStatus,
    CPUS: (row) => row.cpuCount,
    MEMORY: (row) => `${row.memoryMB} MiB`,
    DISK: (row) => `${row.diskSizeMB} MiB`,
    UPDATED: (row) => formatTime(row.updatedAt),
    SOURCE: (row) => row.source,
    DIGEST: (row) => row.digest && shortDigest(row.digest),
  });
}

/** Follows the latest build, whether it is under way or over. */
export async function watch(api: Api, text: string, { timeout }: { timeout?: number }): Promise<void> {
  const { templateID, builds } = await withTemplate(api, text, (name) => api.get(route`/templates/${name}`, Detail));
  const latest = builds.toSorted((a, b) => Date.parse(b.createdAt) - Date.parse(a.createdAt))[0];
  if (!latest) throw new AenvError('not-found', `${text} has no build; make one with \`aenv pull\` or \`aenv build\`.`);
  await follow(api, { templateID, buildID: latest.buildID }, text, timeout);
  print(templateID);
}

async function changeEach(api: Api, references: string[], method: 'DELETE' | 'PATCH', body?: object): Promise<void> {
  for (const text of references) {
    await withTemplate(api, text, async (reference) => {
      await api.send(method, route`/templates/${reference}`, body);
      print(reference);
    });
  }
}

export const remove = (api: Api, references: string[]): Promise<void> => changeEach(api, references, 'DELETE');

export const publish = (api: Api, references: string[]): Promise<void> =>
  changeEach(api, references, 'PATCH', { public: true });

export const unpublish = (api: Api, references: string[]): Promise<void> =>
  changeEach(api, references, 'PATCH', { public: false });
