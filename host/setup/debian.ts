import { chmod, mkdir, readdir, readFile, writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import type { RunOptions } from './command.ts';
import type { Job } from './step.ts';
import type { Packages } from './system-packages.ts';

export const DEBIAN_SUITE = 'bookworm';
export const BOOTSTRAP_PACKAGES: Packages = { mmdebstrap: ['mmdebstrap'], mount: ['mount'] };

// The archive's public keys come with the package, because Ubuntu 22.04's copy of Debian's keyring predates them.
const KEYS = resolve(PACKAGE_ROOT, 'host/setup/debian-12-keys.asc');
const DROP_SIGNED_BY = String.raw`sed -i 's/ \[signed-by=[^]]*\]//' "$1/etc/apt/sources.list"`;
/** The part of this host's apt configuration that says how to reach an archive. */
const ROUTE_SETTING = /^Acquire::(https?::Proxy|Check-Valid-Until|Check-Date|ForceIPv[46])/i;

/** Nothing of the caller's environment may shape a guest's files, except the way to the network. */
export function cleanEnvironment(): RunOptions {
  const proxies = Object.entries(process.env).filter(([name]) => /^(https?|no)_proxy$/i.test(name));
  const env = Object.fromEntries(proxies.map(([name, value]) => [name, value ?? '']));
  return { cleanEnv: true, env: { ...env, PATH: '/usr/sbin:/usr/bin:/sbin:/bin', HOME: '/root' } };
}

/**
 * Makes a Debian system from the archive that mmdebstrap defaults to, and returns its folder. Its
 * /etc/apt/apt.conf.d/99mmdebstrap holds settings of this host.
 */
export async function bootstrap({ scratch, run }: Job, args: string[], suite = DEBIAN_SUITE): Promise<string> {
  const [root, keys, settings] = [join(scratch, 'root'), join(scratch, 'keys'), join(scratch, 'host.conf')];
  await mkdir(keys);
  await writeFile(join(keys, 'debian.asc'), await readFile(KEYS));
  // apt checks signatures as a user of its own.
  await Promise.all([chmod(scratch, 0o755), chmod(keys, 0o755), chmod(join(keys, 'debian.asc'), 0o644)]);
  const hostSettings = (await run('apt-config', ['dump'], { capture: true })).split('\n');
  const lines = [...hostSettings.filter((line) => ROUTE_SETTING.test(line)), 'Acquire::Retries "3";', ''];
  await writeFile(settings, lines.join('\n'));
  const flags = ['--mode=root', `--keyring=${keys}`, `--aptopt=${settings}`, `--setup-hook=${DROP_SIGNED_BY}`];
  await run('mmdebstrap', [...flags, ...args, suite, root], { ...cleanEnvironment(), lifetime: 'contained' });
  return root;
}

/** Unpacks the package that `metapackage` currently stands for, without its dependencies, and returns the folder. */
export async function unpackCurrent(job: Job, metapackage: string): Promise<string> {
  const { scratch, run } = job;
  // The smallest system that mmdebstrap makes has all that apt needs to look at the archive.
  const root = await bootstrap(job, ['--variant=extract', '--include=base-files', '--skip=cleanup/apt/lists']);
  const config = join(scratch, 'apt.conf');
  const status = join(root, 'var/lib/dpkg/status');
  await mkdir(join(root, 'var/lib/dpkg'), { recursive: true });
  await writeFile(status, '');
  await writeFile(
    config,
    `Dir "${root}"; Dir::State::Status "${status}"; Dir::Etc::TrustedParts "${scratch}/keys"; APT::Sandbox::User "root";\n`,
  );
  const { env } = cleanEnvironment();
  const apt = { cleanEnv: true, env: { ...env, APT_CONFIG: config }, cwd: scratch };
  await run('apt-get', ['update', '--error-on=any'], apt);
  const relations = await run('apt-cache', ['depends', metapackage], { ...apt, capture: true });
  await run('apt-get', ['download', /^\s*Depends: (\S+)/m.exec(relations)?.[1] ?? metapackage], apt);
  const unpacked = join(scratch, 'package');
  for (const name of await readdir(scratch)) {
    if (name.endsWith('.deb')) await run('dpkg', ['--extract', join(scratch, name), unpacked]);
  }
  return unpacked;
}
