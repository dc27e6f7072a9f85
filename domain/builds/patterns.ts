// The patterns of COPY.
import { AenvError } from '../errors.ts';
import { quoted } from '../images/reference.ts';

export const WILDCARD = /[*?[]/;
const ANY_FOLDERS = '**';

/** One part of a path, as Go's `filepath.Match` reads it: a wildcard also matches a leading dot. */
export function matcherOf(pattern: string): RegExp {
  const literal = (text: string): string => text.replace(/[$()*+.?[\\\]^{|}]/g, '\\$&');
  const source = pattern.replace(/\\(.)|\[[^\]]+\]|./gsu, (token, escaped: string | undefined) => {
    if (token === '*' || token === '?') return token === '*' ? '.*' : '.';
    return escaped === undefined && token.startsWith('[') && token.length > 1 ? token : literal(escaped ?? token);
  });
  try {
    return new RegExp(`^${source.replace(/(\.\*)+/g, '.*')}$`, 's');
  } catch (cause) {
    throw new AenvError('invalid', `${quoted(pattern)} is not a valid pattern.`, { cause });
  }
}

/** The pattern that matches just this path. */
export const literalPattern = (path: string): string =>
  path.replace(/[^/]+/g, (name) => (WILDCARD.test(name) ? name.replace(/[*?[\\]/g, '\\$&') : name));

/** Nothing lies above the root, so `..` stops there. */
function namesOf(path: string): string[] {
  const names: string[] = [];
  for (const name of path.split('/')) {
    if (name === '..') names.pop();
    else if (name !== '' && name !== '.') names.push(name);
  }
  return names;
}

/** A pattern for a whole path, in which `**` stands for any number of folders. What a folder matches, its content does. */
class PathPattern {
  readonly #parts: (RegExp | typeof ANY_FOLDERS)[];

  constructor(pattern: string) {
    this.#parts = namesOf(pattern).flatMap((name, index, names) => {
      if (name === ANY_FOLDERS) return index < names.length - 1 ? ANY_FOLDERS : matcherOf('*');
      return name.startsWith(ANY_FOLDERS) ? [ANY_FOLDERS, matcherOf(name)] : matcherOf(name);
    });
  }

  /** `below` means that only something within `path` could match. */
  match(path: string): 'yes' | 'below' | 'no' {
    const parts = this.#parts;
    /** How many parts may have been used up. */
    let positions = new Set([0]);
    for (const name of namesOf(path)) {
      if (positions.has(parts.length)) break;
      const next = new Set<number>();
      // The loop also visits what it adds.
      for (const at of positions) {
        const part = parts[at];
        if (part === ANY_FOLDERS) {
          next.add(at);
          positions.add(at + 1);
        } else if (part?.test(name)) next.add(at + 1);
      }
      positions = next;
    }
    if (positions.has(parts.length)) return 'yes';
    return positions.size > 0 ? 'below' : 'no';
  }
}

/** Chooses among the paths in a folder. Of the `exclude` patterns the last that matches holds, and `!` brings back. */
export class PathFilter {
  readonly #include: PathPattern;
  readonly #exclude: { pattern: PathPattern; isException: boolean }[];

  constructor({ include = '', exclude = [] }: { include?: string; exclude?: string[] } = {}) {
    this.#include = new PathPattern(include);
    this.#exclude = exclude
      .map((text) => ({ text: text.replace(/^!/, ''), isException: text.startsWith('!') }))
      .filter(({ text }) => namesOf(text).length > 0)
      .map(({ text, isException }) => ({ pattern: new PathPattern(text), isException }));
  }

  keeps(path: string): boolean {
    return this.#include.match(path) === 'yes' && !this.#excludes(path);
  }

  mayKeepWithin(folder: string): boolean {
    if (this.#include.match(folder) === 'no') return false;
    return (
      !this.#excludes(folder) ||
      this.#exclude.some(({ pattern, isException }) => isException && pattern.match(folder) !== 'no')
    );
  }

  #excludes(path: string): boolean {
    return this.#exclude.findLast(({ pattern }) => pattern.match(path) === 'yes')?.isException === false;
  }
}

/** For `COPY --parents`: the folder that is left out of the copied paths, which `/./` ends, and the rest. */
export function splitAtPivot(source: string): { base: string; include: string } {
  const at = source.indexOf('/./');
  return at < 0 ? { base: '/', include: source } : { base: source.slice(0, at + 1), include: source.slice(at + 3) };
}
