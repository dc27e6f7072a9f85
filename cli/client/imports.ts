// Hands a list of images to the server, and follows its import.
import { type ImportProgress, ImportView } from '../../domain/builds/import.ts';
import { AenvError } from '../../domain/errors.ts';
import { type Api, poll, route } from './api.ts';
import type { SubmitOptions } from './builds.ts';
import { readImageList } from './image-list.ts';
import { loginsFor } from './logins.ts';
import { note, print } from './output.ts';
import { withProgress } from './progress.ts';
import { resourceFields } from './resources.ts';

export interface ImportOptions extends Partial<SubmitOptions> {
  concurrency?: number;
}

const countsOf = ({ pulled, present, failed }: ImportProgress): string =>
  `${pulled} pulled, ${present} already there, ${failed} failed`;

/** Leaving early does not stop the import. */
export async function watch(api: Api, id: string, { timeout }: { timeout?: number }): Promise<void> {
  const deadline = Date.now() + (timeout ?? Infinity) * 1000;
  const read = (): Promise<ImportView> => api.get(route`/imports/${id}`, ImportView);
  let view = await read();
  await withProgress(`Importing ${view.total} images`, (progress) =>
    poll(async () => {
      view = await read();
      progress.detail = countsOf(view) + (view.waitingFor ? `; waiting: ${view.waitingFor}` : '');
      if (view.state !== 'running' || Date.now() < deadline) return view.state !== 'running';
      const remedy = `it goes on, and \`aenv import watch ${id}\` follows it`;
      throw new AenvError('failed', `The import has not finished in ${timeout ?? 0} s; ${remedy}.`);
    }),
  );
  const remedy = 'the same `aenv pull` does what is left';
  if (view.state === 'cancelled') throw new AenvError('failed', `The import was cancelled; ${remedy}.`);
  for (const { image, message } of view.failures) note(`${image}: ${message.split('\n')[0] ?? ''}`);
  if (view.failed > 0) throw new AenvError('failed', `Of ${view.total} images: ${countsOf(view)}; ${remedy}.`);
  note(`Of ${view.total} images: ${countsOf(view)}. \`aenv template ls\` shows their templates.`);
}

export async function importList(api: Api, path: string, options: ImportOptions): Promise<void> {
  const images = await readImageList(path);
  const request = {
    images,
    logins: await loginsFor(images),
    concurrency: options.concurrency,
    ...resourceFields(options),
  };
  const { importID } = await api.post('/imports', request, ImportView);
  print(importID);
  note(`The import runs on the server; \`aenv import watch ${importID}\` follows it, and \`cancel\` stops it.`);
  if (!options.detach) await watch(api, importID, options);
}

export async function cancel(api: Api, id: string): Promise<void> {
  await api.send('DELETE', route`/imports/${id}`);
  print(id);
}
