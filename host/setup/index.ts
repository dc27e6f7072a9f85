import { AenvError } from '../../domain/errors.ts';
import { ensureBase } from './base.ts';
import { ensureBootFiles, type BootOptions } from './boot.ts';
import { ensureFirecracker, findJailer, type FirecrackerOptions } from './firecracker.ts';
import { ensureNativeDir } from './native.ts';
import { checkHost } from './prerequisites.ts';
import { findProgram } from './programs.ts';
import type { SetupOptions } from './step.ts';
import { ensurePackages, SERVING_PACKAGES } from './system-packages.ts';
import { ensureTemporal } from './temporal.ts';
import type { Toolchain } from './toolchain.ts';

export { ensureBaseImage } from './base.ts';
export { ensureBootFiles } from './boot.ts';
export { packCpio } from './cpio.ts';
export { ensureKernel } from './kernel.ts';
export { readModules } from './modules.ts';
export { ensureNative } from './native.ts';
export { defaultCacheDir, ensureStep, type SetupOptions } from './step.ts';
export { ensurePackages } from './system-packages.ts';
export { prepareUblk } from './ublk.ts';

export type ToolchainOptions = BootOptions & FirecrackerOptions;

/** Installs the system packages that serving needs, and returns QEMU's path. */
export async function ensureQemu(options: SetupOptions): Promise<string> {
  await ensurePackages(options, SERVING_PACKAGES);
  const qemu = findProgram('qemu-system-x86_64');
  if (!qemu) throw new AenvError('failed', 'QEMU is installed but not on PATH: add /usr/bin to PATH.');
  return qemu;
}

/** Fetches and builds whatever serving needs and the cache lacks. When it lacks nothing, this needs no network. */
export async function ensureToolchain(options: ToolchainOptions): Promise<Toolchain> {
  checkHost();
  const firecracker = await ensureFirecracker(options);
  return {
    firecracker,
    jailer: findJailer(options, firecracker),
    qemu: await ensureQemu(options),
    temporal: await ensureTemporal(options),
    ...(await ensureBootFiles(options)),
    nativeDir: await ensureNativeDir(options),
    base: await ensureBase(options),
  };
}
