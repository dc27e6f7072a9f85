import fs from 'fs';
import path from 'path';
import { findProgram, reported, run, SetupError, withLock } from './steps.js';

const packagesIn = (lockFile) => JSON.parse(fs.readFileSync(lockFile, 'utf8')).packages;

/** npm leaves out an optional package that wants a newer Node, so the binaries for this platform count as required. */
function isRequired({ dev, optional, devOptional, os = [], cpu = [], libc = ['glibc'] }, development) {
  if ((dev || devOptional) && !development) return false;
  return !optional || (os.includes(process.platform) && cpu.includes(process.arch) && libc.includes('glibc'));
}

/** Compares the lock file with the record that npm writes when an install has finished. */
export function areInstalled(root, { development }) {
  const record = path.join(root, 'node_modules/.package-lock.json');
  if (!fs.existsSync(record)) return false;
  const installed = packagesIn(record);
  return Object.entries(packagesIn(path.join(root, 'package-lock.json'))).every(([name, wanted]) => {
    if (name in installed) return installed[name].version === wanted.version;
    return name === '' || !isRequired(wanted, development);
  });
}

export async function ensureDependencies(root, options) {
  if (areInstalled(root, options)) return;
  const npm = findProgram('npm');
  if (!npm) throw new SetupError('npm is not on PATH: install it, and try again.');
  try {
    fs.accessSync(root, fs.constants.W_OK);
  } catch {
    throw new SetupError(`The packages in ${root} are missing or stale: run \`npm ci\` there as the folder's owner.`);
  }
  // npm must run under this Node, and here, even when we are part of a global install or a dry run.
  const env = { ...process.env, PATH: `${path.dirname(process.execPath)}${path.delimiter}${process.env.PATH}` };
  const flags = ['--global=false', '--dry-run=false', '--prefix', root, '--include=dev', '--ignore-scripts'];
  await reported('Installing npm packages', () =>
    withLock(root, async () => {
      if (!areInstalled(root, options)) await run(npm, ['ci', ...flags], { cwd: root, env });
    }),
  );
}
