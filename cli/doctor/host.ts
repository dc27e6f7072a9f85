// The checks of a machine that is to run sandboxes.
import { existsSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { release, totalmem } from 'node:os';
import { dirname, join } from 'node:path';
import type { Settings } from '../../config/settings/schema.ts';
import { chooseDiskExport } from '../../host/layers/disk-export.ts';
import { chooseRange } from '../../host/network/range.ts';
import { readVmlinux } from '../../host/setup/boot.ts';
import { cpuOffersVirtualisation, hostProblems, kvmDevice } from '../../host/setup/prerequisites.ts';
import { findProgram } from '../../host/setup/programs.ts';
import { missingOf, SERVING_PACKAGES } from '../../host/setup/system-packages.ts';
import { hasRunFirecracker } from '../../host/vmm/vmm-history.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { openStore } from '../../store/open-store.ts';
import { formatRange } from '../../util/address-range.ts';
import { formatBytes } from '../../util/format.ts';
import { type Check, type Finding, ok, problem, warning } from './finding.ts';
import { firewallFindings } from './firewall.ts';
import { vmmFinding } from './vmm.ts';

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

async function vmm(settings: Settings): Promise<Finding> {
  // The store's own check says what is wrong with it.
  const store = await openExistingStore(settings).catch(() => undefined);
  return vmmFinding(settings, {
    hasCpuFlag: cpuOffersVirtualisation(),
    device: kvmDevice(),
    hasRunFirecracker: await hasRunFirecracker(join(settings.home, 'host'), store),
  });
}

function disks({ diskExport }: Settings): Finding {
  const { name, reason, remedy } = chooseDiskExport(diskExport);
  if (name === 'ublk') return ok(`ublk devices, because ${reason}.`);
  return ok(`FUSE files, because ${reason}${remedy ? `; for ublk, ${remedy}` : ''}.`);
}

/** Undefined for a directory that is not there yet, which opening would make. */
export async function openExistingStore(settings: Settings): Promise<ObjectStore | undefined> {
  const { store: name = join(settings.home, 'store') } = settings;
  return /^\w+:\//.test(name) || existsSync(name) ? openStore(settings) : undefined;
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
    vmm: () => vmm(settings),
    disks: () => disks(settings),
    'guest kernel': () => guestKernel(settings.kernel),
    memory,
    space: () => space(settings),
    network: () => network(settings),
    firewall: () => firewallFindings(settings.home),
  };
}
