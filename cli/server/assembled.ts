// Makes a template from an image that is assembled on this machine.
import { createWriteStream } from 'node:fs';
import { rename, stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { z } from 'zod';
import { loadSettings } from '../../config/settings/load.ts';
import type { DockerBuild } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { DEFAULT_TEAM_NAME } from '../../domain/teams.ts';
import type { SetupOptions } from '../../host/setup/step.ts';
import { unlessMissing } from '../../util/errors.ts';
import { Api } from '../client/api.ts';
import { checkName, submit, type SubmitOptions } from '../client/builds.ts';
import { note } from '../client/output.ts';
import { withProgress } from '../client/progress.ts';
import { withScratch } from '../client/scratch.ts';
import { type TarItem, tarOf } from '../client/tar.ts';
import { hashOfFile, Uploads } from '../client/uploads.ts';

const Teams = z.array(z.object({ name: z.string() }));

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

type EnsureLayers = (options: SetupOptions) => Promise<string[]>;

export interface AssembledOptions extends SubmitOptions {
  save?: string;
  fromFile?: string;
}

async function assemble(ensureLayers: EnsureLayers): Promise<TarItem[]> {
  const { settings } = await loadSettings({}, process.env);
  return savedImage(await ensureLayers(settings));
}

/** Needs no server. The file gets its name only once it is whole. */
async function saveImage(ensureLayers: EnsureLayers, path: string): Promise<void> {
  const [folder, present] = await Promise.all([dirname(path), path].map((name) => unlessMissing(stat(name))));
  if (!folder?.isDirectory() || (present && !present.isFile())) {
    throw new AenvError('invalid', `${path} cannot be written; give --save a file in a folder that exists.`);
  }
  const image = await assemble(ensureLayers);
  await withScratch(`${path}.`, async (scratch) => {
    const draft = join(scratch, 'image.tar');
    await withProgress('Packing the image', () => pipeline(tarOf(image), createWriteStream(draft)));
    await rename(draft, path);
  });
  note(`Saved the image as ${path}; the same command with --from-file makes the template from it.`);
}

async function addImage(ensureLayers: EnsureLayers, uploads: Uploads, file: string | undefined): Promise<string> {
  if (file === undefined) {
    const image = await assemble(ensureLayers);
    return withProgress('Packing the image', () => uploads.addItems(image));
  }
  if (!(await unlessMissing(stat(file)))?.isFile()) {
    throw new AenvError('not-found', `${file} is not a file; give one that --save wrote.`);
  }
  return withProgress('Reading the image', () => uploads.addFile(file));
}

export async function buildAssembled(
  ensureLayers: EnsureLayers,
  commands: Pick<DockerBuild, 'startCmd' | 'readyCmd'>,
  { save, fromFile, ...options }: AssembledOptions,
): Promise<void> {
  if (save !== undefined) return saveImage(ensureLayers, resolve(save));
  checkName(options.name);
  const api = await Api.of(process.env);
  // Every team's SDK and CLI find the operator's by its bare name. Another team's is for that team alone.
  const [team] = await api.get('/teams', Teams);
  const submission = { ...options, public: team?.name === DEFAULT_TEAM_NAME || undefined };
  await withScratch(join(tmpdir(), 'aenv-image-'), async (scratch) => {
    const uploads = new Uploads(scratch);
    const archive = await addImage(ensureLayers, uploads, fromFile);
    await submit(api, { stages: [{ from: { archive }, steps: [] }], ...commands }, uploads, submission);
  });
}
