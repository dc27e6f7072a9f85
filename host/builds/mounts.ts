// RUN --mount. The host fills a scratch folder in the guest, and the agent shows parts of it to the command alone.
import { isUtf8 } from 'node:buffer';
import { Readable } from 'node:stream';
import type { Mount } from '../../domain/builds/mounts.ts';
import { AenvError } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import type { Environment } from '../../domain/manifest.ts';
import type { Scratch } from '../agent/client.ts';
import { isAgentError } from '../agent/errors.ts';
import type { ProcessMount } from '../agent/processes.ts';
import { copyUpload } from './copy.ts';
import { absolutePath, asRoot, type GuestAccess, isDirectory, stat, type StepContext } from './guest.ts';
import { archivePath, tarOf, type Upload } from './upload-tar.ts';

/** What each mount's file or folder is called, in its own folder of the scratch and in a saved cache. */
const CONTENT = 'content';
const MAX_CACHE_GIB = 16;

type MountOf<Type> = Extract<Mount, { type: Type }>;
export type CacheMount = MountOf<'cache'>;

/** Where a step finds what is not on its own disk. */
export interface StepInputs {
  upload(filesHash: string): Upload;
  stage(): GuestAccess;
  secrets: ReadonlyMap<string, Buffer>;
  findCache(mount: CacheMount): Promise<Upload | undefined>;
  saveCache(mount: CacheMount, tar: AsyncIterable<Uint8Array>): Promise<void>;
}

export interface Mounted {
  mounts: ProcessMount[];
  env: Environment;
}

/** The mounts of one command. */
class Staging implements Mounted {
  readonly mounts: ProcessMount[] = [];
  readonly env: Environment = {};
  readonly #context: StepContext;
  readonly #inputs: StepInputs;
  readonly #scratch: Scratch;
  /** By id, since one cache may be mounted twice. */
  readonly #caches = new Map<string, { mount: CacheMount; source: string; isWritten: boolean }>();

  constructor(context: StepContext, inputs: StepInputs, scratch: Scratch) {
    this.#context = context;
    this.#inputs = inputs;
    this.#scratch = scratch;
  }

  async add(mount: Mount): Promise<void> {
    if (mount.type === 'secret') return this.#addSecret(mount);
    const place = { target: await this.#targetOf(mount.target), readOnly: mount.readOnly };
    const folder = `${this.#scratch.disk}/${this.mounts.length}`;
    if (mount.type === 'tmpfs') this.mounts.push({ ...place, bytes: mount.bytes });
    else if (mount.type === 'cache') this.mounts.push({ ...place, source: await this.#cache(mount, folder) });
    else this.mounts.push({ ...place, source: await this.#bind(mount, folder) });
  }

  async saveCaches(): Promise<void> {
    const { agent, log, signal } = this.#context;
    for (const { mount, source, isWritten } of this.#caches.values()) {
      if (!isWritten) continue;
      const tar = await agent.createTar({ path: source, name: CONTENT, signal });
      let bytes = 0;
      async function* bounded(): AsyncGenerator<Buffer> {
        for await (const chunk of tar as AsyncIterable<Buffer>) {
          if ((bytes += chunk.length) > MAX_CACHE_GIB * 2 ** 30) throw new Error('the cache is too large');
          yield chunk;
        }
      }
      try {
        await this.#inputs.saveCache(mount, bounded());
      } catch (error) {
        if (bytes <= MAX_CACHE_GIB * 2 ** 30) throw error;
        log.write(`The cache ${quoted(mount.id)} has over ${MAX_CACHE_GIB} GiB, so it is not saved.`, 'warn');
      } finally {
        tar.destroy();
      }
    }
  }

  async #targetOf(given: string): Promise<string> {
    const target = await absolutePath(this.#context, given);
    if (target === '/') throw new AenvError('invalid', 'nothing can be mounted at /; give the mount another target.');
    return target;
  }

  async #addSecret({ id, target, env, required, mode, uid, gid }: MountOf<'secret'>): Promise<void> {
    const { agent, signal } = this.#context;
    const value = this.#inputs.secrets.get(id);
    if (!value) {
      if (required) throw new AenvError('invalid', `the secret ${quoted(id)} is required; give it with --secret.`);
      return;
    }
    if (env !== undefined) {
      if (!isUtf8(value) || value.includes(0)) {
        throw new AenvError('invalid', `the secret ${quoted(id)} is not text, so mount it as a file.`);
      }
      this.env[env] = value.toString();
    }
    if (target === undefined) return;
    const source = `${this.#scratch.memory}/${this.mounts.length}`;
    await agent.files.write({ path: source, user: `${uid}:${gid}` }, [value], { mode }, signal);
    this.mounts.push({ target: await this.#targetOf(target), source, readOnly: true });
  }

  async #bind({ from, source }: MountOf<'bind'>, folder: string): Promise<string> {
    const dest = `${folder}/${CONTENT}`;
    if ('stage' in from) await this.#takeFromStage(source, folder);
    else await copyUpload(this.#context, this.#inputs.upload(from.filesHash), { sources: [source], dest });
    return dest;
  }

  async #takeFromStage(source: string, folder: string): Promise<void> {
    const { agent, signal } = this.#context;
    const [stage, path] = [this.#inputs.stage(), archivePath(source)];
    if (!(await stat(stage, path))) throw new AenvError('invalid', `${quoted(source)} is not in that stage.`);
    const tar = await stage.agent.createTar({ path, name: CONTENT, signal: stage.signal });
    await agent.extractTar({ path: folder, tar, signal }).finally(() => tar.destroy());
  }

  async #cache(mount: CacheMount, folder: string): Promise<string> {
    const known = this.#caches.get(mount.id);
    const cache = known ?? { mount, source: `${folder}/${CONTENT}`, isWritten: false };
    this.#caches.set(mount.id, cache);
    cache.isWritten ||= !mount.readOnly;
    if (!known && !(await this.#restore(mount, folder))) await this.#beginCache(mount, folder);
    return cache.source;
  }

  /** Returns false if there is no saved content to go on with. */
  async #restore(mount: CacheMount, folder: string): Promise<boolean> {
    const { agent, log, signal } = this.#context;
    const saved = await this.#inputs.findCache(mount);
    if (!saved) return false;
    try {
      await agent.extractTar({ path: folder, tar: saved(), signal });
      return true;
    } catch (error) {
      if (!isAgentError(error, 'no-space')) throw error;
      log.write(`The cache ${quoted(mount.id)} does not fit on the disk, so it starts anew.`, 'warn');
      await agent.files.remove(asRoot(folder), signal);
      return false;
    }
  }

  async #beginCache({ from, source, mode, uid, gid }: CacheMount, folder: string): Promise<void> {
    const { agent, signal } = this.#context;
    if (from) {
      await this.#takeFromStage(source, folder);
      if (isDirectory(await stat(this.#context, `${folder}/${CONTENT}`))) return;
      throw new AenvError('invalid', `${quoted(source)} is not a folder, so a cache cannot start from it.`);
    }
    const empty = { header: { name: `/${CONTENT}`, type: 'directory' }, content: Readable.from([]) };
    await agent.extractTar({ path: folder, tar: tarOf(Readable.from([empty])), owner: `${uid}:${gid}`, mode, signal });
  }
}

/** `run` gets what its command needs. A failure leaves the scratch behind, for the machine is not used again. */
export async function withMounts(
  context: StepContext,
  inputs: StepInputs,
  mounts: Mount[],
  run: (mounted: Mounted) => Promise<void>,
): Promise<void> {
  const { agent, signal } = context;
  const staging = new Staging(context, inputs, await agent.openScratch(signal));
  for (const mount of mounts) await staging.add(mount);
  try {
    await run(staging);
  } catch (error) {
    // What a failed command has downloaded serves the next try. Its own failure is the one to report.
    await staging.saveCaches().catch(() => undefined);
    throw error;
  }
  await staging.saveCaches();
  await agent.closeScratch(signal);
}
