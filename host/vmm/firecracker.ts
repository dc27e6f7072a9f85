import { realpath } from 'node:fs/promises';
import { AenvError } from '../../domain/errors.ts';
import type { Vmm } from '../../domain/machine.ts';
import { createDriver, type DriverOptions } from './driver.ts';
import { needsPci } from './firecracker-control.ts';
import { FILES } from './folder.ts';
import { isOlder, readHostCpu, readVersion } from './identity.ts';
import { Jails } from './jail.ts';
import { BARE, type Launching } from './launch.ts';
import type { MachineDriver } from './machine.ts';

/** The first release that can limit a guest's console. */
const OLDEST = '1.16';

export interface FirecrackerOptions extends DriverOptions {
  jailer?: string;
}

async function launchingOf({ jail, jailer }: FirecrackerOptions, version: string): Promise<Launching> {
  if (!jail) return BARE;
  const remedy = `point AENV_JAILER at that of Firecracker ${version}`;
  if (!jailer) throw new AenvError('unsupported', `There is no jailer beside Firecracker; ${remedy}.`);
  const found = await readVersion('jailer', jailer);
  if (found !== version) throw new AenvError('unsupported', `The jailer is of release ${found}; ${remedy}.`);
  return new Jails(jail, jailer);
}

/** Firecracker on KVM. Only a guest that boots proves that it works; see `chooseDriver`. */
export async function createFirecrackerDriver(options: FirecrackerOptions): Promise<MachineDriver> {
  const [version, host] = await Promise.all([readVersion('firecracker', options.program), readHostCpu()]);
  if (isOlder(version, OLDEST)) {
    throw new AenvError('unsupported', `Firecracker ${version} is too old; use ${OLDEST} or newer.`);
  }
  const vmm: Vmm = { name: 'firecracker', version, cpu: [host.model, ...host.flags].join(' ') };
  return createDriver(
    {
      vmm,
      program: await realpath(options.program),
      launching: await launchingOf(options, version),
      opensState: true,
      dumpsMemory: true,
      commandLine: (machine) => [
        '--api-sock',
        FILES.controlSocket,
        '--level',
        'Error',
        ...(needsPci(machine) ? ['--enable-pci'] : []),
      ],
    },
    options,
  );
}
