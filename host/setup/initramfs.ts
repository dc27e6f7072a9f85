import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { packCpio, type CpioEntry } from './cpio.ts';
import type { GuestKernel } from './kernel.ts';
import { readModules, type KernelModule } from './modules.ts';
import { ensureStep, sha256, type SetupOptions } from './step.ts';
import { ensurePackages } from './system-packages.ts';

/** What the agent needs before it has a disk. */
const BOOT_MODULES = ['virtio_mmio', 'virtio_blk', 'virtio_net', 'virtio_balloon', 'virtio_rng', 'veth'];
/** Container runtimes look for it in /proc/filesystems, and do not ask for it. */
const MODULES = [...BOOT_MODULES, 'overlay'];

function packInitramfs(init: Buffer, modules: KernelModule[]): Buffer {
  return packCpio([
    { type: 'folder', path: 'dev', mode: 0o755 },
    { type: 'character-device', path: 'dev/console', mode: 0o600, major: 5, minor: 1 },
    { type: 'file', path: 'init', mode: 0o755, data: init },
    { type: 'folder', path: 'modules', mode: 0o755 },
    ...modules.map(({ name, data }, index): CpioEntry => {
      return { type: 'file', path: `modules/${String(index).padStart(2, '0')}-${name}.ko`, mode: 0o644, data };
    }),
  ]);
}

/** The initramfs that runs `agent`. Without `kernel` it holds no modules. */
export async function packAgent(options: SetupOptions, agent: string, kernel?: GuestKernel): Promise<string> {
  const init = await readFile(agent);
  const folder = await ensureStep(options, {
    name: 'initramfs',
    title: 'Packing the initramfs',
    inputs: [sha256(init), kernel?.release, MODULES],
    needs: () => ensurePackages(options, { 'xz-utils': ['xz'] }),
    async build({ draft }) {
      const modules = kernel ? await readModules(kernel.modulesDir, MODULES) : [];
      await writeFile(join(draft, 'initramfs.cpio'), packInitramfs(init, modules));
    },
  });
  return join(folder, 'initramfs.cpio');
}
