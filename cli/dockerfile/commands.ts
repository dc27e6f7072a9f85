// The instructions that hold a command: RUN, CMD, ENTRYPOINT and HEALTHCHECK.
import { allowFlags, type Instruction, invalid, jsonForm, wordsOf } from './parse.ts';

/** Runs `$1` as a file of the interpreter that follows it. /dev/shm is no part of the disk. */
const RUN_SCRIPT = 'f=/dev/shm/script.$$; printf %s "$1" >"$f" || exit; shift; "$@" "$f"; s=$?; rm -f "$f"; exit $s';

export const shellQuoted = (argv: string[]): string =>
  argv.map((word) => (/^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`)).join(' ');

export const argvOf = (text: string, shell: string[]): string[] => jsonForm(text) ?? [...shell, text];

export function runArgv({ rest, heredocs }: Instruction, shell: string[]): string[] {
  const [first] = heredocs;
  if (!first) {
    const argv = argvOf(rest, shell);
    if (argv.length === 0) throw invalid('RUN has no command; add one.');
    return argv;
  }
  if (wordsOf(rest, '\\').length > 1) {
    return [...shell, [rest, ...heredocs.map(({ content, name }) => content + name)].join('\n')];
  }
  const [, interpreter, argument] = /^#![ \t]*(\S+)[ \t]*(.*?)[ \t]*\n/.exec(first.content) ?? [];
  if (!interpreter) return [...shell, first.content];
  return ['/bin/sh', '-c', RUN_SCRIPT, 'sh', first.content, interpreter, ...(argument ? [argument] : [])];
}

/** Undefined for `HEALTHCHECK NONE`. */
export function healthArgv(instruction: Instruction, shell: string[]): string[] | undefined {
  allowFlags(instruction, 'interval', 'timeout', 'start-period', 'start-interval', 'retries');
  if (instruction.rest.toUpperCase() === 'NONE') return undefined;
  const command = /^cmd\s+(.+)$/is.exec(instruction.rest)?.[1];
  if (!command) throw invalid('write HEALTHCHECK NONE, or HEALTHCHECK CMD and a command.');
  return argvOf(command, shell);
}
