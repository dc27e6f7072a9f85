// COPY --from with --parents or --exclude. The host chooses the paths, and the stage's agent packs just those.
import { posix } from 'node:path';
import type { PathFilter } from '../../domain/builds/patterns.ts';
import { asRoot, type GuestAccess, isDirectory, stat } from './guest.ts';

/** A request to the agent has at most 4 MiB, and JSON may take six bytes for a character. */
const MAX_BATCH_LENGTH = 512 * 1024;
/** These are empty in an image. */
const KERNEL_VIEWS = ['/proc', '/sys', '/dev'];

export interface ChosenCopy {
  /** Both are folders. */
  source: string;
  dest: string;
  filter: PathFilter;
  owner?: string;
  mode?: number;
}

interface Chosen {
  name: string;
  /** It only leads to what was chosen. */
  isParent: boolean;
}

async function choose(stage: GuestAccess, copy: ChosenCopy, folder: string): Promise<Chosen[]> {
  const path = posix.join(copy.source, folder);
  if (KERNEL_VIEWS.includes(path)) return [];
  const chosen: Chosen[][] = [];
  for (const entry of await stage.agent.files.list(asRoot(path), 1, stage.signal)) {
    const name = posix.join(folder, posix.basename(entry.path));
    const enters = !entry.link && isDirectory(entry) && copy.filter.mayKeepWithin(name);
    const below = enters ? await choose(stage, copy, name) : [];
    const isKept = copy.filter.keeps(name);
    if (isKept || below.length > 0) chosen.push([{ name, isParent: !isKept }], below);
  }
  return chosen.flat();
}

export async function copyChosen(guest: GuestAccess, stage: GuestAccess, copy: ChosenCopy): Promise<void> {
  const { source, dest, owner, mode } = copy;
  const chosen = await choose(stage, copy, '');
  const batches: string[][] = [];
  let length = Infinity;
  for (const { name, isParent } of chosen) {
    // A parent that is already there keeps its owner and mode.
    if (isParent && isDirectory(await stat(guest, posix.join(dest, name)))) continue;
    if ((length += name.length) > MAX_BATCH_LENGTH) {
      batches.push([]);
      length = name.length;
    }
    batches.at(-1)?.push(name);
  }
  for (const only of batches) {
    const tar = await stage.agent.createTar({ path: source, only, signal: stage.signal });
    await guest.agent.extractTar({ path: dest, tar, owner, mode, signal: guest.signal }).finally(() => tar.destroy());
  }
}
