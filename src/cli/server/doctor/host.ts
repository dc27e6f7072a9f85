// The checks of a machine that is to run sandboxes.
import { closeSync, existsSync, openSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { release, totalmem } from 'node:os';
import { dirname, join } from 'node:path';
import { formatRange } from '../../../domain/address-range.ts';
import { hasCode } from '../../../domain/errors.ts';
import type { Settings } from '../../../domain/settings.ts';
import { chooseRange } from '../../../host/network/range.ts';
import { readVmlinux } from '../../../setup/boot.ts';
import { cpuOffersVirtualisation, hostProblems } from '../../../setup/prerequisites.ts';
import { findProgram } from '../../../setup/programs.ts';
import { missingOf, SERVING_PACKAGES } from '../../../setup/system-packages.ts';
import { formatBytes } from '../../client/output.ts';
import { type Check, type Finding, ok, problem, warning } from './finding.ts';
import { firewallFindings } from './firewall.ts';
import { type KvmFacts, vmmFinding } from './vmm.ts';

const GIB = 2 ** 30;

function system(): Finding[] {
  const problems = hostProblems().map(problem);
  if (problems.length > 0) return problems;
  if (release().localeCompare('6.9', 'en', { numeric: true }) >= 0) return [ok(`x86-64 Linux ${release()}, as root.`)];
  const risk = 'a crash of the block daemon fails the requests that it was serving';
  return [warning(`On Linux ${release()}, ${risk}; upgrade to 6.9 or later.`)];
}

function packages(): Finding {
  const missing = missingOf(SERVING_PACKAGES).join(', ');
  if (!missing) return ok('Every system package is installed.');
  return findProgram('apt-get')
    ? warning(`Not installed: ${missing}; run \`aenv setup\`, or let the first start do it.`)
    : problem(`Not installed: ${missing}; install the equivalent by hand, since this machine has no apt.`);
}

function kvmDevice(): KvmFacts['device'] {
  try {
    closeSync(openSync('/dev/kvm', 'r+'));
    return 'open';
  } catch (error) {
    return hasCode(error, 'ENOENT') ? 'missing' : 'closed';
  }
}

async function guestKernel(path: string | undefined): Promise<Finding[]> {
  if (path === undefined) return [];
  await readVmlinux(path);
  return [ok(`${path} is an uncompressed vmlinux.`)];
}

function memory(): Finding {
  const available = process.availableMemory();
  const text = `${formatBytes(available)} of ${formatBytes(totalmem())} is available`;
  return available < GIB ? warning(`${text}; free some, or few sandboxes will fit.`) : ok(`${text}.`);
}

export const nearestExisting = (path: string): string => (existsSync(path) ? path : nearestExisting(dirname(path)));

async function space({ home, cacheSize }: Settings): Promise<Finding> {
  const { bavail, bsize } = await statfs(nearestExisting(home));
  const text = `${formatBytes(bavail * bsize)} is free for ${home}`;
  if (bavail * bsize < GIB) return problem(`${text}; free some, or point AENV_HOME at a larger disk.`);
  if (bavail * bsize > cacheSize) return ok(`${text}.`);
  return warning(
    `${text}, and the cache may take ${formatBytes(cacheSize)}; lower AENV_CACHE_SIZE, or move AENV_HOME.`,
  );
}

async function network({ home, networkRange }: Settings): Promise<Finding[]> {
  // Without it `packages` has said so, and the route of a range that this home holds would look like a clash.
  if (!findProgram('ip')) return [];
  if (existsSync(join(home, 'host/network/claim.json')))
    return [ok('This home holds an address range for its guests.')];
  return [ok(`Guests get addresses from ${formatRange(await chooseRange(networkRange))}.`)];
}

export function hostChecks(settings: Settings): Record<string, Check> {
  if (process.platform !== 'linux') return { system };
  return {
    system,
    packages,
    vmm: () => vmmFinding(settings, { hasCpuFlag: cpuOffersVirtualisation(), device: kvmDevice() }),
    disks: () => ok('FUSE files, because the block daemon has no other export.'),
    'guest kernel': () => guestKernel(settings.kernel),
    memory,
    space: () => space(settings),
    network: () => network(settings),
    firewall: firewallFindings,
  };
}
