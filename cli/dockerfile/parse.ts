import { DockerfileParser } from 'dockerfile-ast';
import { AenvError } from '../../domain/errors.ts';
import { messageOf } from '../../util/errors.ts';
import { escapeRegExp, expand, splitWords } from './words.ts';

const KEYWORDS = `ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER ONBUILD RUN SHELL STOPSIGNAL
  USER VOLUME WORKDIR`.split(/\s+/);
const WITH_FLAGS = ['ADD', 'COPY', 'FROM', 'HEALTHCHECK', 'RUN'];
const NEVER_TRIGGERS = ['FROM', 'MAINTAINER', 'ONBUILD'];
const WITH_HEREDOCS = ['ADD', 'COPY', 'RUN'];
const STANDARD_SYNTAX = /^(docker\.io\/)?docker\/dockerfile(-upstream)?([:@]|$)/;
const HEREDOC = /^\d*<<(-?)([^<]+)$/;

export interface Heredoc {
  /** The word that opens it, such as `<<-"EOF"`. */
  marker: string;
  name: string;
  /** Without the leading tabs that `<<-` removes. */
  content: string;
  isQuoted: boolean;
}

export interface Instruction {
  /** Such as `Dockerfile:7`. */
  place: string;
  keyword: string;
  /** The last value of each. */
  flags: Map<string, string>;
  /** In order, with those that repeat. */
  allFlags: [name: string, value: string][];
  /** What follows the keyword and the flags, on one line. */
  rest: string;
  heredocs: Heredoc[];
  /** It follows ONBUILD, so it runs in a stage that starts from this one. */
  isTrigger: boolean;
}

export interface Dockerfile {
  name: string;
  escape: string;
  instructions: Instruction[];
}

class PlacedError extends AenvError {}

/** Gives an error the place in the Dockerfile that caused it, unless it has one. */
export function placed(place: string, error: unknown): AenvError {
  if (error instanceof PlacedError) return error;
  const kind = error instanceof AenvError ? error.kind : 'failed';
  return new PlacedError(kind, `${place}: ${messageOf(error)}`, { cause: error });
}

export const invalid = (message: string): AenvError => new AenvError('invalid', message);

export function allowFlags({ keyword, flags }: Instruction, ...allowed: string[]): void {
  const other = [...flags.keys()].find((name) => !allowed.includes(name));
  if (other) throw new AenvError('unsupported', `${keyword} --${other} is not supported; remove it.`);
}

export const flagValues = ({ allFlags }: Instruction, name: string): string[] =>
  allFlags.flatMap(([other, value]) => (other === name ? value : []));

/** The arguments, if they are written as a JSON array. */
export function jsonForm(text: string): string[] | undefined {
  let list: unknown;
  try {
    list = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (!Array.isArray(list)) return undefined;
  if (list.every((item) => typeof item === 'string')) return list;
  throw invalid('a JSON array may hold only strings; put each item in double quotes.');
}

/** The words of an instruction, where `<< EOF` counts as one. */
export function wordsOf(text: string, escape: string): string[] {
  const words: string[] = [];
  for (const word of splitWords(text, escape)) {
    const joins = /^\d*<<-?$/.test(words.at(-1) ?? '') && /^["'\\]?[a-z_]/i.test(word);
    words.push(joins ? `${words.pop() ?? ''}${word}` : word);
  }
  return words;
}

function joinLines(lines: string[], escape: string): string {
  const continuation = new RegExp(`(?<!${escapeRegExp(escape)})${escapeRegExp(escape)}[ \\t]*$`);
  const kept = lines.filter((line) => !/^\s*(#|$)/.test(line));
  return kept.map((line) => line.replace(continuation, '')).join('');
}

function splitInstruction(text: string, escape: string, isTrigger = false): Omit<Instruction, 'place' | 'heredocs'> {
  const [, first = '', others = ''] = /^(\S*)\s*(.*)$/s.exec(text.trim()) ?? [];
  const keyword = first.toUpperCase();
  if (!KEYWORDS.includes(keyword)) {
    throw invalid(`"${first}" is not an instruction; check its spelling, and that the line above ends in ${escape}.`);
  }
  if (isTrigger && NEVER_TRIGGERS.includes(keyword)) throw invalid(`${keyword} cannot follow ONBUILD; remove it.`);
  if (keyword === 'ONBUILD' && others !== '') return splitInstruction(others, escape, true);
  const allFlags: Instruction['allFlags'] = [];
  let rest = others;
  while (WITH_FLAGS.includes(keyword) && rest.startsWith('--')) {
    const [word = ''] = splitWords(rest, escape);
    rest = rest.slice(word.length).trimStart();
    if (word === '--') break;
    const [name = '', ...value] = word.slice(2).split('=');
    allFlags.push([name, value.join('=')]);
  }
  if (rest === '') throw invalid(`${keyword} has no arguments; add them.`);
  return { keyword, flags: new Map(allFlags), allFlags, rest, isTrigger };
}

/** Takes the bodies out of `lines`, from `start` on, and leaves blank lines in their place. */
function takeHeredocs(rest: string, lines: string[], start: number): Heredoc[] {
  let from = start;
  return wordsOf(rest, '\\').flatMap((marker) => {
    const [, dash, word] = HEREDOC.exec(marker) ?? [];
    if (word === undefined || word === '-') return [];
    const name = expand(word.replaceAll('$', '\\$'), { variables: new Map(), escape: '\\' });
    const body = lines.slice(from).map((line) => (dash ? line.replace(/^\t+/, '') : line));
    const length = body.indexOf(name);
    if (length < 0)
      throw invalid(`the here-document never ends; add a line that holds only ${name}, with no spaces around it.`);
    lines.fill('', from, (from += length + 1));
    const content = body.slice(0, length).map((line) => `${line}\n`);
    return [{ marker, name, content: content.join(''), isQuoted: /["'\\]/.test(word) }];
  });
}

function escapeOf(text: string, name: string): string {
  const parsed = DockerfileParser.parse(/^([ \t]*#.*\n)*/.exec(text)?.[0] ?? '');
  for (const directive of parsed.getDirectives()) {
    const [key, value] = [directive.getName().toLowerCase(), directive.getValue()];
    const place = `${name}:${directive.getRange().start.line + 1}`;
    if (key === 'escape' && !/^[\\`]$/.test(value)) throw placed(place, invalid('the escape must be \\ or `.'));
    if (key === 'syntax' && !STANDARD_SYNTAX.test(value)) {
      throw placed(place, new AenvError('unsupported', `the syntax ${value} is not supported; use docker/dockerfile.`));
    }
  }
  return parsed.getEscapeCharacter();
}

/**
 * The first and last line of each instruction. Unlike Docker, the library starts a here-document inside quotes and
 * continues a line after an escaped escape, so it is shown neither.
 */
function extents(lines: string[], escape: string): [first: number, last: number][] {
  const misread = new RegExp(`<<|${escapeRegExp(escape)}{2}(?=[ \\t]*$)`, 'gm');
  return DockerfileParser.parse(
    lines
      .join('\n')
      .replace(misread, '__')
      .replace(/[^\S\n]/g, ' '),
  )
    .getInstructions()
    .map((instruction) => [instruction.getRange().start.line, instruction.getRange().end.line]);
}

/** `text` has no byte-order mark, and its lines end in LF. `name` is for messages. */
export function parseDockerfile(text: string, name: string): Dockerfile {
  const escape = escapeOf(text, name);
  const lines = text.split('\n');
  const instructions: Instruction[] = [];
  let found = extents(lines, escape);
  for (let extent = found[0]; extent; extent = found[instructions.length]) {
    const [first, last] = extent;
    const place = `${name}:${first + 1}`;
    try {
      const parts = splitInstruction(joinLines(lines.slice(first, last + 1), escape), escape);
      const mayHaveHeredocs = WITH_HEREDOCS.includes(parts.keyword) && !jsonForm(parts.rest);
      const heredocs = mayHaveHeredocs ? takeHeredocs(parts.rest, lines, last + 1) : [];
      if (heredocs.length > 0) found = extents(lines, escape);
      instructions.push({ place, ...parts, heredocs });
    } catch (error) {
      throw placed(place, error);
    }
  }
  return { name, escape, instructions };
}

/** One of an image's ONBUILD instructions, without that word. It counts as standing at `place`, the image's FROM. */
export function parseTrigger(text: string, place: string): Instruction[] {
  try {
    const { instructions } = parseDockerfile(`ONBUILD ${text.replaceAll('\r\n', '\n')}`, '');
    return instructions.map((instruction) => ({ ...instruction, place }));
  } catch (error) {
    throw placed(place, invalid(`the image has a bad ONBUILD: ${messageOf(error).replace(/^:\d+: /, '')}`));
  }
}
