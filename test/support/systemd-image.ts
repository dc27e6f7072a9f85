// Debian with systemd and both firewall tools.
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { bootstrap, BOOTSTRAP_PACKAGES } from '../../host/setup/debian.ts';
import { ensurePackages, ensureStep } from '../../host/setup/index.ts';
import { packTree } from '../../host/setup/trees.ts';
import { layer, type TestLayer } from './images.ts';
import { setupOptions } from './toolchain.ts';

const RECIPE = [
  '--variant=essential',
  '--include=systemd,systemd-sysv,systemd-timesyncd,udev,iproute2,iptables,nftables,passwd,procps',
  ...['doc', 'info', 'locale', 'man'].map((folder) => `--dpkgopt=path-exclude=/usr/share/${folder}/*`),
];

/** Only the first call on a machine needs the network. */
export async function systemdFiles(): Promise<string> {
  const folder = await ensureStep(setupOptions, {
    name: 'systemd-image',
    title: 'Building an image with systemd',
    inputs: RECIPE,
    needs: () => ensurePackages(setupOptions, BOOTSTRAP_PACKAGES),
    async build(job) {
      const root = await bootstrap(job, RECIPE);
      await rm(join(root, 'etc/apt/apt.conf.d/99mmdebstrap'), { force: true });
      await packTree(job, root, join(job.draft, 'files.tar'));
    },
  });
  return join(folder, 'files.tar');
}

export const systemdLayer = async (): Promise<TestLayer> => layer(await readFile(await systemdFiles()), 'none');
