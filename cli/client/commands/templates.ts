// The commands that make and manage templates.
import { type Command, Option } from 'commander';
import { driveOption } from '../drives.ts';
import { addResourceOptions, wholeNumber } from '../resources.ts';
import { calling, output, seconds } from './common.ts';

const templates = () => import('../templates.ts');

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

export function addTemplateCommands(program: Command): void {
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
  addBuildOptions(pull).action(calling(() => import('../pull.ts'), 'pull'));

  const imports = program.command('import').description('watch and cancel what `pull --from-file` has begun');
  imports
    .command('watch <id>')
    .description('follow an import, and list its failures')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(() => import('../imports.ts'), 'watch'));
  imports
    .command('cancel <id>')
    .description('start no more of its pulls')
    .action(calling(() => import('../imports.ts'), 'cancel'));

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
  addBuildOptions(build).action(calling(() => import('../build.ts'), 'build'));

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
