import { createRequire } from 'node:module';
import { Command } from 'commander';
import { z } from 'zod';
import { messageOf } from '../domain/errors.ts';
import { addServerCommands } from './server/commands.ts';

const Package = z.object({ version: z.string(), description: z.string() });

/** Runs the command line. `argv` holds the words after `aenv`. */
export async function main(argv: string[]): Promise<void> {
  const { version, description } = Package.parse(createRequire(import.meta.url)('../../package.json'));
  const program = new Command('aenv').description(description).version(version);
  addServerCommands(program);
  try {
    await program.parseAsync(argv, { from: 'user' });
  } catch (error) {
    console.error(process.env.AENV_LOG_LEVEL === 'debug' ? error : `aenv: ${messageOf(error)}`);
    process.exit(1);
  }
}
