// The code interpreter's image. It is assembled here, since a guest may have no network and be many times slower.
import { glob, readdir, readFile, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import { ensureBaseFiles } from './base.ts';
import { cleanEnvironment } from './debian.ts';
import { checkCanAssemble, ensureLayer, ensureProgramsLayer } from './image-layers.ts';
import { readSources } from './sources.ts';
import type { Job, SetupOptions } from './step.ts';
import { ensurePackages } from './system-packages.ts';
import { packTree, unpackTree } from './trees.ts';

const SOURCE = resolve(PACKAGE_ROOT, 'templates/interpreter');
const REQUIREMENTS = join(SOURCE, 'requirements.txt');

/** Those of `base`. */
const [PYTHON, GLIBC_MINOR] = ['3.11', 36];
const PACKAGES = `usr/local/lib/python${PYTHON}/dist-packages`;
const PLATFORMS = [
  ...Array.from({ length: GLIBC_MINOR - 16 }, (_, older) => `manylinux_2_${GLIBC_MINOR - older}_x86_64`),
  'manylinux2014_x86_64',
];

const PACKAGE_STEPS = {
  // Test suites that nothing imports.
  unused: ['pandas/tests', '{scipy,sklearn,skimage,sympy,networkx,xarray}/**/tests'],
  commands: [
    // Matplotlib lists the fonts at its first import.
    ['python3', '-c', 'import matplotlib.font_manager'],
    ['chmod', '--recursive', 'a+rwX', '/usr/local'],
  ],
  made: ['usr/local', 'root'],
};

const PROGRAM = 'usr/local/bin/aenv-interpreter';

/** Code runs as root, as in E2B's template, and commands as `user`. */
export const INTERPRETER_START = ['sudo', '--preserve-env', '--set-home', `/${PROGRAM}`];

/** The host's pip fetches, because it knows the way to an index. The guest's installs, and compiles the byte code. */
async function installPackages(job: Job, root: string): Promise<void> {
  const wheels = join(root, 'tmp/wheels');
  const target = [`--python-version=${PYTHON}`, ...PLATFORMS.map((platform) => `--platform=${platform}`)];
  const wanted = ['--no-deps', '--only-binary=:all:', '--requirement', REQUIREMENTS];
  await job.run('pip3', ['download', ...target, ...wanted, '--dest', wheels]);

  const inGuest = (command: string[]): Promise<string> => job.run('chroot', [root, ...command], cleanEnvironment());
  const files = (await readdir(wheels)).map((name) => `/tmp/wheels/${name}`);
  await inGuest(['pip3', 'install', '--no-index', '--no-cache-dir', ...files]);
  const unused = [];
  for await (const path of glob(PACKAGE_STEPS.unused, { cwd: join(root, PACKAGES) })) unused.push(path);
  for (const path of unused) await rm(join(root, PACKAGES, path), { recursive: true, force: true });
  for (const command of PACKAGE_STEPS.commands) await inGuest(command);
}

async function ensurePackagesLayer(options: SetupOptions, base: string): Promise<string> {
  const step = {
    name: 'interpreter-packages',
    title: "Installing the code interpreter's packages",
    inputs: [PYTHON, PACKAGE_STEPS, await readFile(REQUIREMENTS, 'utf8')],
    needs: () => ensurePackages(options, { 'python3-pip': ['pip3'] }),
  };
  return ensureLayer(options, step, async (job, tar) => {
    const root = await unpackTree(job, base);
    await installPackages(job, root);
    await packTree(job, root, tar, PACKAGE_STEPS.made);
  });
}

async function ensureServerLayer(options: SetupOptions): Promise<string> {
  const modules = [...(await readSources(SOURCE))].filter(([path]) => /\.(py|mjs)$/.test(path));
  const files = new Map(modules.map(([path, data]) => [join(PACKAGES, path), data]));
  files.set(PROGRAM, await readFile(join(SOURCE, 'aenv-interpreter')));
  const step = { name: 'interpreter-server', title: "Packing the code interpreter's server" };
  return ensureProgramsLayer(options, step, files, [PROGRAM, join(PACKAGES, 'aenv_interpreter')]);
}

/** The image's layers as tars, lowest first. When the cache has them, this needs no network. */
export async function ensureInterpreterLayers(options: SetupOptions): Promise<string[]> {
  checkCanAssemble();
  const base = await ensureBaseFiles(options);
  return [base, await ensurePackagesLayer(options, base), await ensureServerLayer(options)];
}
