// Layers of the images that are assembled on this machine, as tars.
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { mirrorSources, type Sources } from './sources.ts';
import { ensureStep, type Job, type SetupOptions, sha256 } from './step.ts';
import { packTree } from './trees.ts';

export function checkCanAssemble(): void {
  if (process.platform === 'linux' && process.arch === 'x64' && process.getuid?.() === 0) return;
  throw new AenvError('unsupported', 'Assembling this image needs root on x86-64 Linux: run this on the server.');
}

export async function ensureLayer(
  options: SetupOptions,
  step: { name: string; title: string; inputs: unknown; needs?: () => Promise<void> },
  build: (job: Job, tar: string) => Promise<void>,
): Promise<string> {
  const folder = await ensureStep(options, { ...step, build: (job) => build(job, join(job.draft, 'layer.tar')) });
  return join(folder, 'layer.tar');
}

/** A layer of executable files. It holds only `paths`, so the folders above them keep their modes. */
export function ensureProgramsLayer(
  options: SetupOptions,
  step: { name: string; title: string },
  files: Sources,
  paths = [...files.keys()],
): Promise<string> {
  const inputs = [...files].map(([path, data]) => `${path} ${sha256(data)}`).sort();
  return ensureLayer(options, { ...step, inputs }, async (job, tar) => {
    const root = join(job.scratch, 'root');
    await mkdir(root);
    await mirrorSources(files, root);
    await job.run('chmod', ['--recursive', '755', root]);
    await packTree(job, root, tar, paths);
  });
}
