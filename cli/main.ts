import { createRequire } from 'node:module';
import { join } from 'node:path';
import { getSystemErrorMap } from 'node:util';
import { Command } from 'commander';
import { PACKAGE_ROOT } from '../config/package-root.ts';
import { hasCode, messageOf } from '../util/errors.ts';
import { printable } from '../util/printable.ts';
import { addClientCommands } from './client/commands/index.ts';
import { addServerCommands } from './server/commands.ts';

/** What a shell reports for a program whose reader has gone. */
const BROKEN_PIPE = 141;

function describe(error: unknown): string {
  const { errno = 0, path } = Object(error) as NodeJS.ErrnoException;
  const [, reason] = getSystemErrorMap().get(errno) ?? [];
  return reason && path ? `${path}: ${reason}; check the path and its permissions.` : messageOf(error);
}

/** Input that a command never read, or an upload that was refused, would keep this process waiting. */
async function exit(): Promise<never> {
  for (const stream of [process.stdout, process.stderr]) await new Promise((resolve) => stream.write('', resolve));
  process.exit();
}

function createProgram(): Command {
  const { version, description } = createRequire(import.meta.url)(join(PACKAGE_ROOT, 'package.json')) as Record<
    'version' | 'description',
    string
  >;
  const program = new Command('aenv')
    .description(description)
    .version(version)
    .enablePositionalOptions()
    .configureOutput({
      outputError(text, write) {
        const line = text
          .replace(/^error: /, '')
          .trim()
          .replaceAll('\n', ' ');
        write(`aenv: ${printable(line)}${/[.)]$/.test(line) ? '' : '; --help shows the usage.'}\n`);
      },
    });
  addClientCommands(program.commandsGroup('Client commands:'));
  for (const command of program.commands) command.hook('postAction', exit);
  addServerCommands(program.commandsGroup('Server commands:'));
  program.commandsGroup('Other commands:').helpCommand(true);
  return program;
}

/** Runs the command line. `argv` holds the words after `aenv`. */
export async function main(argv: string[]): Promise<void> {
  process.stdout.on('error', (error: Error) => {
    if (!hasCode(error, 'EPIPE')) console.error(`aenv: The output cannot be written: ${error.message}.`);
    process.exitCode ??= hasCode(error, 'EPIPE') ? BROKEN_PIPE : 1;
  });
  try {
    await createProgram().parseAsync(argv, { from: 'user' });
  } catch (error) {
    const lines = describe(error).split('\n').map(printable);
    console.error(process.env.AENV_LOG_LEVEL === 'debug' ? error : `aenv: ${lines.join('\n')}`);
    process.exitCode ||= 1;
    await exit();
  }
}
