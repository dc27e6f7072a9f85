import { type Command, Option } from 'commander';
import { addSettingFlags, type Flags } from '../../config/settings/flags.ts';
import type { LoadedSettings } from '../../config/settings/load.ts';
import type { Settings } from '../../config/settings/schema.ts';
import { DOCKER_TEMPLATE } from '../../domain/docker-template.ts';
import type { Toolchain } from '../../host/setup/toolchain.ts';
import { addResourceOptions } from '../client/resources.ts';
import type { DoctorOptions } from '../doctor/index.ts';
import type { AssembledOptions } from './assembled.ts';
import type { EnvOptions } from './env.ts';

async function setUp(settings: Settings): Promise<Toolchain> {
  const { ensureToolchain, prepareUblk } = await import('../../host/setup/index.ts');
  const toolchain = await ensureToolchain(settings);
  await prepareUblk(settings);
  return toolchain;
}

/** Gives `command` a flag for each setting, and runs it with the settings from all sources. */
function withSettings(command: Command, run: (loaded: LoadedSettings) => Promise<void>): void {
  addSettingFlags(command).action(async (flags: Flags) => {
    const { loadSettings, errorAsWritten } = await import('../../config/settings/load.ts');
    const loaded = await loadSettings(flags, process.env);
    for (const warning of loaded.warnings) console.error(`aenv: ${warning}`);
    await run(loaded).catch((error: unknown) => {
      throw errorAsWritten(error, loaded.given);
    });
  });
}

const addImageOptions = (command: Command): Command =>
  addResourceOptions(command)
    .addOption(new Option('--save <file>', 'only write the image, for a server with no network').conflicts('fromFile'))
    .option('--from-file <file>', 'use the image that --save wrote, which needs no network and no root');

/** Each loads its code only when it runs, so that the client commands start quickly. */
export function addServerCommands(program: Command): void {
  const command = (name: string, description: string): Command => program.command(name).description(description);

  withSettings(
    command('serve', 'set up this machine, and run Temporal, the API server and a worker on it'),
    async ({ settings }) => {
      const toolchain = await setUp(settings);
      // Calls that were cut off by the stop may still hold timers.
      process.exit(await (await import('./serve.ts')).serve(settings, toolchain));
    },
  );

  withSettings(command('api', 'run an API server of a fleet'), async ({ settings }) => {
    process.exit(await (await import('../../api/main.ts')).runApi(settings));
  });

  withSettings(command('worker', 'set up this machine, and run it as a host of a fleet'), async ({ settings }) => {
    const toolchain = await setUp(settings);
    process.exit(await (await import('../../worker/main.ts')).runWorker(settings, toolchain));
  });

  withSettings(
    command('setup', 'fetch and build all that serving needs, after which it needs no network'),
    async ({ settings }) => {
      await setUp(settings);
      await (await import('../../temporal/bundle.ts')).workflowBundle(settings.cacheDir);
      console.error('Set-up is complete.');
    },
  );

  addImageOptions(command('interpreter', "assemble the code interpreter's image here, and make it a template"))
    .option('--name <name>', "the template's name", 'code-interpreter-v1')
    .action(async (options: AssembledOptions) => (await import('./interpreter.ts')).buildInterpreter(options));

  addImageOptions(command('docker', 'assemble an image that runs Docker here, and make it a template'))
    .option('--name <name>', "the template's name", DOCKER_TEMPLATE)
    .action(async (options: AssembledOptions) => (await import('./docker.ts')).buildDocker(options));

  const doctor = command('doctor', 'check this machine and the settings, and say how to mend what is wrong')
    .addOption(
      new Option('--role <role>', 'the command to check for').choices(['serve', 'worker', 'api']).default('serve'),
    )
    .addOption(new Option('-o, --output <format>').choices(['table', 'json']).default('table'));
  withSettings(doctor, async (loaded) => {
    process.exitCode = await (await import('../doctor/index.ts')).doctor(loaded, doctor.opts<DoctorOptions>());
  });

  const env = command('env', "print the variables that point E2B's SDKs at this machine's server").option(
    '--domain-only',
    'have them find it by E2B_DOMAIN alone, without E2B_API_URL and E2B_SANDBOX_URL',
  );
  withSettings(env, async (loaded) => (await import('./env.ts')).printEnv(loaded, env.opts<EnvOptions>()));
}
