import type { Command } from 'commander';
import type { Settings } from '../../domain/settings.ts';
import type { Toolchain } from '../../domain/toolchain.ts';

async function setUp(): Promise<{ settings: Settings; toolchain: Toolchain }> {
  const settings = (await import('./home.ts')).loadSettings();
  const { ensureToolchain } = await import('../../setup/index.ts');
  return { settings, toolchain: await ensureToolchain(settings) };
}

/** Each loads its code only when it runs, so that the client commands start quickly. */
export function addServerCommands(program: Command): void {
  program
    .command('serve')
    .description('set up this machine, and run Temporal, the front door and a worker on it')
    .action(async () => {
      const { settings, toolchain } = await setUp();
      const { serve } = await import('./serve.ts');
      // Calls that were cut off by the stop may still hold timers.
      process.exit(await serve(settings, toolchain));
    });

  program
    .command('api')
    .description('run a front door of a fleet')
    .action(async () => {
      const settings = (await import('./home.ts')).loadSettings();
      process.exit(await (await import('./api.ts')).runApi(settings));
    });

  program
    .command('worker')
    .description('set up this machine, and run it as a host of a fleet')
    .action(async () => {
      const { settings, toolchain } = await setUp();
      process.exit(await (await import('./worker.ts')).runWorker(settings, toolchain));
    });

  program
    .command('setup')
    .description('fetch and build all that serving needs, after which it needs no network')
    .action(async () => {
      const { settings } = await setUp();
      await (await import('../../worker/bundle.ts')).workflowBundle(settings.cacheDir);
      console.error('Set-up is complete.');
    });

  program
    .command('env')
    .description("print the variables that point E2B's SDKs at this machine's server")
    .action(async () => (await import('./env.ts')).printEnv());
}
