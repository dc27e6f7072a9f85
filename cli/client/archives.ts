// Images that are files or folders on this machine.
import { stat } from 'node:fs/promises';
import { join, posix } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { unlessMissing } from '../../util/errors.ts';
import { treeOf } from './tar.ts';
import type { Uploads } from './uploads.ts';

export const ARCHIVE_SUFFIX = /\.(tar|tar\.gz|tgz)$/;
/** As skopeo and podman write them. */
const TRANSPORT = /^(oci|oci-archive|docker-archive):(?=[./])/;

/** A file called `ubuntu` must not stand in for that image, so a path has to look like one. */
export const looksLikePath = (text: string): boolean =>
  /^[./]/.test(text) || (ARCHIVE_SUFFIX.test(text) && !text.includes(':'));

/** Undefined if the text names an image in a registry. */
export async function localPath(text: string): Promise<string | undefined> {
  const path = text.replace(TRANSPORT, '');
  if (looksLikePath(path)) return path;
  const isLayout = await stat(join(path, 'oci-layout')).catch(() => undefined);
  return isLayout && path;
}

export async function addArchive(path: string, uploads: Uploads): Promise<string> {
  const stats = await unlessMissing(stat(path));
  if (!stats) throw new AenvError('not-found', `${path} does not exist; check the path.`);
  if (stats.isFile()) return uploads.addFile(path);
  if (!(await stat(join(path, 'index.json')).catch(() => undefined))) {
    throw new AenvError('invalid', `${path} has no index.json; give an OCI layout, or a file from \`docker save\`.`);
  }
  const [, ...content] = await treeOf({ name: '.', path, stats });
  return uploads.addItems(content.map((item) => ({ ...item, name: posix.normalize(item.name) })));
}
