import { tmpdir } from 'node:os';
import { basename, join, resolve } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { type PullNames, pullNames, pullNamesOfImage } from '../../domain/images/pull-names.ts';
import type { Api } from './api.ts';
import { addArchive, ARCHIVE_SUFFIX, localPath } from './archives.ts';
import { checkName, submit } from './builds.ts';
import { importList, type ImportOptions } from './imports.ts';
import { loginFor } from './logins.ts';
import { withProgress } from './progress.ts';
import { withScratch } from './scratch.ts';
import { Uploads } from './uploads.ts';

const pullNamesOfArchive = (source: string): PullNames =>
  pullNames(source, [basename(source).replace(ARCHIVE_SUFFIX, '')], 'latest');

export async function pull(
  api: Api,
  image: string | undefined,
  options: ImportOptions & { fromFile?: string },
): Promise<void> {
  if (image === undefined && options.fromFile !== undefined) return importList(api, options.fromFile, options);
  if (image === undefined || options.fromFile !== undefined) {
    throw new AenvError('invalid', 'Give either an image or --from-file.');
  }
  if (options.concurrency !== undefined) throw new AenvError('invalid', '--concurrency needs --from-file.');
  const path = await localPath(image);
  const { source, names, tag } = path ? pullNamesOfArchive(resolve(path)) : pullNamesOfImage(image);
  const [own = '', ...otherNames] = names;
  checkName(options.name ?? own);
  const naming =
    options.name === undefined
      ? { name: `${own}:${tag}`, pull: { source, otherNames } }
      : { name: options.name, pull: { source } };
  await withScratch(join(tmpdir(), 'aenv-pull-'), async (scratch) => {
    const uploads = new Uploads(scratch);
    const base = path
      ? { from: { archive: await withProgress(`Reading ${path}`, () => addArchive(path, uploads)) } }
      : { from: { image }, login: await loginFor(image, process.env) };
    await submit(api, { stages: [{ ...base, steps: [] }] }, uploads, { ...options, ...naming });
  });
}
