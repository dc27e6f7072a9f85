// Which disk holds which of a guest's paths.
import { posix } from 'node:path';
import { isWithin, namesIn } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import { type Disks, drivesOf, MIB } from '../../domain/manifest.ts';
import type { Change, Diff } from '../../domain/timeline/changes.ts';
import type { Stack } from '../layers/blocks.ts';
import { stackOf } from '../sandboxes/drives.ts';

/** Linux's own limit for one look-up. */
const MAX_LINKS = 40;
/** Those of `aenv-convert` for one disk. */
const MAX_CHANGES = 100_000;
const MAX_TEXT_BYTES = 16 * MIB;

export interface Mount {
  /** In the guest. No link leads to it. */
  path: string;
  /** The folder of the disk that shows there. */
  folder: string;
  readOnly: boolean;
  stack: Stack;
}

export type Mounts = [root: Mount, ...drives: Mount[]];

export const mountsOf = (disks: Disks): Mounts => [
  { path: '/', folder: '/', readOnly: false, stack: { layers: disks.disk, bytes: disks.resources.diskMiB * MIB } },
  ...drivesOf(disks).map((drive) => ({
    path: drive.mountPath,
    folder: `/${drive.subPath ?? ''}`,
    readOnly: drive.readOnly,
    stack: stackOf(drive),
  })),
];

const mountAt = (mounts: Mounts, path: string): Mount =>
  mounts.reduce((found, mount) =>
    isWithin(path, mount.path) && mount.path.length > found.path.length ? mount : found,
  );

const moved = (path: string, from: string, to: string): string => posix.resolve(to, posix.relative(from, path));

/** A link on a path, and how many of the path's names come after it. */
export type FirstLink = (stack: Stack, path: string) => Promise<{ left: number; target: string } | undefined>;

/** Where a guest's path leads, by links that may cross from one disk to another. */
export async function locate(
  mounts: Mounts,
  given: string,
  firstLink: FirstLink,
): Promise<{ stack: Stack; path: string }> {
  if (mounts.length === 1) return { stack: mounts[0].stack, path: given };
  let path = posix.resolve('/', given);
  for (let links = 0; links <= MAX_LINKS; links++) {
    const mount = mountAt(mounts, path);
    const place = { stack: mount.stack, path: moved(path, mount.path, mount.folder) };
    const link = await firstLink(place.stack, place.path);
    if (!link) return place;
    const names = namesIn(path);
    const at = Math.max(names.length - link.left - 1, 0);
    path = posix.resolve('/', ...names.slice(0, at), link.target, ...names.slice(at + 1));
  }
  throw new AenvError('invalid', `${quoted(given)} cannot be read: it has a loop of symbolic links.`);
}

/** As a tree is walked: a folder's content comes right after it. */
const orderOf = ({ path }: Change): string => path.replaceAll('/', '\0');

/** The changes at or below `under`. `compare` gives those of one mount's disk, below a path of that disk. */
export async function diffMounts(
  mounts: Mounts,
  under: string,
  compare: (index: number, path: string) => Promise<Diff>,
): Promise<Diff> {
  if (mounts.length === 1) return compare(0, under);
  const wanted = posix.resolve('/', under);
  const all: Diff = { changes: [], truncated: false };
  let textBytes = 0;
  for (const [index, mount] of mounts.entries()) {
    const top = mountAt(mounts, wanted) === mount ? wanted : mount.path;
    if (mount.readOnly || !isWithin(top, wanted)) continue;
    const { changes, truncated } = await compare(index, moved(top, mount.path, mount.folder));
    all.truncated ||= truncated;
    for (const change of changes) {
      const path = moved(change.path, mount.folder, mount.path);
      // Another mount covers it.
      if (mountAt(mounts, path) !== mount) continue;
      const { text } = change;
      if (text) textBytes += Buffer.byteLength(text.before) + Buffer.byteLength(text.after);
      const [hasRoom, fitsText] = [all.changes.length < MAX_CHANGES, !text || textBytes <= MAX_TEXT_BYTES];
      if (hasRoom) all.changes.push({ ...change, path, text: fitsText ? text : undefined });
      all.truncated ||= !hasRoom || !fitsText;
    }
  }
  all.changes.sort((a, b) => (orderOf(a) < orderOf(b) ? -1 : 1));
  return all;
}
