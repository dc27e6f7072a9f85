import { access, constants } from 'node:fs/promises';
import type { Logger } from 'pino';
import { AenvError, hasCode, messageOf } from '../../domain/errors.ts';
import type { VmmName } from '../../domain/machine.ts';
import type { Toolchain } from '../../domain/toolchain.ts';
import type { Blocks } from '../layers/blocks.ts';
import { createFirecrackerDriver } from './firecracker.ts';
import type { JailOptions } from './jail.ts';
import type { MachineDriver } from './machine.ts';
import { createQemuDriver } from './qemu.ts';
import type { RateLimits } from './rate-limits.ts';

export interface ChooseOptions {
  toolchain: Pick<Toolchain, 'qemu' | 'firecracker' | 'jailer' | 'kernel' | 'initramfs'>;
  preference: 'auto' | VmmName;
  jailFor: (vmm: VmmName) => Promise<JailOptions>;
  rateLimits?: RateLimits;
  blocks: Blocks;
  /** Boots a guest until its agent answers, and ends it. Rejects if that fails or takes too long. */
  probe: (driver: MachineDriver) => Promise<void>;
  logger: Logger;
}

const isExhausted = (error: unknown): boolean => error instanceof AenvError && error.kind === 'exhausted';

async function provenFirecracker({ toolchain, probe, jailFor, ...common }: ChooseOptions): Promise<MachineDriver> {
  const { firecracker: program, jailer, kernel, initramfs } = toolchain;
  if (!program) throw new Error('the CPU offers no virtualisation, and AENV_FIRECRACKER names no program');
  const jail = await jailFor('firecracker');
  const driver = await createFirecrackerDriver({ ...common, program, jailer, jail, kernel, initramfs });
  await access('/dev/kvm', constants.R_OK | constants.W_OK).catch((cause: unknown) => {
    throw new Error('/dev/kvm is missing or closed to this user', { cause });
  });
  await probe(driver).catch((cause: unknown) => {
    if (hasCode(cause, 'ENOSPC') || isExhausted(cause)) {
      throw new AenvError('exhausted', `A probe guest needs room on this host's disk: ${messageOf(cause)}`, { cause });
    }
    throw new Error(`a probe guest did not boot on KVM: ${messageOf(cause)}`, { cause });
  });
  return driver;
}

/** Firecracker where a guest really boots on it, because some hosts have a `/dev/kvm` that cannot run one; else QEMU. */
export async function chooseDriver(options: ChooseOptions): Promise<MachineDriver> {
  const { toolchain, preference, jailFor, rateLimits = {}, blocks, logger } = options;
  if (preference !== 'qemu') {
    try {
      return await provenFirecracker(options);
    } catch (cause) {
      // That says nothing about KVM.
      if (isExhausted(cause)) throw cause;
      const problem = `Firecracker cannot run here (${messageOf(cause).replace(/\.$/, '')})`;
      if (preference === 'firecracker') {
        throw new AenvError('unsupported', `${problem}; use a host with KVM, or set AENV_VMM to auto.`, { cause });
      }
      logger.warn(`${problem}, so sandboxes use QEMU's software emulation, which is much slower.`);
    }
  }
  if (rateLimits.diskBandwidth ?? rateLimits.diskIops ?? rateLimits.networkBandwidth) {
    logger.warn('Only Firecracker applies AENV_DISK_BANDWIDTH, AENV_DISK_IOPS and AENV_NETWORK_BANDWIDTH.');
  }
  const { qemu: program, kernel, initramfs } = toolchain;
  return createQemuDriver({ program, kernel, initramfs, jail: await jailFor('qemu'), blocks, logger });
}
