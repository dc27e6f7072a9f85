// Declares the client commands. Each loads its code only when it runs, so that all of them start quickly.
import { Argument, type Command } from 'commander';
import { COMPLETION_SCRIPTS, completions } from '../completion.ts';
import { addKeyCommands, addNodeCommands, addTeamCommands, addUsageCommands } from './admin.ts';
import { addLifecycleCommands, addTimelineCommands, addUseCommands } from './sandboxes.ts';
import { addSecretCommands, addSnapshotCommands, addVolumeCommands } from './stored.ts';
import { addTemplateCommands } from './templates.ts';

export function addClientCommands(program: Command): void {
  program
    .command('auth')
    .description("store a server's URL and API key, and ask for what no flag or variable gives")
    .option('--url <url>', 'or AENV_URL')
    .option('--key, --api-key <key>', 'or AENV_API_KEY')
    .action(async (options: { url?: string; apiKey?: string }) => (await import('../auth.ts')).auth(options));
  addTemplateCommands(program);
  addUseCommands(program);
  addLifecycleCommands(program);
  addTimelineCommands(program);
  addSnapshotCommands(program);
  addVolumeCommands(program);
  addSecretCommands(program);
  addUsageCommands(program);
  addNodeCommands(program);
  addKeyCommands(program);
  addTeamCommands(program);

  program
    .command('completion')
    .description("print a shell's completion script")
    .addArgument(new Argument('<shell>').choices(Object.keys(COMPLETION_SCRIPTS)))
    .action((name: keyof typeof COMPLETION_SCRIPTS) => void process.stdout.write(COMPLETION_SCRIPTS[name]));
  program.command('__complete [words...]', { hidden: true }).action((words: string[]) => {
    const found = completions(program, words);
    process.stdout.write(found.map((word) => `${word}\n`).join(''));
    process.exitCode = found.length > 0 ? 0 : 1;
  });
}
