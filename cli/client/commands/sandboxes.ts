// The commands that start, use and look into sandboxes.
import { type Command, InvalidArgumentError, Option } from 'commander';
import { driveOption } from '../drives.ts';
import { addResourceOptions, wholeNumber } from '../resources.ts';
import { calling, metadata, output, seconds, wait } from './common.ts';

const sandboxes = () => import('../sandboxes.ts');
const shell = () => import('../shell.ts');
const transfer = () => import('../transfer.ts');
const timeline = () => import('../timeline.ts');

const user = (): Option => new Option('-u, --user <user>', "act as this user (default: the template's)");

const mount = (): Option =>
  new Option('--volume <path=volume[:ro]>', 'mount a volume there, with :ro read-only; repeatable').argParser(
    (text, given: object[] | undefined) => {
      const [, path, name, readOnly] = /^(\/.*)=([\w-]+)(:ro)?$/s.exec(text) ?? [];
      if (!path) throw new InvalidArgumentError('Write it as /path=volume, or /path=volume:ro.');
      return [...(given ?? []), { name, path, ...(readOnly && { readOnly: true }) }];
    },
  );

export function addUseCommands(program: Command): void {
  const start = program
    .command('start <template>')
    .description('start a sandbox from a template, a snapshot or <id>@<step>, and open a shell in it')
    .option('-d, --detach', 'print its id, and open no shell')
    .addOption(seconds('pause it after this long (default: 300)'))
    .addOption(metadata('label it'))
    .addOption(mount())
    .option('--secure', 'commands and files need its access token (the default)')
    .option('--no-secure', 'commands and files need only its id')
    .addOption(driveOption())
    .option('--cold', 'start from an image, not a template');
  addResourceOptions(start).action(calling(shell, 'start'));

  program
    .command('connect <id>')
    .alias('cn')
    .description('open a shell in a sandbox')
    .addOption(user())
    .action(calling(shell, 'connect'));
  program
    .command('exec <id> <command...>')
    .description('run a program in a sandbox, with this input and output, and exit as it does')
    .addOption(user())
    .option('--service <name>', 'run it in the container of this Compose service')
    .passThroughOptions()
    .action(calling(shell, 'exec'));
  program
    .command('upload <id> <local> <remote>')
    .description('copy a file or a folder into a sandbox, over the files that are there')
    .addOption(user())
    .option('--force', 'also let a folder replace a file')
    .action(calling(transfer, 'upload'));
  program
    .command('download <id> <remote>')
    .argument('[local]', 'where it goes', '.')
    .description('copy a file or a folder out of a sandbox')
    .addOption(user())
    .option('--force', 'replace local files')
    .action(calling(transfer, 'download'));
}

export function addLifecycleCommands(program: Command): void {
  program
    .command('list')
    .alias('ls')
    .description('list running and paused sandboxes, or ended ones')
    .addOption(metadata('only those with this label'))
    .option('--state <states>', 'of running, paused and ended, with commas between')
    .option('--template <template>', 'only those of this template')
    .option('--all-teams', 'those of every team, with the root key')
    .option('--end-reason <reasons>', 'only ended ones with these reasons, with commas between')
    .option('--since <time>', 'only those that ended since then: a time, or an age such as 90m, 12h or 7d')
    .option('--until <time>', 'only those that had ended by then')
    .addOption(output())
    .action(calling(sandboxes, 'list'));
  program.command('pause <id>').description('pause a sandbox').addOption(wait()).action(calling(sandboxes, 'pause'));
  program
    .command('resume <id>')
    .description('resume a sandbox')
    .addOption(seconds('let it run for at least this long (default: 300)'))
    .action(calling(sandboxes, 'resume'));
  program
    .command('timeout <id>')
    .argument('<seconds>', 'counted from now', wholeNumber(0))
    .description("set when a sandbox's time is up")
    .action(calling(sandboxes, 'setDeadline'));
  program
    .command('fork <id>')
    .description('start copies of a running sandbox, and print their ids')
    .option('--count <n>', 'how many (default: 1)', wholeNumber(1))
    .addOption(seconds('their time (default: 300)'))
    .action(calling(sandboxes, 'fork'));
  program
    .command('rollback <id> <snapshot>')
    .description('return a sandbox to a snapshot or to <id>@<step>, keeping its id')
    .action(calling(sandboxes, 'rollback'));
  program
    .command('history <id>')
    .description('show what happened to a sandbox, also after it has ended')
    .addOption(output())
    .action(calling(sandboxes, 'history'));
  program
    .command('delete [id...]')
    .alias('rm')
    .description('end sandboxes')
    .addOption(metadata('end all with this label'))
    .action(calling(sandboxes, 'remove'));
}

export function addTimelineCommands(program: Command): void {
  const shown = {
    steps: "list a sandbox's commands and changes to files, and how each ended",
    logs: "show a sandbox's log",
    metrics: "show a sandbox's use of CPU, memory and disk",
  };
  for (const name of ['steps', 'logs', 'metrics'] as const) {
    program.command(`${name} <id>`).description(shown[name]).addOption(output()).action(calling(timeline, name));
  }
  program
    .command('diff <id>')
    .description('list the files that a sandbox has changed')
    .option('--from <step>', 'since the end of this step (default: the start)', wholeNumber(0))
    .option('--to <step>', 'until the end of this step (default: now)', wholeNumber(0))
    .addOption(new Option('--step <step>', 'in this step').argParser(wholeNumber(1)).conflicts(['from', 'to']))
    .option('--path <path>', 'only at or below this absolute path')
    .addOption(new Option('--patch', 'show the changes to text files').conflicts('output'))
    .addOption(output())
    .action(calling(timeline, 'diff'));
}
