import { createHash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { glob, mkdir, mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { root } from '../bin/lib/launch.js';
import { NATIVE_WORKSPACE } from '../host/setup/native.ts';
import { ensureRust } from '../host/setup/rust.ts';
import { exclusively, type SetupOptions } from '../host/setup/step.ts';
import { unlessMissing } from '../util/errors.ts';
import { command, packageProgram, type CommandOptions } from './commands.ts';
import { SOURCE_FOLDERS } from './folder-rule.js';
import { selectsInstallTest, withInstalls } from './installs.ts';
import { pythonChecks } from './python-checks.ts';
import { cargoTally, NOTHING, withStatus, type Tally } from './tally.ts';

export interface Check {
  name: string;
  run: () => Promise<Tally>;
}

/** Runs `work` with what cargo needs to check this checkout, in a target folder that all checkouts share. */
async function withCargo<T>(options: SetupOptions, work: (cargo: CommandOptions) => Promise<T>): Promise<T> {
  const rust = await ensureRust({ ...options, linters: true });
  const cargo = { cwd: NATIVE_WORKSPACE, env: { ...rust, CARGO_TARGET_DIR: join(options.cacheDir, 'cargo-checks') } };
  return exclusively(options, 'cargo-checks', async () => {
    // Cargo goes by file times, so it would take another checkout's builds for this one's.
    const owner = join(options.cacheDir, 'cargo-checks.owner');
    if ((await unlessMissing(readFile(owner, 'utf8'))) !== NATIVE_WORKSPACE) {
      await rm(owner, { force: true });
      const status = await command(['cargo', 'clean', '--quiet', '--locked', '--workspace'], cargo);
      if (status === 0) await writeFile(owner, NATIVE_WORKSPACE);
    }
    return work(cargo);
  });
}

const CACHE = join(root, 'node_modules/.cache/aenv');

/** ESLint's cache goes by each file alone, but its typed rules also see that file's imports. So any change of types empties it. */
async function eslintCache(): Promise<string> {
  const patterns = [
    ...SOURCE_FOLDERS.map((folder) => `${folder}/**/*.{ts,tsx}`),
    'scripts/*.js',
    '{package-lock,tsconfig,console/tsconfig}.json',
  ];
  const files = [];
  for await (const file of glob(patterns, { cwd: root })) files.push(file);
  const hash = createHash('sha256');
  for (const file of files.sort()) hash.update(file).update(await readFile(join(root, file)));
  const path = join(CACHE, 'eslint', hash.digest('hex'));
  if (!existsSync(path)) await rm(dirname(path), { recursive: true, force: true });
  await mkdir(dirname(path), { recursive: true });
  return path;
}

export function staticChecks(options: SetupOptions): Check[] {
  const cargo = (line: string) => () => withCargo(options, (cargo) => command(['cargo', ...line.split(' ')], cargo));
  const cached = (path: string): string[] => ['--cache', '--cache-strategy=content', `--cache-location=${path}`];
  const tsc = (project: string, cache: string) => () =>
    command([
      ...packageProgram('tsc'),
      '--project',
      project,
      '--noEmit',
      '--incremental',
      '--tsBuildInfoFile',
      join(CACHE, cache),
    ]);
  const checks = {
    Prettier: () =>
      command([...packageProgram('prettier'), '--check', '--log-level=warn', ...cached(join(CACHE, 'prettier')), '.']),
    ESLint: async () => command([...packageProgram('eslint'), '--max-warnings=0', ...cached(await eslintCache()), '.']),
    tsc: tsc('.', 'tsc'),
    // It has a browser's globals in place of Node's.
    'tsc for the console': tsc('console', 'tsc-console'),
    ...pythonChecks(options),
    rustfmt: cargo('fmt --all --check'),
    clippy: cargo('clippy --quiet --locked --workspace --all-targets -- -D warnings'),
  };
  return Object.entries(checks).map(([name, run]) => ({ name, run: async () => withStatus(NOTHING, await run()) }));
}

export const cargoTests = (options: SetupOptions): Check => ({
  name: 'cargo test',
  run: () =>
    withCargo(options, async (cargo) => {
      const test = ['cargo', 'test', '--quiet', '--locked', '--workspace'];
      // Building may have to fetch crates; the tests themselves get no network.
      if ((await command([...test, '--no-run'], cargo)) !== 0) return withStatus(NOTHING, 1);
      let output = '';
      const onOutput = (text: string): void => {
        output += text;
        process.stdout.write(text);
      };
      const status = await command([...test, '--offline', '--no-fail-fast'], { ...cargo, isolated: true, onOutput });
      return withStatus(cargoTally(output), status);
    }),
});

export const vitest = (args: string[], options: CommandOptions = {}, name = 'vitest'): Check => ({
  name,
  async run() {
    const folder = await mkdtemp(join(tmpdir(), 'aenv-test-'));
    const file = join(folder, 'tally.json');
    const logs = join(folder, 'logs');
    const reporters = ['--reporter=default', '--reporter=./scripts/tally-reporter.ts'];
    const test = (env = {}): Promise<number> =>
      command([...packageProgram('vitest'), 'run', ...reporters, ...args], {
        ...options,
        env: { ...options.env, ...env, AENV_TALLY: file, AENV_TEST_LOGS: logs },
      });
    const status = await (selectsInstallTest(args) ? withInstalls(test) : test());
    const counts = await unlessMissing(readFile(file, 'utf8'));
    const tally = withStatus(counts ? (JSON.parse(counts) as Tally) : NOTHING, status);
    if (tally.failed > 0 && existsSync(logs)) {
      return { ...tally, failures: [...(tally.failures ?? []), `${name}: its servers' logs are in ${logs}`] };
    }
    await rm(folder, { recursive: true });
    return tally;
  },
});
