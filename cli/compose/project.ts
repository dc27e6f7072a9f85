// A Compose project on this machine, and where it goes in the guest.
import { lstat, realpath, stat } from 'node:fs/promises';
import { basename, dirname, join, posix, relative, resolve } from 'node:path';
import { readTextFile } from '../../config/text-file.ts';
import { AenvError } from '../../domain/errors.ts';
import { hasCode, unlessMissing } from '../../util/errors.ts';
import { credentialsPath } from '../client/credentials.ts';
import { namesIn, type TarItem } from '../client/tar.ts';

const MAX_FILES = 100_000;
const MAX_BYTES = 2 ** 31;
const MAX_TEXT_BYTES = 1 << 20;
/** In Compose's order of preference. */
const DEFAULT_NAMES = ['compose.yaml', 'compose.yml', 'docker-compose.yml', 'docker-compose.yaml'];
/** The usual names of the other files that Compose and Docker parse. */
const PARSED = /^\.env(\..+)?$|\.env$|compose.*\.ya?ml$|^(Docker|Container)file([.-].+)?$|\.[Dd]ockerfile$/;

export interface Project {
  /** Its real path on this machine. */
  folder: string;
  guestFolder: string;
  /** The Compose files, relative to either folder. */
  files: string[];
}

const isOutside = (path: string): boolean => /^\.\.(\/|$)/.test(path);

async function firstFile(paths: string[]): Promise<string | undefined> {
  for (const path of paths) if ((await unlessMissing(stat(path)))?.isFile()) return path;
  return undefined;
}

/** A folder stands for the files that Compose would find in it. */
async function filesAt(path: string): Promise<string[]> {
  const stats = await unlessMissing(stat(path));
  if (stats?.isFile()) return [path];
  const main = stats?.isDirectory() && (await firstFile(DEFAULT_NAMES.map((name) => join(path, name))));
  if (!main) throw new AenvError('not-found', `${path} is not a Compose file, or a folder that holds one.`);
  if (/^\s*(export\s+)?COMPOSE_FILE\s*=/m.test((await unlessMissing(readTextFile(join(path, '.env')))) ?? '')) {
    throw new AenvError('invalid', `${join(path, '.env')} sets COMPOSE_FILE; give each of those files with --compose.`);
  }
  const override = await firstFile(['yaml', 'yml'].map((suffix) => main.replace(/ya?ml$/, `override.${suffix}`)));
  return override ? [main, override] : [main];
}

/** As under Compose, the project is the folder of the first file. */
export async function openProject(paths: string[]): Promise<Project> {
  const found = (await Promise.all(paths.map(filesAt))).flat().map((path) => resolve(path));
  const root = dirname(found[0] ?? '');
  const files = found.map((path) => relative(root, path));
  const stray = files.find((file) => isOutside(file) || file.includes(':'));
  if (stray) throw new AenvError('invalid', `The Compose file ${stray} must be in ${root}, with no ":" in its name.`);
  // Compose names a project after its folder, by this rule.
  const name = basename(root)
    .toLowerCase()
    .replace(/[^\w-]/g, '')
    .replace(/^[_-]+/, '');
  return { folder: await realpath(root), guestFolder: `/home/user/${name || 'project'}`, files };
}

/** Every sandbox can read the project's files, so it must not be a folder that holds the user's logins. */
export async function checkHoldsNoLogins({ folder }: Project, env: NodeJS.ProcessEnv): Promise<void> {
  for (const place of [env.HOME, env.DOCKER_CONFIG, credentialsPath(env)]) {
    const path = place && (await unlessMissing(realpath(place)));
    if (!path || isOutside(relative(folder, path))) continue;
    const remedy = 'move the Compose file and what it needs to a folder of their own';
    throw new AenvError('invalid', `All of ${folder} would be copied into the template, with your logins; ${remedy}.`);
  }
}

/** Where a path of the guest is on this machine. Undefined if it is outside the project, or a link leads it there. */
export async function localPath({ folder, guestFolder }: Project, guestPath: string): Promise<string | undefined> {
  const inProject = posix.relative(guestFolder, posix.resolve(guestFolder, guestPath));
  if (isOutside(inProject)) return undefined;
  const path = join(folder, inProject);
  return isOutside(relative(folder, (await unlessMissing(realpath(path))) ?? path)) ? undefined : path;
}

/**
 * Compose reads only UTF-8. A file that merely has such a name, such as `.env.gpg`, stays as it is.
 * So does a link, which may lead out of the project.
 */
async function asText({ files }: Project, name: string, path: string): Promise<string | undefined> {
  const isRequired = files.includes(name) || name === '.env';
  const stats =
    isRequired || PARSED.test(basename(name)) ? await unlessMissing((isRequired ? stat : lstat)(path)) : undefined;
  if (!stats?.isFile()) return undefined;
  try {
    if (stats.size > MAX_TEXT_BYTES) throw new AenvError('invalid', `${path} is larger than the limit of 1 MiB.`);
    return await readTextFile(path);
  } catch (error) {
    if (isRequired || !(error instanceof AenvError)) throw error;
    return undefined;
  }
}

/** All but `.git`. A `.dockerignore` is about one build's context, so Docker applies it in the guest. */
export async function itemsOf(project: Project): Promise<TarItem[]> {
  const items: TarItem[] = [];
  let bytes = 0;
  async function add(folder: string): Promise<void> {
    for (const entry of await namesIn(join(project.folder, folder))) {
      const name = posix.join(folder, entry);
      const path = join(project.folder, name);
      const stats = await lstat(path);
      if (entry === '.git' || stats.isSocket()) continue;
      const text = await asText(project, name, path);
      items.push(
        text === undefined ? { name, path, stats } : { name, text, mode: stats.isFile() ? stats.mode : undefined },
      );
      bytes += stats.isFile() ? stats.size : 0;
      if (items.length > MAX_FILES || bytes > MAX_BYTES) {
        const remedy = 'move out what the stack does not need';
        throw new AenvError('invalid', `${project.folder} has more than 100,000 files or 2 GiB; ${remedy}.`);
      }
      if (stats.isDirectory()) await add(name);
    }
  }
  await add('').catch((error: unknown) => {
    // A database that ran from this folder leaves such files.
    if (!hasCode(error, 'EACCES')) throw error;
    throw new AenvError('invalid', `${(error as Error).message}; move what you cannot read out of the project.`);
  });
  return items;
}
