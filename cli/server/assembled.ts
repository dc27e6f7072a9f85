// Makes a template from an image that is assembled on this machine.
import { stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { loadSettings } from '../../config/settings/load.ts';
import type { DockerBuild } from '../../domain/builds/docker.ts';
import type { SetupOptions } from '../../host/setup/step.ts';
import { Api } from '../client/api.ts';
import { checkName, submit, type SubmitOptions } from '../client/builds.ts';
import { findCredentials } from '../client/credentials.ts';
import { withProgress } from '../client/progress.ts';
import { withScratch } from '../client/scratch.ts';
import type { TarItem } from '../client/tar.ts';
import { hashOfFile, Uploads } from '../client/uploads.ts';

/** What `docker save` would write. */
async function savedImage(layers: string[]): Promise<TarItem[]> {
  const files = await Promise.all(
    layers.map(async (path, index) => ({ name: `${index}.tar`, path, stats: await stat(path) })),
  );
  const config = {
    os: 'linux',
    architecture: 'amd64',
    config: { User: 'user', WorkingDir: '/home/user' },
    rootfs: { diff_ids: await Promise.all(layers.map(async (path) => `sha256:${await hashOfFile(path)}`)) },
  };
  const manifest = [{ Config: 'config.json', Layers: files.map(({ name }) => name) }];
  return [
    { name: 'manifest.json', text: JSON.stringify(manifest) },
    { name: 'config.json', text: JSON.stringify(config) },
    ...files,
  ];
}

export async function buildAssembled(
  ensureLayers: (options: SetupOptions) => Promise<string[]>,
  commands: Pick<DockerBuild, 'startCmd' | 'readyCmd'>,
  options: SubmitOptions,
): Promise<void> {
  checkName(options.name);
  const api = new Api(await findCredentials(process.env));
  const { settings } = await loadSettings({}, process.env);
  const layers = await ensureLayers(settings);
  await withScratch(join(tmpdir(), 'aenv-image-'), async (scratch) => {
    const uploads = new Uploads(scratch);
    const archive = await withProgress('Packing the image', async () => uploads.addItems(await savedImage(layers)));
    await submit(api, { stages: [{ from: { archive }, steps: [] }], ...commands }, uploads, options);
  });
}
