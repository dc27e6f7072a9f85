// Packs this machine's files, with their modes, times and links.
import type { Hash } from 'node:crypto';
import { createReadStream, type Stats } from 'node:fs';
import { lstat, readdir, readlink } from 'node:fs/promises';
import { isUtf8 } from 'node:buffer';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { Pack } from 'tar-stream';
import { AenvError } from '../../domain/errors.ts';
import { packed } from '../../util/tar.ts';

export type FileItem = { name: string; path: string; stats: Stats };
export type TarItem = FileItem | { name: string; text: string; mode?: number };

type Header = Parameters<Pack['entry']>[0];

/** Sorted, so that equal folders give equal archives. */
export async function namesIn(folder: string): Promise<string[]> {
  const names = await readdir(folder, { encoding: 'buffer' });
  const odd = names.find((name) => !isUtf8(name));
  if (odd) throw new AenvError('unsupported', `The name ${join(folder, String(odd))} is not UTF-8; rename it.`);
  return names.map(String).sort();
}

/** An item and all that is below it. */
export async function treeOf(item: FileItem): Promise<FileItem[]> {
  const items = [[item]];
  for (const name of item.stats.isDirectory() ? await namesIn(item.path) : []) {
    const path = join(item.path, name);
    items.push(await treeOf({ name: `${item.name}/${name}`, path, stats: await lstat(path) }));
  }
  return items.flat();
}

async function headerOf(item: TarItem, firstNames: Map<string, string>): Promise<Header> {
  if ('text' in item)
    return { name: item.name, type: 'file', mode: item.mode ?? 0o644, size: Buffer.byteLength(item.text) };
  const { name, path, stats } = item;
  const header = { name, mode: stats.mode, mtime: new Date(Math.max(stats.mtimeMs, 0)) };
  if (stats.isDirectory()) return { ...header, type: 'directory' };
  if (stats.isSymbolicLink()) return { ...header, type: 'symlink', linkname: await readlink(path) };
  if (stats.isFIFO()) return { ...header, type: 'fifo' };
  if (!stats.isFile()) throw new AenvError('unsupported', `${path} is a device or a socket; leave it out.`);
  const inode = `${stats.dev}:${stats.ino}`;
  const linkname = firstNames.get(inode);
  if (linkname !== undefined && linkname !== name) return { ...header, type: 'link', linkname };
  if (stats.nlink > 1) firstNames.set(inode, name);
  return { ...header, type: 'file', size: stats.size };
}

async function* contentOf(item: TarItem, hash?: Hash): AsyncGenerator<Buffer> {
  let bytes = 0;
  const chunks = 'text' in item ? [Buffer.from(item.text)] : (createReadStream(item.path) as AsyncIterable<Buffer>);
  for await (const chunk of chunks) {
    bytes += chunk.length;
    hash?.update(chunk);
    yield chunk;
  }
  if ('stats' in item && bytes !== item.stats.size) {
    throw new AenvError('conflict', `${item.path} changed while it was read; try again.`);
  }
}

async function fill(archive: Pack, items: TarItem[], hash?: Hash): Promise<void> {
  const firstNames = new Map<string, string>();
  for (const item of items) {
    const header = await headerOf(item, firstNames);
    hash?.update(JSON.stringify({ ...header, mtime: undefined }));
    if (header.type === 'file') await pipeline(contentOf(item, hash), archive.entry(header));
    else archive.entry(header, Buffer.alloc(0));
  }
  archive.finalize();
}

/** `hash` is given all that the archive holds except the times. Every entry belongs to root. */
export const tarOf = (items: TarItem[], hash?: Hash): AsyncGenerator<Buffer> =>
  packed((archive) => fill(archive, items, hash));
