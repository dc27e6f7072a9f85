import { mkdtempSync, rmSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { AenvError } from '../domain/errors.ts';
import { ensureInterpreterLayers } from '../host/setup/interpreter.ts';
import { cpuOffersVirtualisation, kvmDevice } from '../host/setup/prerequisites.ts';
import { DOWNLOAD_PACKAGES } from '../host/setup/release.ts';
import { ensurePackages } from '../host/setup/system-packages.ts';
import { workflowBundle } from '../temporal/bundle.ts';
import { ensureLabSystem } from '../test/lab/system.ts';
import { busyboxProgram, muslLoader } from '../test/support/image-systems.ts';
import { iptablesPrograms } from '../test/support/iptables.ts';
import { RELEASE_MISSING, releaseProgram } from '../test/support/release.ts';
import { setUpStack } from '../test/support/stack.ts';
import { systemdFiles } from '../test/support/systemd-image.ts';
import {
  chromiumProgram,
  postgresFiles,
  nfsTools,
  pythonWithOldSdk,
  pythonWithSdk,
  registryProgram,
  s3Program,
  setupOptions,
  toolchain,
  udevFiles,
  umociProgram,
} from '../test/support/toolchain.ts';
import { validators } from '../test/support/validators.ts';
import { cargoTests, staticChecks, vitest, type Check } from './checks.ts';
import { command } from './commands.ts';
import { SETTINGS_PAGE, settingsPage } from './settings-page.ts';
import { allSuites, extraSuites, usualSuites } from './suites.ts';
import { formatTally, NOTHING, sum, type Tally } from './tally.ts';

/** Much of a test's time is waiting, so it takes three suites at once to keep two cores busy. */
const LANES = 3;
/** Chaos, the lab and heavy use each keep a core busy. */
const FULL_LANES = 2;

const INTERPRETER_TEST = 'test/e2e/interpreter.test.ts';
const UBLK_TEST = 'test/integration/blocks-exports.test.ts';
const UPGRADE_TEST = 'test/e2e/upgrade.test.ts';

/** Runs every check, `lanes` at a time and even after one has failed, so that one run shows all that is wrong. */
async function runChecks(checks: Check[], lanes = 1): Promise<Tally> {
  const results = await pLimit(lanes).map(checks, async ({ name, run }) => {
    console.log(`== ${name}`);
    const start = performance.now();
    return { name, tally: await run(), seconds: Math.round((performance.now() - start) / 1000) };
  });
  console.log();
  for (const { name, tally, seconds } of results) {
    console.log(`${tally.failed > 0 ? 'FAILED' : 'ok    '} ${name} (${seconds} s)`);
  }
  // Last, since the end of a long log may be all that is kept.
  for (const failure of results.flatMap(({ tally }) => tally.failures ?? [])) console.log(`\nFAILED ${failure}`);
  return sum(results.map(({ tally }) => tally));
}

function conclude(tally: Tally): number {
  console.log(formatTally(tally));
  return tally.failed > 0 ? 1 : 0;
}

async function setUpTests(): Promise<void> {
  await toolchain();
  await pythonWithSdk();
  await pythonWithOldSdk();
  await registryProgram();
  await s3Program();
  await postgresFiles();
  await busyboxProgram();
  await muslLoader();
  await iptablesPrograms();
  await validators();
  await chromiumProgram();
  await udevFiles();
  await nfsTools();
  await umociProgram();
  await ensurePackages(setupOptions, DOWNLOAD_PACKAGES); // For the tests of downloading.
  await workflowBundle(setupOptions.cacheDir);

  // The launcher's own, so that Vitest and the SDKs' programs start sooner too.
  process.env.NODE_COMPILE_CACHE = join(setupOptions.cacheDir, 'compiled');

  // For `TestServer.withBase`.
  const folder = mkdtempSync(join(tmpdir(), 'aenv-run-'));
  process.once('exit', () => rmSync(folder, { recursive: true, force: true }));
  process.env.AENV_TEST_HOME = join(folder, 'home');
}

/** Each takes minutes, so with Vitest's arguments it is set up only if they select its test. */
async function setUpExtras(args: string[] = []): Promise<void> {
  const filters = args.filter((arg, at) => !arg.startsWith('-') && args[at - 1] !== '-t');
  const runs = (file: string): boolean => filters.length === 0 || filters.some((filter) => file.includes(filter));
  if (runs(INTERPRETER_TEST)) await ensureInterpreterLayers(setupOptions);
  if (['test/e2e/init.test.ts', 'test/e2e/drives.test.ts'].some(runs)) await systemdFiles();
  if (runs('test/e2e/docker.test.ts') || runs('test/e2e/export.test.ts')) await setUpStack();
  if (runs(UBLK_TEST)) await ensureLabSystem(setupOptions);
  if (runs(UPGRADE_TEST) && !RELEASE_MISSING) await releaseProgram();
}

/** Adds cargo's tests and the linters. Some of those take long, so they do not come last. */
const withOtherChecks = (suites: Check[]): Check[] =>
  suites.toSpliced(suites.length / 4, 0, cargoTests(setupOptions), ...staticChecks(setupOptions));

function productionHost(firecracker: string | undefined, args: string[] = []): Check {
  const name = "the lab's production host";
  if (firecracker) {
    const env = { AENV_TEST_LAB: '1', AENV_FIRECRACKER: firecracker };
    return vitest(['--project=lab', ...args], { isolated: true, env }, name);
  }
  async function run(): Promise<Tally> {
    console.log(`Skipped ${name}: set AENV_FIRECRACKER to the path of a static Firecracker program.`);
    return { ...NOTHING, skipped: 1 };
  }
  return { name, run };
}

/** Each gives an exit status. */
const TASKS: Record<string, (args: string[], firecracker?: string) => Promise<number>> = {
  async test(args) {
    await setUpTests();
    if (args.length === 0) return conclude(await runChecks(withOtherChecks(await usualSuites()), LANES));
    // Tests that are asked for by name run even if only `test:full` has them.
    await setUpExtras(args);
    return conclude(await runChecks([vitest(args, { isolated: true })]));
  },

  /** With `--extra`, only what `npm test` lacks. Other arguments name tests, which run at full size. */
  async 'test:full'(args, firecracker) {
    await setUpTests();
    await setUpExtras(args);
    const onlyExtra = args.length === 1 && args[0] === '--extra';
    if (args.length > 0 && !onlyExtra) {
      return conclude(await runChecks([vitest(args, { isolated: true, env: { AENV_TEST_FULL: '1' } })]));
    }
    const checks = onlyExtra ? await extraSuites() : withOtherChecks(await allSuites());
    return conclude(await runChecks([productionHost(firecracker), ...checks], FULL_LANES));
  },

  'test:unit': async (args) => conclude(await vitest(['--project=unit', ...args]).run()),

  async 'test:lab'(args, firecracker) {
    await toolchain();
    await ensureLabSystem(setupOptions);
    const onlyHost = args[0] === 'production-host';
    if (args.length > 0 && !onlyHost) return command([process.execPath, 'test/lab/run.ts', ...args]);
    if (firecracker) {
      await s3Program();
      await postgresFiles();
    }
    const host = productionHost(firecracker, args);
    return conclude(await runChecks(onlyHost ? [host] : [vitest([UBLK_TEST]), host]));
  },

  lint: async () => ((await runChecks(staticChecks(setupOptions))).failed > 0 ? 1 : 0),

  async 'settings-page'() {
    await writeFile(SETTINGS_PAGE, settingsPage());
    return 0;
  },

  async bench(args) {
    await toolchain();
    await s3Program();
    await postgresFiles();
    await registryProgram();
    await busyboxProgram();
    if (!RELEASE_MISSING) await releaseProgram();
    if (!args.includes('--only') || args.includes('console')) await chromiumProgram();
    if (!args.includes('--only') || args.includes('compose')) await setUpStack();
    return command([process.execPath, 'bench/main.ts', ...args], { isolated: true });
  },

  async chaos(args) {
    await toolchain();
    await s3Program();
    await postgresFiles();
    return command(['unshare', '--mount', process.execPath, 'test/chaos/main.ts', ...args], { isolated: true });
  },

  async record() {
    await toolchain();
    await registryProgram();
    await busyboxProgram();
    // The machine's name would otherwise stand in every history.
    const renamed = ['unshare', '--uts', 'sh', '-c', 'hostname sample && exec "$@"', 'sh'];
    return command([...renamed, process.execPath, 'test/samples/record.ts'], { isolated: true });
  },
};

/**
 * A server whose CPU has virtualisation stops if Firecracker does not work. Tests have to pass there too, so they use
 * QEMU unless told otherwise. The benchmark measures Firecracker wherever /dev/kvm opens.
 */
function chooseVmm(task: string): void {
  // The program is then meant for the lab alone, which is there for hosts that cannot run it themselves.
  if (task === 'test:full' && process.env.AENV_VMM !== 'firecracker') delete process.env.AENV_FIRECRACKER;
  if (process.platform !== 'linux' || process.env.AENV_FIRECRACKER || !cpuOffersVirtualisation()) return;
  if (task !== 'bench' || kvmDevice() !== 'open') process.env.AENV_VMM ||= 'qemu';
}

export async function main([name = '', ...args]: string[]): Promise<void> {
  if (!Object.hasOwn(TASKS, name)) {
    throw new AenvError('invalid', `There is no task "${name}": choose one of ${Object.keys(TASKS).join(', ')}.`);
  }
  const firecracker = process.env.AENV_FIRECRACKER;
  chooseVmm(name);
  process.exitCode = await TASKS[name](args, firecracker);
}
