import { randomUUID } from 'node:crypto';
import { chmod, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { LayerId } from '../../domain/layer.ts';
import { bootstrap, BOOTSTRAP_PACKAGES, cleanEnvironment, DEBIAN_SUITE } from './debian.ts';
import { ensureNative } from './native.ts';
import { ensureStep, type SetupOptions } from './step.ts';
import { ensurePackages } from './system-packages.ts';
import type { Toolchain } from './toolchain.ts';
import { packTree, unpackTree } from './trees.ts';

const DISK_MIB = 16 * 1024;
const LAYER_FORMAT = 'LSMT with page checksums';

/** All that decides the content. It is the cache key, so any change here makes a new `base`. */
const RECIPE = {
  suite: DEBIAN_SUITE,
  packages: [
    ...['ca-certificates', 'curl', 'git', 'iproute2', 'less', 'ncurses-bin', 'netbase', 'nodejs', 'procps', 'sudo'],
    ...['python-is-python3', 'python3', 'python3-pip', 'python3-venv'],
  ],
  dpkg: [
    'path-exclude=/usr/share/doc/*',
    'path-include=/usr/share/doc/*/copyright',
    'path-exclude=/usr/share/info/*',
    'path-exclude=/usr/share/locale/*/LC_MESSAGES/*',
    // The folders stay: some packages fail to install without them.
    'path-exclude=/usr/share/man/*',
    'path-include=/usr/share/man/man[1-9]',
  ],
  remove: ['etc/apt/apt.conf.d/99mmdebstrap'],
  files: {
    'etc/hostname': 'sandbox\n',
    'etc/hosts': '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 sandbox\n',
    'etc/resolv.conf': `nameserver ${GUEST_NETWORK.gateway}\n`,
    // A sandbox is thrown away, so `pip install` needs no virtual environment.
    'etc/pip.conf': '[global]\nbreak-system-packages = true\n',
    'etc/sudoers.d/user': 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n',
  },
  commands: [
    ['useradd', '--uid=1000', '--user-group', '--groups=sudo', '--create-home', '--shell=/bin/bash', 'user'],
    ['chmod', '0440', '/etc/sudoers.d/user'],
    ['chmod', '0755', '/', '/home/user'],
    ['mkdir', '/code'],
    ['chmod', '--recursive', 'a+rwX', '/code', '/usr/local'],
  ],
  // Stands in for the host's mke2fs.conf, whose features differ between distributions.
  mke2fsConfig: `[fs_types]
ext4 = {
  base_features = sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr
  features = has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize
  default_mntopts = acl,user_xattr
}
`,
  // A guest that zeroed its inode tables or journal would put those writes into every snapshot.
  mke2fs: '-t ext4 -b 4096 -I 256 -i 16384 -m 0 -J size=16 -E lazy_itable_init=0,lazy_journal_init=0'.split(' '),
  diskMiB: DISK_MIB,
};

async function ensureFiles(options: SetupOptions, name: string, recipe: typeof RECIPE): Promise<string> {
  const folder = await ensureStep(options, {
    name: `${name}-files`,
    title: `Building the ${name} file system`,
    inputs: recipe,
    needs: () => ensurePackages(options, BOOTSTRAP_PACKAGES),
    async build(job) {
      const root = await bootstrap(
        job,
        [
          '--variant=minbase',
          `--include=${recipe.packages.join(',')}`,
          ...recipe.dpkg.map((line) => `--dpkgopt=${line}`),
        ],
        recipe.suite,
      );
      for (const path of recipe.remove) await rm(join(root, path));
      for (const [path, text] of Object.entries(recipe.files)) {
        await rm(join(root, path), { force: true }); // The host's resolv.conf may be a link, which leads out of `root`.
        await writeFile(join(root, path), text);
        await chmod(join(root, path), 0o644);
      }
      for (const command of recipe.commands) await job.run('chroot', [root, ...command], cleanEnvironment());
      await packTree(job, root, join(job.draft, 'files.tar'));
    },
  });
  return join(folder, 'files.tar');
}

/** The files of `base` as a tar, which other images also begin with. */
export const ensureBaseFiles = (options: SetupOptions): Promise<string> => ensureFiles(options, 'base', RECIPE);

/** The tar of a system that is set up as `base` is, but from other packages. Its `commands` run after those of `base`. */
export const ensureSystemFiles = (
  options: SetupOptions,
  name: string,
  { suite, packages, commands }: Pick<typeof RECIPE, 'suite' | 'packages' | 'commands'>,
): Promise<string> =>
  ensureFiles(options, name, { ...RECIPE, suite, packages, commands: [...RECIPE.commands, ...commands] });

/** The `base` file system as a sparse ext4 image. It is shared: never write to it. */
export async function ensureBaseImage(options: SetupOptions): Promise<string> {
  const folder = await ensureStep(options, {
    name: 'base-image',
    title: 'Making the base disk',
    inputs: RECIPE,
    async needs() {
      await ensurePackages(options, { e2fsprogs: ['mke2fs'] });
      return ensureBaseFiles(options);
    },
    async build(job, files) {
      const root = await unpackTree(job, files);
      const [config, image] = [join(job.scratch, 'mke2fs.conf'), join(job.draft, 'base.ext4')];
      await writeFile(config, RECIPE.mke2fsConfig);
      await job.run('mke2fs', [...RECIPE.mke2fs, '-d', root, image, `${DISK_MIB}M`], {
        env: { MKE2FS_CONFIG: config },
      });
      await chmod(image, 0o444);
    },
  });
  return join(folder, 'base.ext4');
}

/** The `base` file system as one layer. A new block daemon makes no new layer unless the format is new too. */
export async function ensureBase(options: SetupOptions): Promise<Toolchain['base']> {
  const folder = await ensureStep(options, {
    name: 'base-layer',
    title: 'Making the base layer',
    inputs: [RECIPE, LAYER_FORMAT],
    needs: async () => ({ image: await ensureBaseImage(options), blockd: await ensureNative(options, 'blockd') }),
    async build({ draft, run }, { image, blockd }) {
      const id = randomUUID();
      await run(blockd, ['import', image, join(draft, 'layer'), id]);
      await writeFile(join(draft, 'id'), id);
    },
  });
  const layerId = LayerId.parse(await readFile(join(folder, 'id'), 'utf8'));
  return { layerId, path: join(folder, 'layer'), diskMiB: DISK_MIB };
}
