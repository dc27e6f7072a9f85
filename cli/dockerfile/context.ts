import type { Stats } from 'node:fs';
import { lstat, readlink, realpath } from 'node:fs/promises';
import { join, posix } from 'node:path';
import { readTextFile } from '../../config/text-file.ts';
import { PathFilter, WILDCARD } from '../../domain/builds/patterns.ts';
import { hasCode, unlessMissing } from '../../util/errors.ts';
import { namesIn, type TarItem } from '../client/tar.ts';
import { IgnoreRules, namePattern } from './ignore.ts';
import { invalid } from './parse.ts';

const MAX_LINKS = 40;

const partsOf = (source: string): string[] => posix.join('/', source).split('/').filter(Boolean);

/** What a source of a COPY names, once links are followed. */
export interface Match {
  name: string;
  /** On this machine. */
  path: string;
  stats: Stats;
  /** A folder's content, named relative to the folder. */
  content: TarItem[];
}

/** The folder that COPY reads from. Nothing outside it can be reached, whether by `..` or by a link. */
export class BuildContext {
  readonly #root: string;
  readonly #rules: IgnoreRules;

  constructor(root: string, rules: IgnoreRules) {
    this.#root = root;
    this.#rules = rules;
  }

  /** An ignore file that is named after the Dockerfile wins over the context's. */
  static async open(folder: string, dockerfile: string): Promise<BuildContext> {
    const root = await realpath(folder);
    for (const path of [`${dockerfile}.dockerignore`, join(root, '.dockerignore')]) {
      const text = await unlessMissing(readTextFile(path));
      if (text !== undefined) return new BuildContext(root, new IgnoreRules(text, posix.basename(path)));
    }
    return new BuildContext(root, new IgnoreRules('', ''));
  }

  /** A pattern may match nothing, as under Docker; a plain path may not. `filter` chooses within each folder. */
  async find(source: string, filter = new PathFilter()): Promise<Match[]> {
    if (!WILDCARD.test(source)) return [await this.get(source, filter)];
    const matches: Match[] = [];
    for (const path of await this.#glob(partsOf(source))) {
      const match = await this.#match(path, filter);
      if (match) matches.push(match);
    }
    return matches;
  }

  /** `source` is a plain path, whatever its characters. */
  async get(source: string, filter = new PathFilter()): Promise<Match> {
    const path = partsOf(source).join('/');
    const match = await this.#match(path, filter);
    if (match) return match;
    throw invalid(
      this.#rules.ignores(path)
        ? `${source} is excluded by .dockerignore; remove that rule, or add an exception.`
        : `${source} is not in the build context ${this.#root}; check the path.`,
    );
  }

  async #glob(parts: string[]): Promise<string[]> {
    let paths = [''];
    for (const part of parts) {
      const pattern = namePattern(part);
      const next: string[] = [];
      for (const path of paths) {
        const folder = await this.#resolve(path);
        const names = folder?.stats.isDirectory() ? await namesIn(join(this.#root, folder.path)) : [];
        next.push(...names.filter((name) => pattern.test(name)).map((name) => posix.join(path, name)));
      }
      paths = next;
    }
    return paths;
  }

  async #match(given: string, filter: PathFilter): Promise<Match | undefined> {
    const found = await this.#resolve(given);
    if (!found) return undefined;
    const { path, stats } = found;
    const content = stats.isDirectory() ? await this.#contentOf(path, '', filter) : [];
    if (content.length === 0 && this.#rules.ignores(path)) return undefined;
    return { name: posix.basename(given), path: join(this.#root, path), stats, content };
  }

  /** Follows links as if the context were the root of the file system. */
  async #resolve(given: string): Promise<{ path: string; stats: Stats } | undefined> {
    const ahead = given.split('/');
    let [path, links] = ['', 0];
    try {
      for (let name = ahead.shift(); name !== undefined; name = ahead.shift()) {
        const next = posix.join('/', path, name).slice(1);
        if (!(await lstat(join(this.#root, next))).isSymbolicLink()) {
          path = next;
          continue;
        }
        if (this.#rules.ignores(next)) return undefined;
        if (++links > MAX_LINKS) throw invalid(`the links at ${given} form a loop; remove it.`);
        const target = await readlink(join(this.#root, next));
        if (target.startsWith('/')) path = '';
        ahead.unshift(...target.split('/'));
      }
      return { path, stats: await lstat(join(this.#root, path)) };
    } catch (error) {
      if (hasCode(error, 'ENOENT', 'ENOTDIR')) return undefined;
      throw error;
    }
  }

  async #contentOf(folder: string, prefix: string, filter: PathFilter): Promise<TarItem[]> {
    if (this.#rules.ignores(folder) && !this.#rules.mayKeepWithin(folder)) return [];
    const items: TarItem[][] = [];
    for (const name of await namesIn(join(this.#root, folder))) {
      const relative = posix.join(folder, name);
      const path = join(this.#root, relative);
      const stats = await lstat(path);
      const enters = stats.isDirectory() && filter.mayKeepWithin(prefix + name);
      const below = enters ? await this.#contentOf(relative, `${prefix}${name}/`, filter) : [];
      if (stats.isSocket() || (below.length === 0 && this.#rules.ignores(relative))) continue;
      // A folder that only leads to what is chosen gets no entry, so one that the image has keeps its owner and mode.
      items.push(filter.keeps(prefix + name) ? [{ name: prefix + name, path, stats }] : [], below);
    }
    return items.flat();
  }
}
