// What a host pays for a template that it has never seen.
import { randomBytes } from 'node:crypto';
import { rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { MIB } from '../domain/manifest.ts';
import { TestFleet } from '../test/support/fleet.ts';
import { debianLayer } from '../test/support/image-systems.ts';
import { file, image, layer, ociArchive } from '../test/support/images.ts';
import { eventually } from '../test/support/server.ts';
import { startDistantStore } from './distant-store.ts';
import { echo, NO_POOL, AS_SHIPPED } from './rig.ts';
import { sample } from './timing.ts';

const IMAGE_MIB = 2_048;
const LAYER_MIB = 256;

async function buildLargeImage(fleet) {
  const layers = [await debianLayer()];
  while (layers.length <= IMAGE_MIB / LAYER_MIB)
    layers.push(layer([file(`data${layers.length}`, randomBytes(LAYER_MIB * MIB))], 'none'));
  const archive = join(fleet.folder, 'large.tar');
  await writeFile(archive, ociArchive({ large: image(layers) }));
  const builder = await fleet.addHost();
  await fleet.aenv(['pull', archive, '--name', 'large', '--cpu', '1', '--mem', '512']);
  await rm(archive);
  return builder;
}

async function retire(fleet, host) {
  await fleet.aenv(['node', 'drain', host.name]);
  await host.destroy();
}

const firstCommand = (template) => async (time) => {
  const sandbox = await time(async () => {
    const created = await Sandbox.create(template);
    await echo(created);
    return created;
  });
  await sandbox.kill();
};

export const COLD_HOST_ROW = {
  name: 'cold-host',
  atMost: 2,
  ownServers: true,
  async run(_rig, rounds = 3) {
    const fleet = await TestFleet.start({
      apiServers: 1,
      hosts: 0,
      settings: { ...AS_SHIPPED, ...NO_POOL, AENV_HOST_LOST_SECONDS: 3_600 },
    });
    const store = await startDistantStore(fleet.s3);
    try {
      await retire(fleet, await buildLargeImage(fleet));
      const [ours, baseline, read] = [[], [], []];
      // The first host records what the template reads as it starts.
      for (let round = -1; round < rounds; round++) {
        const host = await fleet.addHost({ AENV_S3_ENDPOINT: store.url });
        // `base` shares no layer with it, and has the new worker's code compiled.
        for (let count = 0; count < 3; count++) await sample(firstCommand('base'));
        const before = store.bytes;
        ours.push(await sample(firstCommand('large')));
        read.push((store.bytes - before) / MIB);
        baseline.push(await sample(firstCommand('large')));
        if (round < 0) await eventually(async () => (await fleet.s3.count('cache/starts/')) === 2);
        await retire(fleet, host);
      }
      const most = Math.max(...read);
      const share = `${most.toFixed(0)} MiB, or ${((100 * most) / IMAGE_MIB).toFixed(1)}% of the image`;
      const note = `read at most ${share}; the first host, with no record to read ahead by, took ${Math.round(ours[0])} ms`;
      return { ours: ours.slice(1), baseline: baseline.slice(1), note };
    } finally {
      store.server.close().closeAllConnections();
      await fleet.destroy();
    }
  },
};
