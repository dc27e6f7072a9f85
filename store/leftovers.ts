import { lstat, readdir, rm, rmdir } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, unlessMissing } from '../util/errors.ts';

/** A write that has stalled for less may still finish. */
const LEAST_DRAFT_AGE_MS = 3600 * 1000;
/** The folders that belong to one build, template or sandbox. The others are few, and are written again and again. */
const OWN_FOLDER = /^(builds|index\/builds|index\/sandboxes|records)\/[^/]+\/./;

/** Removes what a directory store's listings do not show: the drafts of dead writers, and empty folders. */
export async function removeLeftovers(root: string, folder: string, idleMs: number): Promise<void> {
  const isOlder = async (path: string, ms: number): Promise<boolean> =>
    ((await unlessMissing(lstat(path)))?.mtimeMs ?? Infinity) < Date.now() - ms;
  const path = join(root, folder);
  const entries = (await unlessMissing(readdir(path, { withFileTypes: true }))) ?? [];
  for (const entry of entries) {
    const { name } = entry;
    if (!name.startsWith('.')) {
      if (entry.isDirectory()) await removeLeftovers(root, join(folder, name), idleMs);
    } else if (
      /\.(draft|lock)$/.test(name) &&
      (await isOlder(join(path, name), Math.max(idleMs, LEAST_DRAFT_AGE_MS)))
    ) {
      await rm(join(path, name), { recursive: true, force: true });
    }
  }
  if (entries.length > 0 || !OWN_FOLDER.test(folder) || !(await isOlder(path, idleMs))) return;
  await rmdir(path).catch((error: unknown) => {
    if (!hasCode(error, 'ENOENT', 'ENOTEMPTY', 'EEXIST')) throw error;
  });
}
