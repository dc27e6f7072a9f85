// Docker's COPY: a folder's content is copied, and a file goes into the destination if that is a folder.
import { posix } from 'node:path';
import { Readable } from 'node:stream';
import { matcherOf, PathFilter, splitAtPivot, WILDCARD } from '../../domain/builds/patterns.ts';
import { isWithin } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import { copyChosen } from './copy-chosen.ts';
import { absolutePath, asRoot, type GuestAccess, isDirectory, stat, type StepContext } from './guest.ts';
import { archivePath, entriesOf, type TarEntry, tarOf, type Upload } from './upload-tar.ts';

export interface Copy {
  sources: string[];
  dest: string;
  owner?: string;
  mode?: number;
}

export interface StageCopy extends Copy {
  parents?: true;
  exclude?: string[];
}

interface Destination {
  path: string;
  exists: boolean;
  /** Whether a file goes into it, and not in its place. */
  isFolder: boolean;
}

const missing = (source: string, place: string): AenvError =>
  new AenvError('invalid', `${quoted(source)} is not in ${place}.`);

async function destinationOf(context: StepContext, dest: string, sourceCount: number): Promise<Destination> {
  const path = await absolutePath(context, dest);
  const entry = await stat(context, path);
  const isFolder = isDirectory(entry) || /(^|\/)\.{0,2}$/.test(dest) || sourceCount > 1;
  if (isFolder && entry && !isDirectory(entry)) {
    throw new AenvError('invalid', `${quoted(path)} is a file, so nothing can be copied into it.`);
  }
  return { path, exists: entry !== undefined, isFolder };
}

const fileTarget = ({ path, isFolder }: Destination, source: string): string =>
  isFolder ? posix.join(path, posix.basename(source)) : path;

/** Splits sources into runs in which none contains another, so that one reading of the archive serves each run. */
function disjointRuns(sources: string[]): string[][] {
  const runs: string[][] = [];
  for (const source of sources) {
    const run = runs.at(-1);
    if (run?.every((other) => !isWithin(source, other) && !isWithin(other, source))) run.push(source);
    else runs.push([source]);
  }
  return runs;
}

async function* placed(upload: Upload, sources: string[], destination: Destination): AsyncGenerator<TarEntry> {
  const unseen = new Set(sources.filter((source) => source !== '/'));
  /** Which source wrote each path. A later source wins, wherever it lies in the archive. */
  const writers = new Map<string, number>();
  function place(name: string, isFolder: boolean): { target: string; index: number } | undefined {
    const index = sources.findIndex((source) => isWithin(name, source));
    const source = sources[index];
    if (source === undefined) return undefined;
    unseen.delete(source);
    if (name === source && !isFolder) return { target: fileTarget(destination, source), index };
    return { target: posix.join(destination.path, posix.relative(source, name)), index };
  }

  if (sources.includes('/') && !destination.exists) {
    yield { header: { name: destination.path, type: 'directory', mode: 0o755 }, content: Readable.from([]) };
  }
  for await (const { header, content } of entriesOf(upload)) {
    const isFolder = header.type === 'directory';
    const found = header.name === '/' ? undefined : place(header.name, isFolder);
    if (!found || (writers.get(found.target) ?? 0) > found.index) continue;
    // A folder that is already there keeps its owner and mode.
    if (isFolder && found.target === destination.path && destination.exists) continue;
    if (sources.length > 1) writers.set(found.target, found.index);
    const original = header.type === 'link' ? place(archivePath(header.linkname ?? ''), false) : undefined;
    if (header.type === 'link' && !original) {
      throw new AenvError('invalid', `${quoted(header.name)} is a hard link to a file that is not copied.`);
    }
    yield { header: { ...header, name: found.target, linkname: original?.target ?? header.linkname }, content };
  }
  const [absent] = unseen;
  if (absent !== undefined) throw missing(absent.slice(1), 'the uploaded files');
}

export async function copyUpload(context: StepContext, upload: Upload, copy: Copy): Promise<void> {
  const { agent, signal } = context;
  const { sources, dest, owner, mode } = copy;
  for (const run of disjointRuns(sources.map(archivePath))) {
    const tar = tarOf(placed(upload, run, await destinationOf(context, dest, sources.length)));
    await agent.extractTar({ path: '/', tar, owner, mode, signal }).finally(() => tar.destroy());
  }
}

/** E2B's clients upload what a pattern matched. That is one file, or else the content of the folder before the pattern. */
export async function sourceOfPattern(upload: Upload, pattern: string): Promise<string> {
  const parts = pattern.split('/');
  const firstPattern = parts.findIndex((part) => /[*?[{]|[!@+]\(/.test(part));
  if (firstPattern < 0) return pattern;
  const folder = archivePath(parts.slice(0, firstPattern).join('/'));
  let only: string | undefined;
  for await (const { header } of entriesOf(upload)) {
    // The characters may also be part of a name.
    if (header.name === archivePath(pattern)) return pattern;
    if (only !== undefined || header.type === 'directory' || posix.dirname(header.name) !== folder) return folder;
    only = header.name;
  }
  return only ?? folder;
}

async function matches(stage: GuestAccess, pattern: string): Promise<string[]> {
  let paths = ['/'];
  for (const part of archivePath(pattern).split('/').filter(Boolean)) {
    const matcher = WILDCARD.test(part) ? matcherOf(part) : undefined;
    const next: string[] = [];
    for (const path of paths) {
      if (!isDirectory(await stat(stage, path))) continue;
      const entries = matcher
        ? await stage.agent.files.list(asRoot(path), 1, stage.signal)
        : [await stat(stage, posix.join(path, part))];
      const names = entries.flatMap((entry) => (entry ? posix.basename(entry.path) : []));
      next.push(...names.filter((name) => matcher?.test(name) ?? true).map((name) => posix.join(path, name)));
    }
    paths = next;
  }
  return paths;
}

async function copyWithParents(context: StepContext, stage: GuestAccess, copy: StageCopy): Promise<void> {
  const { owner, mode, exclude } = copy;
  const { path: dest } = await destinationOf(context, `${copy.dest}/`, 1);
  for (const pattern of copy.sources) {
    const { base, include } = splitAtPivot(pattern);
    const filter = new PathFilter({ include, exclude });
    if (!WILDCARD.test(pattern) && !(await stat(stage, archivePath(pattern)))) throw missing(pattern, 'that stage');
    for (const source of await matches(stage, base)) {
      if (isDirectory(await stat(stage, source)))
        await copyChosen(context, stage, { source, dest, filter, owner, mode });
    }
  }
}

export async function copyFromStage(context: StepContext, stage: GuestAccess, copy: StageCopy): Promise<void> {
  if (copy.parents) return copyWithParents(context, stage, copy);
  const { agent, signal } = context;
  const { dest, owner, mode, exclude } = copy;
  const filter = exclude && new PathFilter({ exclude });
  const sources: string[] = [];
  for (const pattern of copy.sources) {
    const found = await matches(stage, pattern);
    if (found.length === 0 && !WILDCARD.test(pattern)) throw missing(pattern, 'that stage');
    sources.push(...found);
  }
  for (const source of sources) {
    const destination = await destinationOf(context, dest, sources.length);
    const entry = await stat(stage, source);
    if (filter && !isDirectory(entry) && !filter.keeps(posix.basename(source))) continue;
    const target = isDirectory(entry) ? destination.path : fileTarget(destination, source);
    const merges = isDirectory(entry) && destination.exists;
    const [path, name] = merges ? [target, '.'] : [posix.dirname(target), posix.basename(target)];
    const follow = entry?.link?.resolved !== null;
    const isFiltered = filter && isDirectory(entry);
    const only = isFiltered ? [''] : undefined;
    const tar = await stage.agent.createTar({ path: source, name, follow, only, signal: stage.signal });
    await agent.extractTar({ path, tar, owner, mode, signal }).finally(() => tar.destroy());
    if (isFiltered) await copyChosen(context, stage, { source, dest: target, filter, owner, mode });
  }
}
