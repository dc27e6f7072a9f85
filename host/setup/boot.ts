import { readFile } from 'node:fs/promises';
import { resolve } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { packAgent } from './initramfs.ts';
import { ensureKernel } from './kernel.ts';
import { ensureModulesLayer } from './modules-layer.ts';
import { ensureNative } from './native.ts';
import type { SetupOptions } from './step.ts';
import type { Toolchain } from './toolchain.ts';

export interface BootOptions extends SetupOptions {
  /** An uncompressed `vmlinux` to boot instead of Debian's. It needs virtio and ext4 built in. */
  kernel?: string;
}

export async function readVmlinux(path: string): Promise<Buffer> {
  const data = await readFile(path).catch(() => undefined);
  if (data?.toString('latin1', 0, 4) === '\x7fELF') return data;
  throw new AenvError('invalid', `${path} is not an uncompressed vmlinux: point AENV_KERNEL at one, or unset it.`);
}

/** What a VMM needs to boot a guest. */
export async function ensureBootFiles(
  options: BootOptions,
): Promise<Pick<Toolchain, 'kernel' | 'initramfs' | 'modules'>> {
  const chosen = options.kernel === undefined ? undefined : await readVmlinux(options.kernel);
  const debian = await ensureKernel(options);
  const modulesFit = chosen?.includes(`Linux version ${debian.release} `) ?? true;
  const initramfs = await packAgent(options, await ensureNative(options, 'agent'), modulesFit ? debian : undefined);
  const modules = modulesFit ? await ensureModulesLayer(options, debian) : undefined;
  return { kernel: resolve(options.kernel ?? debian.vmlinux), initramfs, modules };
}
