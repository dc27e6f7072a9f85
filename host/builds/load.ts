// Pulls images for a Docker engine in the guest, which so needs no network and sees no login.
import { pipeline } from 'node:stream/promises';
import type { Pack } from 'tar-stream';
import type { LoadedImage, LoadStep } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import { MIB } from '../../domain/manifest.ts';
import { packed } from '../../util/tar.ts';
import { runResultOf } from '../agent/client.ts';
import { AgentError } from '../agent/errors.ts';
import type { Registries } from '../images/index.ts';
import { type Chunks, digestOf } from '../images/source.ts';
import { describeExit, optionsOf, type StepContext } from './guest.ts';
import type { StepEffect } from './steps.ts';

type Context = Pick<StepContext, 'log' | 'signal'>;

async function fill(archive: Pack, registry: Registries, images: LoadedImage[], context: Context): Promise<void> {
  const { log, signal } = context;
  const written = new Set<string>();
  async function add(name: string, size: number, content: Chunks | Buffer[]): Promise<string> {
    if (!written.has(name)) await pipeline(content, archive.entry({ name, size }));
    written.add(name);
    return name;
  }
  const manifest = [];
  for (const { image, login, tag } of images) {
    const source = registry.source(parseImageReference(image), login && { type: 'registry', ...login });
    const { image: resolved, configBytes } = await source.resolveWithConfig(signal);
    const { layers } = resolved;
    if (layers.some(({ format }) => format !== 'tar')) {
      throw new AenvError(
        'unsupported',
        `${tag} is in overlaybd form, which Docker cannot run; use its ordinary form.`,
      );
    }
    log.write(`Pulling ${tag} (${(layers.reduce((sum, { size }) => sum + size, 0) / MIB).toFixed(1)} MiB)`);
    const names = [];
    for (const layer of layers) names.push(await add(layer.digest, layer.size, source.streamBlob(layer, signal)));
    const config = await add(digestOf(configBytes), configBytes.length, [configBytes]);
    manifest.push({ Config: config, RepoTags: [tag], Layers: names });
  }
  archive.entry({ name: 'manifest.json' }, JSON.stringify(manifest));
  archive.finalize();
}

/** What `docker save` would write, but with each layer as its registry has it. Nothing is kept on the host. */
export const archiveOf = (registry: Registries, images: LoadedImage[], context: Context): Chunks =>
  packed((archive) => fill(archive, registry, images, context));

/** Runs a command with `input` as its standard input and its output in the log, and fails if either does. */
async function runFed(context: StepContext, [command = '', ...args]: string[], input: Chunks): Promise<void> {
  const { agent, settings, log, signal } = context;
  const process = await agent.processes.start({ command, args, ...optionsOf(settings), stdin: true }, signal);
  const { pid } = process;
  // The agent refuses input for a command that has ended, whose own output says more.
  const unlessRefused = (error: unknown): void => {
    if (!(error instanceof AgentError) || error.code === 'disconnected') throw error;
  };
  async function feed(): Promise<void> {
    await agent.processes.input({ pid }, input, signal).catch(unlessRefused);
    await agent.processes.closeInput({ pid }, signal).catch(unlessRefused);
  }
  const output = log.output();
  try {
    const [exit] = await Promise.all([process.wait(output.write), feed()]);
    if (exit.code === 0) return;
    throw new AenvError('invalid', describeExit(runResultOf(exit)));
  } finally {
    process.detach();
    output.end();
  }
}

export async function loadImages(context: StepContext, step: LoadStep, registry: Registries): Promise<StepEffect> {
  await runFed(context, step.argv, archiveOf(registry, step.images, context));
  return { wrote: true };
}
