// What `npm test` has set up before vitest starts. With that done, none of these needs the network.
import { existsSync, globSync } from 'node:fs';
import { chown, mkdir, readdir, realpath, rename, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { execa } from 'execa';
import { defaultCacheDir, ensurePackages, ensureStep, ensureToolchain } from '../../host/setup/index.ts';
import { findProgram } from '../../host/setup/programs.ts';
import { installFromConda } from '../../host/setup/release.ts';
import { type Job, resultPath, type Step } from '../../host/setup/step.ts';
import { withPackageLists } from '../../host/setup/system-packages.ts';
import type { Toolchain } from '../../host/setup/toolchain.ts';

const PYTHON_SDK = ['e2b==2.68.0', 'e2b-code-interpreter==2.11.15'];
/** The last interpreter that ignores `E2B_SANDBOX_URL`, on the last SDK whose HTTP client is httpx's own. */
const OLD_PYTHON_SDK = ['e2b==2.37.1', 'e2b-code-interpreter==2.8.1'];
const POSTGRESQL = 'postgresql=17';
const SEAWEEDFS = 'seaweedfs=4.18';

/** For the single steps of host/setup, such as `ensureNative(setupOptions, 'blockd')`. */
export const setupOptions = { cacheDir: defaultCacheDir() };

export const toolchain = (): Promise<Toolchain> =>
  ensureToolchain({
    ...setupOptions,
    vmm: process.env.AENV_VMM === 'qemu' ? 'qemu' : 'auto',
    firecracker: process.env.AENV_FIRECRACKER || undefined,
    jailer: process.env.AENV_JAILER || undefined,
  });

export async function pythonWithVenv(): Promise<string> {
  const check = 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))';
  const onPath = findProgram('python3');
  if (onPath && !(await execa(onPath, ['-c', check], { reject: false })).failed) return onPath;
  await ensurePackages(setupOptions, { 'python3-venv': ['/usr/share/doc/python3-venv'] });
  return '/usr/bin/python3';
}

async function pythonWith(name: string, packages: string[]): Promise<string> {
  const folder = await ensureStep(setupOptions, {
    name,
    title: "Installing E2B's Python SDK",
    inputs: packages,
    needs: pythonWithVenv,
    async build({ draft, run }, python) {
      await run(python, ['-m', 'venv', draft]);
      await run(join(draft, 'bin/python'), ['-m', 'pip', 'install', ...packages]);
    },
  });
  return join(folder, 'bin/python');
}

/** A Python interpreter that can import E2B's SDK. */
export const pythonWithSdk = (): Promise<string> => pythonWith('python-sdk', PYTHON_SDK);

export const pythonWithOldSdk = (): Promise<string> => pythonWith('old-python-sdk', OLD_PYTHON_SDK);

/** Without installing them. */
async function unpackPackages({ scratch, run }: Omit<Job, 'draft'>, names: string[], folder: string): Promise<void> {
  await withPackageLists(run, () => run('apt-get', ['download', ...names], { cwd: scratch }));
  for (const archive of await readdir(scratch)) await run('dpkg', ['--extract', archive, folder], { cwd: scratch });
}

/** The files of udev, and of a package whose own rule reads every block device. */
export async function udevFiles(): Promise<string> {
  const names = ['udev', 'bcache-tools'];
  const build = (job: Job): Promise<void> => unpackPackages(job, names, job.draft);
  return realpath(await ensureStep(setupOptions, { name: 'udev', title: 'Fetching udev', inputs: names, build }));
}

/** For `nfs-ls`, `nfs-cat` and `nfs-cp`, an NFS client that needs no mount. */
export const nfsTools = (): Promise<void> => ensurePackages(setupOptions, { 'libnfs-utils': ['/usr/bin/nfs-cp'] });

/** A container registry's server. It is only unpacked, because its package starts a service on every interface. */
export async function registryProgram(): Promise<string> {
  const folder = await ensureStep(setupOptions, {
    name: 'registry',
    title: 'Fetching a container registry',
    inputs: 'docker-registry',
    async build({ draft, scratch, run }) {
      await unpackPackages({ scratch, run }, ['docker-registry'], 'files');
      await rename(join(scratch, 'files/usr/bin/docker-registry'), join(draft, 'docker-registry'));
    },
  });
  return join(folder, 'docker-registry');
}

/** The OCI project's own tool for unpacking images. */
export async function umociProgram(): Promise<string> {
  const folder = await ensureStep(setupOptions, {
    name: 'umoci',
    title: 'Fetching umoci',
    inputs: 'umoci',
    async build({ draft, scratch, run }) {
      await unpackPackages({ scratch, run }, ['umoci'], 'files');
      await rename(join(scratch, 'files/usr/bin/umoci'), join(draft, 'umoci'));
    },
  });
  return join(folder, 'umoci');
}

/** SeaweedFS's `weed`, which serves S3. Undefined on a machine with neither that program nor micromamba. */
export async function s3Program(): Promise<string | undefined> {
  const step: Step<undefined> = {
    name: 'seaweedfs',
    title: 'Fetching SeaweedFS',
    inputs: SEAWEEDFS,
    build: (job) => installFromConda(job, join(job.draft, 'conda'), [SEAWEEDFS]),
  };
  if (!existsSync(resultPath(setupOptions, step)) && !findProgram('micromamba')) return findProgram('weed');
  return join(await ensureStep(setupOptions, step), 'conda/bin/weed');
}

export const POSTGRES_PASSWORD = 'only-for-the-tests';

/** PostgreSQL refuses to run as root, so root's tests run it as `nobody`. */
export const UNPRIVILEGED =
  process.getuid() === 0 ? { uid: 65_534, gid: 65_534 } : { uid: process.getuid(), gid: process.getgid() };

/** The folder of PostgreSQL's programs: Debian's if they are installed, or else conda-forge's, or else Debian's. */
async function postgresPrograms(): Promise<string> {
  const debian = (): string | undefined => globSync('/usr/lib/postgresql/*/bin/initdb').sort().at(-1);
  const step: Step<undefined> = {
    name: 'postgresql',
    title: 'Fetching PostgreSQL',
    inputs: POSTGRESQL,
    build: (job) => installFromConda(job, join(job.draft, 'conda'), [POSTGRESQL]),
  };
  if (!debian() && (existsSync(resultPath(setupOptions, step)) || findProgram('micromamba'))) {
    return join(await ensureStep(setupOptions, step), 'conda/bin');
  }
  if (!debian()) await ensurePackages(setupOptions, { postgresql: ['/usr/share/doc/postgresql'] });
  return dirname(debian());
}

/** PostgreSQL's programs, and a new cluster's files, since copying those is much quicker than `initdb`. */
export async function postgresFiles(): Promise<{ bin: string; template: string }> {
  const bin = await postgresPrograms();
  // Its default order is a language's, as on most servers, so that a column that relies on bytes has to say so.
  const flags = ['--username=aenv', '--auth=scram-sha-256', '--encoding=UTF8', '--no-sync'];
  flags.push('--locale=C', '--locale-provider=icu', '--icu-locale=en');
  const folder = await ensureStep(setupOptions, {
    name: 'postgresql-cluster',
    title: 'Making a PostgreSQL cluster',
    inputs: [bin, flags, POSTGRES_PASSWORD],
    async build({ draft, scratch }) {
      const [data, password] = [join(draft, 'data'), join(scratch, 'password')];
      await writeFile(password, POSTGRES_PASSWORD);
      await mkdir(data);
      await chown(data, UNPRIVILEGED.uid, UNPRIVILEGED.gid);
      await execa(join(bin, 'initdb'), [...flags, `--pwfile=${password}`, data], { ...UNPRIVILEGED, cwd: '/' });
    },
  });
  return { bin, template: join(folder, 'data') };
}

/** Debian's. On Ubuntu that package is a snap, so any browser of the family that is on `PATH` comes first. */
export async function chromiumProgram(): Promise<string> {
  const found = (): string | undefined =>
    ['chromium', 'chromium-browser', 'google-chrome'].map((name) => findProgram(name)).find(Boolean);
  if (!found()) await ensurePackages(setupOptions, { chromium: ['chromium'] });
  return found();
}

/** Kernel arguments. Under emulation these two defences cost most of a command's time. */
export const QUICK_GUEST = ['norandmaps', 'mitigations=off'];
