// Declares the client commands. Each loads its code only when it runs, so that all of them start quickly.
import { Argument, type Command, InvalidArgumentError, Option } from 'commander';
import type { Api } from './api.ts';
import { COMPLETION_SCRIPTS, completions } from './completion.ts';
import { driveOption } from './drives.ts';
import { addTeamOptions } from './quotas.ts';
import { addResourceOptions, wholeNumber } from './resources.ts';

const sandboxes = () => import('./sandboxes.ts');
const shell = () => import('./shell.ts');
const transfer = () => import('./transfer.ts');
const templates = () => import('./templates.ts');
const snapshots = () => import('./snapshots.ts');
const imageExports = () => import('./exports.ts');
const timeline = () => import('./timeline.ts');
const nodes = () => import('./nodes.ts');
const keys = () => import('./keys.ts');
const teams = () => import('./teams.ts');
const volumes = () => import('./volumes.ts');
const volumeTransfer = () => import('./volume-transfer.ts');
const secrets = () => import('./team-secrets.ts');

/** An action that calls a module's function with the server, and then the command's arguments and options. */
const calling =
  <Name extends string>(load: () => Promise<Record<Name, (api: Api, ...args: never[]) => Promise<void>>>, name: Name) =>
  async (...args: unknown[]): Promise<void> => {
    const [module, { Api }, { findCredentials }] = await Promise.all([
      load(),
      import('./api.ts'),
      import('./credentials.ts'),
    ]);
    await module[name](
      new Api(await findCredentials(process.env), process.env.AENV_TEAM),
      ...(args.slice(0, -1) as never[]),
    );
  };

const output = (): Option =>
  new Option('-o, --output <format>', 'by default a table on a terminal, and JSON elsewhere').choices([
    'table',
    'json',
  ]);

const seconds = (description: string): Option =>
  new Option('--timeout <seconds>', description).argParser(wholeNumber(1));

const user = (): Option => new Option('-u, --user <user>', "act as this user (default: the template's)");

const wait = (): Option => new Option('--wait', 'wait until it is durable, and so survives its node');

const metadata = (description: string): Option =>
  new Option('--metadata <key=value>', `${description}; repeatable`).argParser(
    (text, given: string[][] | undefined) => {
      const pairs = given ?? [];
      const [, key, value] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
      if (key === undefined || value === undefined) throw new InvalidArgumentError('Write it as key=value.');
      if (pairs.some(([known]) => known === key)) throw new InvalidArgumentError('Give each key once.');
      return [...pairs, [key, value]];
    },
  );

const mount = (): Option =>
  new Option('--volume <path=volume[:ro]>', 'mount a volume there, with :ro read-only; repeatable').argParser(
    (text, given: object[] | undefined) => {
      const [, path, name, readOnly] = /^(\/.*)=([\w-]+)(:ro)?$/s.exec(text) ?? [];
      if (!path) throw new InvalidArgumentError('Write it as /path=volume, or /path=volume:ro.');
      return [...(given ?? []), { name, path, ...(readOnly && { readOnly: true }) }];
    },
  );

const addBuildOptions = (command: Command): Command =>
  addResourceOptions(command)
    .option('--max-cpu <n>', 'the most CPUs that a sandbox may ask for', wholeNumber(1))
    .option('--max-mem <MiB>', 'the most memory that a sandbox may ask for', wholeNumber(1))
    .addOption(driveOption())
    .option('--init', "run the image's systemd as PID 1, and with it the enabled services")
    .option('--start-cmd <command>', 'a shell command to leave running in the template')
    .option('--ready-cmd <command>', 'a shell command to retry until it succeeds, before the template is saved')
    .addOption(
      new Option('--probe <port>', 'wait until this port accepts a connection')
        .argParser(wholeNumber(1, 65_535))
        .conflicts('readyCmd'),
    )
    .option('-d, --detach', 'do not wait for the build')
    .addOption(seconds('stop waiting after this long').conflicts('detach'));

function addTemplateCommands(program: Command): void {
  const pull = program
    .command('pull [image]')
    .description('make a template from an image: a name, or the path of an OCI layout or a `docker save` archive')
    .option('--name <name>', "the template's name (default: the last part of the image's, with its tag)")
    .addOption(
      new Option(
        '--from-file <path>',
        'pull the images in a file, one on each line, that have no template yet',
      ).conflicts(['name', 'drive', 'init', 'startCmd', 'readyCmd', 'probe']),
    )
    .option('--concurrency <n>', 'how many of those to pull at once (default: 4)', wholeNumber(1, 64));
  addBuildOptions(pull).action(calling(() => import('./pull.ts'), 'pull'));

  const imports = program.command('import').description('watch and cancel what `pull --from-file` has begun');
  imports
    .command('watch <id>')
    .description('follow an import, and list its failures')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(() => import('./imports.ts'), 'watch'));
  imports
    .command('cancel <id>')
    .description('start no more of its pulls')
    .action(calling(() => import('./imports.ts'), 'cancel'));

  const repeated = (text: string, all: string[] = []): string[] => [...all, text];
  const build = program
    .command('build [dockerfile]')
    .description('make a template from a Dockerfile, a folder that holds one, or a Compose project')
    .requiredOption('--name <name>', "the template's name")
    .option('--image <image>', 'use this image in place of the one in FROM')
    .option('-f, --file <path>', 'the Dockerfile, when the argument is the context')
    .option('--build-arg <name=value>', 'set an ARG; repeatable', repeated)
    .option(
      '--secret <id=name,src=file>',
      'a secret for RUN --mount, from a file or env=VARIABLE; repeatable',
      repeated,
    )
    .option('--target <stage>', 'the stage that becomes the template (default: the last)')
    .addOption(
      new Option('--compose <path>', 'a Compose file or its folder, whose stack the template runs; repeatable')
        .argParser(repeated)
        .conflicts(['image', 'file', 'buildArg', 'secret', 'target', 'startCmd', 'readyCmd', 'probe', 'init']),
    )
    .option('--profile <name>', 'with --compose, also start the services of this profile; repeatable', repeated)
    .option('--env <name=value>', 'with --compose, set a variable for its files; repeatable', repeated)
    .option('--no-cache', 'run every step again');
  addBuildOptions(build).action(calling(() => import('./build.ts'), 'build'));

  const template = program.command('template').alias('templates').description('list, watch and delete templates');
  template
    .command('list')
    .alias('ls')
    .description('list templates')
    .addOption(output())
    .action(calling(templates, 'list'));
  template
    .command('watch <template>')
    .description("follow a template's latest build")
    .addOption(seconds('stop waiting after this long'))
    .action(calling(templates, 'watch'));
  template
    .command('publish <template...>')
    .description('let every team start templates and build on them')
    .action(calling(templates, 'publish'));
  template
    .command('unpublish <template...>')
    .description('keep templates to their own team again')
    .action(calling(templates, 'unpublish'));
  template
    .command('delete <template...>')
    .alias('rm')
    .description('delete templates; their sandboxes go on')
    .action(calling(templates, 'remove'));
}

function addUseCommands(program: Command): void {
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

function addLifecycleCommands(program: Command): void {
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

function addTimelineCommands(program: Command): void {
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

function addSnapshotCommands(program: Command): void {
  const snapshot = program.command('snapshot').alias('snap').description('create, list, export and delete snapshots');
  snapshot
    .command('create <id>')
    .description('save a sandbox as a snapshot that others can start from')
    .option('--name <name>', "the snapshot's name")
    .addOption(wait())
    .action(calling(snapshots, 'create'));
  snapshot
    .command('list')
    .alias('ls')
    .description('list snapshots')
    .option('--sandbox-id <id>', 'only those of this sandbox')
    .addOption(output())
    .action(calling(snapshots, 'list'));
  snapshot
    .command('retry <snapshot>')
    .description('store a snapshot or a paused sandbox again, after that has failed')
    .addOption(wait())
    .action(calling(snapshots, 'retry'));
  snapshot
    .command('delete <snapshot...>')
    .alias('rm')
    .description('delete snapshots')
    .action(calling(snapshots, 'remove'));
  snapshot
    .command('export <snapshot> <destination>')
    .description('write a snapshot, a template or a checkpoint as an OCI image, to a registry or a file.tar')
    .option('--force', 'replace a tag that stands for another image, or the file')
    .option('--tag <image>', "the image's name in the file (default: localhost/ and the file's name)")
    .option('-d, --detach', 'do not wait for the export')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(imageExports, 'start'));

  const exported = program.command('export').description('list, follow and stop what `snapshot export` has begun');
  exported
    .command('list')
    .alias('ls')
    .description('list exports')
    .addOption(output())
    .action(calling(imageExports, 'list'));
  exported
    .command('watch <id> [file]')
    .description('follow an export, and save its archive')
    .option('--force', 'replace the file')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(imageExports, 'watch'));
  exported
    .command('delete <id...>')
    .alias('rm')
    .description('cancel exports that run, or delete those that have ended and their archives')
    .action(calling(imageExports, 'remove'));
}

function addVolumeCommands(program: Command): void {
  const volume = program.command('volume').description('create, list, delete and fill volumes');
  volume
    .command('create <name>')
    .description('make an empty volume')
    .option('--size-mb <MiB>', 'the most that it may hold (default: 65536)', wholeNumber(1))
    .action(calling(volumes, 'create'));
  volume.command('list').alias('ls').description('list volumes').addOption(output()).action(calling(volumes, 'list'));
  volume
    .command('delete <volume...>')
    .alias('rm')
    .description('delete volumes that no sandbox has mounted, with their files')
    .action(calling(volumes, 'remove'));
  volume
    .command('upload <volume> <local>')
    .argument('[remote]', 'where it goes', '/')
    .description('copy a file or a folder into a volume, over the files that are there')
    .option('--uid <n>', 'the owner of what it makes', wholeNumber(0))
    .option('--gid <n>', 'their group', wholeNumber(0))
    .action(calling(volumeTransfer, 'upload'));
  volume
    .command('download <volume> <remote>')
    .argument('[local]', 'where it goes', '.')
    .description('copy a file or a folder out of a volume')
    .option('--force', 'replace local files')
    .action(calling(volumeTransfer, 'download'));
}

function addSecretCommands(program: Command): void {
  const secret = program.command('secret').description('set, list and delete the secrets that header rules use');
  secret
    .command('set <name>')
    .description('store a secret, or replace its value, from standard input')
    .option('--from-file <path>', 'read the value from this file')
    .addOption(metadata('label it, in place of the labels that it has'))
    .action(calling(secrets, 'set'));
  secret.command('list').alias('ls').description('list secrets').addOption(output()).action(calling(secrets, 'list'));
  secret.command('delete <secret...>').alias('rm').description('delete secrets').action(calling(secrets, 'remove'));
}

function addNodeCommands(program: Command): void {
  const node = program.command('node').description("list, drain and remove the fleet's hosts");
  node.command('list').alias('ls').description('list nodes').addOption(output()).action(calling(nodes, 'list'));
  node
    .command('drain <name>')
    .description("move a node's sandboxes to others, and wait until all that it holds is durable")
    .option('-d, --detach', 'do not wait')
    .action(calling(nodes, 'drain'));
  node
    .command('remove <name>')
    .alias('rm')
    .description('declare a node lost now, so that its sandboxes with checkpoints go on elsewhere')
    .option('--force', 'also if it answers and is not empty')
    .action(calling(nodes, 'remove'));
  node.command('undrain <name>').description('let a node take sandboxes again').action(calling(nodes, 'undrain'));
}

function addKeyCommands(program: Command): void {
  const key = program.command('key').description('add, list and revoke API keys, with the root key');
  key
    .command('add <name>')
    .description('make a key, and print it this once')
    .option('--team <team>', 'the team that it acts for (default: default)')
    .option('--read-only', 'it may list and read, but change nothing and run no command')
    .action(calling(keys, 'add'));
  key.command('list').alias('ls').description('list the added keys').addOption(output()).action(calling(keys, 'list'));
  key.command('revoke <name>').alias('rm').description('end a key on every API server').action(calling(keys, 'revoke'));
}

function addTeamCommands(program: Command): void {
  const team = program.command('team').description('add, list, change and remove teams, with the root key');
  addTeamOptions(team.command('add <name>').description('add a team')).action(calling(teams, 'add'));
  team
    .command('list')
    .alias('ls')
    .description('list the teams, with their use and quotas')
    .addOption(output())
    .action(calling(teams, 'list'));
  addTeamOptions(team.command('set <name>').description("change a team's quotas, or what its pulls may use")).action(
    calling(teams, 'set'),
  );
  team
    .command('kill <name>')
    .description("kill all of a team's sandboxes, paused ones too")
    .action(calling(teams, 'kill'));
  team
    .command('remove <name>')
    .alias('rm')
    .description('remove a team that has no sandbox, template or volume, with its keys, secrets and webhooks')
    .action(calling(teams, 'remove'));
}

function addUsageCommands(program: Command): void {
  const usage = () => import('./usage.ts');
  program
    .command('usage')
    .description("add up the team's hours, ends and stored bytes, or with the root key every team's")
    .option('--by <group>', 'team, key, template or metadata.<key>', 'team')
    .option('--since <time>', 'a time, or an age such as 90m, 12h or 7d (default: 30 days before --until)')
    .option('--until <time>', 'a time or an age (default: now)')
    .addOption(output().choices(['table', 'json', 'csv']))
    .action(calling(usage, 'usage'));
  program
    .command('audit')
    .description('list administrative changes, with the root key')
    .option('--since <time>', 'a time, or an age such as 90m, 12h or 7d')
    .option('--until <time>', 'a time or an age')
    .option('--key <name>', 'only the calls of this key')
    .addOption(output())
    .action(calling(usage, 'audit'));
}

export function addClientCommands(program: Command): void {
  program
    .command('auth')
    .description("store a server's URL and API key, and ask for what no flag or variable gives")
    .option('--url <url>', 'or AENV_URL')
    .option('--key, --api-key <key>', 'or AENV_API_KEY')
    .action(async (options: { url?: string; apiKey?: string }) => (await import('./auth.ts')).auth(options));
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
