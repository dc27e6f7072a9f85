import { z } from 'zod';
import { Drive } from './drives.ts';

export const Resources = z.object({
  cpuCount: z.int().min(1).max(32),
  memoryMiB: z.int().min(128).max(262_144),
  diskMiB: z.int().min(64).max(4_194_304),
  /** Never empty. */
  drives: z.array(Drive).optional(),
});
export type Resources = z.infer<typeof Resources>;

export const Size = Resources.pick({ cpuCount: true, memoryMiB: true });
export type Size = z.infer<typeof Size>;

export const isSameSize = (a: Size, b: Size): boolean => a.cpuCount === b.cpuCount && a.memoryMiB === b.memoryMiB;

/** A machine's memory grows from its template's by multiples of this. */
export const MEMORY_STEP_MIB = 128;

export const SMALLEST_MACHINE = { cpuCount: 1, memoryMiB: 128 };

export const VmmName = z.enum(['firecracker', 'qemu']);
export type VmmName = z.infer<typeof VmmName>;

/** What a saved machine needs of the host that restores it. */
export const Vmm = z.object({
  name: VmmName,
  version: z.string(),
  /** The CPU that the guest saw: QEMU's model string, or the host's vendor and feature flags under KVM. */
  cpu: z.string(),
});
export type Vmm = z.infer<typeof Vmm>;

/** The start of a range of users that neither distributions nor systemd give out. */
export const FIRST_VMM_UID = 0x7000_0000;

export const KernelArguments = z
  .string()
  .regex(/^[\x20-\x7e]{0,1024}$/, 'must be one line of at most 1,024 characters')
  .transform((line) => line.split(' ').filter(Boolean));
