// `upload` and `download`. As with `cp`, a destination that is a folder or ends in a slash gets the source inside it.
import type { Stats } from 'node:fs';
import { mkdir, realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, posix, resolve } from 'node:path';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { unlessMissing } from '../../util/errors.ts';
import { formatBytes } from '../../util/format.ts';
import { type Api, unlessNotFound } from './api.ts';
import { extractTar, moveInto } from './extract.ts';
import { Guest } from './guest.ts';
import { note } from './output.ts';
import { counting, withProgress } from './progress.ts';
import { withScratch } from './scratch.ts';
import { tarOf, treeOf } from './tar.ts';

export interface TransferOptions {
  user?: string;
  force?: boolean;
}

const Stat = z.object({ entry: z.object({ path: z.string(), type: z.string() }) });

async function remoteEntry(guest: Guest, path: string): Promise<{ path: string; isFolder: boolean } | undefined> {
  const found = await unlessNotFound(guest.call('filesystem.Filesystem/Stat', { path }, Stat));
  return found && { path: found.entry.path, isFolder: found.entry.type === 'FILE_TYPE_DIRECTORY' };
}

export const summary = (sizes: number[]): string =>
  `${sizes.length} ${sizes.length === 1 ? 'file' : 'files'}, ${formatBytes(sizes.reduce((sum, size) => sum + size, 0))}`;

/** `folder/.` stands for the folder's content. */
const nameOf = (given: string, absolute: string): string => (/(^|\/)\.\/*$/.test(given) ? '' : basename(absolute));

export async function statsOfSource(local: string): Promise<Stats> {
  const stats = await unlessMissing(stat(local));
  if (!stats) throw new AenvError('not-found', `${local} does not exist; check the path.`);
  if (!stats.isFile() && !stats.isDirectory()) throw new AenvError('invalid', `${local} is not a file or a folder.`);
  return stats;
}

/** The remote folder that an upload goes into, and its name there. */
export function placeOf(local: string, remote: string, isFolder = false): { folder: string; name: string } {
  if (remote.endsWith('/') || isFolder) return { folder: remote, name: nameOf(local, resolve(local)) || '.' };
  return { folder: posix.dirname(remote), name: posix.basename(remote) };
}

export async function upload(
  api: Api,
  prefix: string,
  local: string,
  remote: string,
  options: TransferOptions,
): Promise<void> {
  const stats = await statsOfSource(local);
  const guest = await Guest.open(api, prefix, options.user);
  const { folder, name } = placeOf(local, remote, (await remoteEntry(guest, remote))?.isFolder);
  const target = posix.join(folder, name);
  if (stats.isDirectory() && !options.force && (await remoteEntry(guest, target))?.isFolder === false) {
    throw new AenvError('conflict', `${target} is a file in the sandbox; add --force to replace it with the folder.`);
  }

  const tree = await treeOf({ name, path: await realpath(local), stats });
  const items = tree.filter((item) => !item.stats.isSocket());
  for (const item of tree) if (item.stats.isSocket()) note(`Skipped ${item.path}, which is a socket.`);
  const sizes = items.filter((item) => item.stats.isFile()).map((item) => item.stats.size);
  const total = sizes.reduce((sum, size) => sum + size, 0);
  await withProgress(`Uploading ${local}`, (progress) => guest.unpack(folder, counting(progress, tarOf(items), total)));
  note(`Uploaded ${target} (${summary(sizes)}).`);
}

export async function download(
  api: Api,
  prefix: string,
  remote: string,
  local: string,
  options: TransferOptions,
): Promise<void> {
  const guest = await Guest.open(api, prefix, options.user);
  const source = await remoteEntry(guest, remote);
  if (!source) {
    throw new AenvError('not-found', `The sandbox has no ${remote}; a relative path starts at the user's home.`);
  }
  await receive(remote, local, options, () => guest.pack(remote));
}

/** Writes the tar that `pack` makes of `remote`, which is not trusted, to `local`. */
export async function receive(
  remote: string,
  local: string,
  options: Pick<TransferOptions, 'force'>,
  pack: () => Promise<AsyncIterable<Buffer>>,
): Promise<void> {
  if (local.endsWith('/')) await mkdir(local, { recursive: true });
  const isInto = (await unlessMissing(stat(local)))?.isDirectory();
  // The name is the user's, never the sandbox's.
  const target = isInto ? join(await realpath(local), nameOf(remote, posix.resolve('/', remote))) : local;
  const parent = isInto ? local : dirname(local);
  if (!(await unlessMissing(stat(parent))))
    throw new AenvError('not-found', `There is no folder ${parent}; make it first.`);
  if (!options.force && (await unlessMissing(stat(target)))?.isFile()) {
    throw new AenvError('conflict', `${target} exists; add --force to replace it.`);
  }

  const sizes = await withScratch(join(parent, '.aenv-download-'), (scratch) =>
    withProgress(`Downloading ${remote}`, async (progress) => {
      const draft = join(scratch, 'draft');
      const onSkip = (name: string): void => progress.log(`Skipped ${name}, which is a device or a pipe.`);
      const made = await extractTar(counting(progress, await pack()), draft, onSkip);
      if (made.size === 0)
        throw new AenvError('invalid', `${remote} is not a file or a folder; read it with \`aenv exec\`.`);
      await moveInto(made, draft, target, options.force ?? false);
      return [...made.values()].filter(({ type }) => type === 'file').map(({ size }) => size);
    }),
  );
  note(`Downloaded ${target} (${summary(sizes)}).`);
}
