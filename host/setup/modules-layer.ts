import { randomUUID } from 'node:crypto';
import { cp, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { LayerId } from '../../domain/layer.ts';
import type { GuestKernel } from './kernel.ts';
import { ensureNative } from './native.ts';
import { ensureStep, type SetupOptions } from './step.ts';
import { ensurePackages } from './system-packages.ts';
import type { InstalledDisk } from './toolchain.ts';

const DISK_MIB = 64;

/** Stands in for the host's mke2fs.conf. Without a journal, a mount starts no thread and keeps little in memory. */
const MKE2FS_CONFIG = `[fs_types]
ext4 = {
  base_features = sparse_super,filetype,dir_index
  features = extent,flex_bg
}
`;

/** The kernel's modules and their index, as the one layer of a read-only disk. */
export async function ensureModulesLayer(options: SetupOptions, kernel: GuestKernel): Promise<InstalledDisk> {
  const folder = await ensureStep(options, {
    name: 'modules-layer',
    title: "Making the disk of the kernel's modules",
    inputs: [kernel.release, DISK_MIB, MKE2FS_CONFIG],
    async needs() {
      await ensurePackages(options, { e2fsprogs: ['mke2fs'], kmod: ['depmod'] });
      return ensureNative(options, 'blockd');
    },
    async build({ draft, scratch, run }, blockd) {
      const [config, image] = [join(scratch, 'mke2fs.conf'), join(scratch, 'modules.ext4')];
      const tree = join(scratch, 'lib/modules', kernel.release);
      await cp(kernel.modulesDir, tree, { recursive: true });
      await run('depmod', ['--basedir', scratch, '--config', '/dev/null', kernel.release]);
      await run('chmod', ['--recursive', 'a+rX', tree]);
      await writeFile(config, MKE2FS_CONFIG);
      await run('mke2fs', ['-t', 'ext4', '-b', '4096', '-m', '0', '-d', tree, image, `${DISK_MIB}M`], {
        env: { MKE2FS_CONFIG: config },
      });
      const id = randomUUID();
      await run(blockd, ['import', image, join(draft, 'layer'), id]);
      await writeFile(join(draft, 'id'), id);
    },
  });
  const layerId = LayerId.parse(await readFile(join(folder, 'id'), 'utf8'));
  return { layerId, path: join(folder, 'layer'), diskMiB: DISK_MIB };
}
