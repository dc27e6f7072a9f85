// Docker's rules for quotes, escapes and variables in an instruction's arguments.
import { AenvError } from '../../domain/errors.ts';

export type Variables = ReadonlyMap<string, string>;

const NAME = /^(?:\d+|[@*#?$!-]|[\p{L}\p{N}_]+)/u;
const MODIFIER = /^(?::?[-+?]|##?|%%?|\/\/?)/;

const invalid = (message: string): AenvError => new AenvError('invalid', message);

export const escapeRegExp = (text: string): string => text.replace(/[$()*+.?[\\\]^{|}]/g, '\\$&');

/** Splits at white space outside quotes. The words keep their quotes and escapes. */
export function splitWords(text: string, escape: string): string[] {
  const escaped = `${escapeRegExp(escape)}.`;
  return text.match(new RegExp(`(?:${escaped}|'[^']*'|"(?:${escaped}|[^"])*?"|\\S)+`, 'gs')) ?? [];
}

/** A flag's value without its quotes. Docker takes those off before it looks for variables. */
export const unquoted = (word: string): string =>
  word.replace(
    /\\(.)|'([^']*)'|"((?:\\.|[^"\\])*)"/gs,
    (_, escaped?: string, single?: string, double = '') => escaped ?? single ?? String(double).replace(/\\(.)/gs, '$1'),
  );

/** Splits at commas. A field in double quotes may hold them, and `""` for a quote. */
export const csvFields = (text: string): string[] =>
  [...`,${text}`.matchAll(/,(?:"((?:[^"]|"")*)"(?=,|$)|([^,]*))/g)].map(
    ([, inQuotes, plain = '']) => inQuotes?.replaceAll('""', '"') ?? plain,
  );

function patternSource(pattern: string): string {
  const translate = (part: string): string => ({ '*': '.*', '?': '.' })[part] ?? escapeRegExp(part.slice(-1));
  return pattern.replace(/\\?./gs, translate);
}

/** `${name#pattern}` and its three relatives. */
function trimmed(value: string, modifier: string, pattern: string): string {
  const whole = new RegExp(`^${patternSource(pattern)}$`, 's');
  const lengths = Array.from({ length: value.length + 1 }, (_, length) => length);
  if (modifier.length === 2) lengths.reverse();
  if (modifier.startsWith('#')) return value.slice(lengths.find((length) => whole.test(value.slice(0, length))) ?? 0);
  return value.slice(0, value.length - (lengths.find((length) => whole.test(value.slice(value.length - length))) ?? 0));
}

interface Rules {
  variables: Variables;
  escape: string;
  /** In a here-document, quotes are ordinary characters. */
  plainQuotes?: boolean;
}

class Expansion {
  readonly #text: string;
  readonly #rules: Rules;
  #at = 0;

  constructor(text: string, rules: Rules) {
    this.#text = text;
    this.#rules = rules;
  }

  /** Reads up to `stop`, or without one to the end. In a pattern, an escape stays in place. */
  read(stop?: string, isPattern = false): string {
    const { escape, plainQuotes } = this.#rules;
    let result = '';
    for (let char = this.#next(); char !== stop; char = this.#next()) {
      if (char === undefined) throw invalid(`a "\${" lacks its "${stop ?? ''}"; add it.`);
      if (char === '$') result += this.#variable();
      else if (char === escape) result += (isPattern ? '\\' : '') + (this.#next() ?? '');
      else if ((char === '"' || char === "'") && !plainQuotes) result += this.#quoted(char);
      else result += char;
    }
    return result;
  }

  #next(): string | undefined {
    return this.#text[this.#at++];
  }

  #take(pattern: RegExp): string | undefined {
    const taken = pattern.exec(this.#text.slice(this.#at))?.[0];
    this.#at += taken?.length ?? 0;
    return taken;
  }

  #quoted(quote: string): string {
    const { escape } = this.#rules;
    let result = '';
    for (let char = this.#next(); char !== quote; char = this.#next()) {
      if (char === undefined) throw invalid(`a ${quote} is never closed; close it, or escape it with ${escape}.`);
      if (quote === "'") result += char;
      else if (char === '$') result += this.#variable();
      else if (char === escape && ['"', '$', escape].includes(this.#text[this.#at] ?? '')) result += this.#next() ?? '';
      else result += char;
    }
    return result;
  }

  #variable(): string {
    const braced = this.#take(/^\{/);
    const name = this.#take(NAME);
    const value = name && this.#rules.variables.get(name);
    if (!braced) return name === undefined ? '$' : (value ?? '');
    if (name && this.#take(/^\}/)) return value ?? '';
    const modifier = name && this.#take(MODIFIER);
    if (!modifier) throw invalid(`"\${${name ?? ''}" must be followed by "}" or a modifier such as ":-".`);
    return this.#modified(name, value, modifier);
  }

  #modified(name: string, value: string | undefined, modifier: string): string {
    if (/^[#%]/.test(modifier)) return trimmed(value ?? '', modifier, this.read('}', true));
    if (modifier.startsWith('/')) {
      const pattern = new RegExp(patternSource(this.read('/', true)), modifier === '//' ? 'gs' : 's');
      const replacement = this.read('}');
      return (value ?? '').replace(pattern, () => replacement);
    }
    const word = this.read('}');
    const isSet = value !== undefined && !(modifier.startsWith(':') && value === '');
    if (modifier.endsWith('+')) return isSet ? word : '';
    if (isSet) return value;
    if (modifier.endsWith('-')) return word;
    throw invalid(`${name} ${word ? `is needed (${word})` : 'is needed'}; set it with --build-arg.`);
  }
}

/** Replaces variables, and removes quotes and escapes. */
export const expand = (text: string, rules: Rules): string => new Expansion(text, rules).read();
