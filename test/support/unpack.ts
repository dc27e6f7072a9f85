// Reads an exported archive with programs that share no code with aenv.
import { mkdtemp, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { execa } from 'execa';
import { umociProgram } from './toolchain.ts';

/** Opens it in a new folder below `parent`. `unpack` applies its layers, and checks every digest on the way. */
export async function openArchive(path: string, parent: string) {
  const layout = await mkdtemp(join(parent, 'layout-'));
  await execa('tar', ['--extract', '--file', path, '--directory', layout]);
  const pathOf = ({ digest }) => join(layout, 'blobs', digest.replace(':', '/'));
  const json = async (file) => JSON.parse(await readFile(file, 'utf8'));
  const [descriptor] = (await json(join(layout, 'index.json'))).manifests;
  const manifest = await json(pathOf(descriptor));
  return {
    digest: descriptor.digest,
    manifest,
    config: await json(pathOf(manifest.config)),
    /** The names in its top layer, in order. */
    names: async () =>
      (await execa('tar', ['--list', '--file', pathOf(manifest.layers.at(-1))], { lines: true })).stdout,
    async unpack() {
      const tag = descriptor.annotations['org.opencontainers.image.ref.name'];
      await execa(await umociProgram(), ['raw', 'unpack', '--image', `${layout}:${tag}`, join(layout, 'root')]);
      return join(layout, 'root');
    },
  };
}
