import { randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import { z } from 'zod';
import { restores } from '../../domain/compatibility.ts';
import { AenvError } from '../../domain/errors.ts';
import type { DiffRequest, FileRequest } from '../../domain/hosts/requests.ts';
import { randomId } from '../../domain/ids.ts';
import { quoted } from '../../domain/images/reference.ts';
import type { Vmm } from '../../domain/machine.ts';
import { type Disks, layersOf, type Manifest, mapWritable, MIB } from '../../domain/manifest.ts';
import { Diff, FilePart, Folder, FOLDER_PAGE } from '../../domain/timeline/changes.ts';
import { unnumberedSnapshotId } from '../../domain/timeline/checkpoints.ts';
import { Cleanup } from '../../util/cleanup.ts';
import { runConverter } from '../images/converter.ts';
import { hasLayer } from '../images/work-disk.ts';
import { type Blocks, type ByteRange, type Stack, writtenBy } from '../layers/blocks.ts';
import { sealDisks } from '../sandboxes/capture.ts';
import type { Launcher } from '../sandboxes/launcher.ts';
import type { Supervisor } from '../sandboxes/supervisor.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import { diffMounts, locate, mountsOf } from './mounts.ts';

/** Each may run a machine for a moment, for which no room is reserved. */
const PARALLEL = 2;
const FLUSH_TIMEOUT_MS = 120_000;
const REMEMBERED_FLUSHES = 1_000;
const FILE_PART_BYTES = 4 * MIB;

const Link = z.object({ link: z.object({ left: z.int().nonnegative(), target: z.string() }).optional() });

export interface InspectorOptions {
  /** The path of `aenv-convert`. */
  program: string;
  vmm: Vmm;
  blocks: Blocks;
  snapshots: LocalSnapshots;
  launcher: Launcher;
  supervisor: Pick<Supervisor, 'captureDisk'>;
  logger: Logger;
}

/** What one request holds until it is answered. */
interface Job {
  sandboxId: string;
  signal: AbortSignal;
  use: (ids: readonly string[]) => void;
  cleanup: Cleanup;
}

/** Reads the file systems of snapshots. Only a confined `aenv-convert` parses them. */
export class Inspector {
  readonly #options: InspectorOptions;
  readonly #limit = pLimit(PARALLEL);
  /** A layer for each writable disk. Nothing names them, so their files may go at any time. */
  readonly #flushes = new LRUCache<string, string[]>({ max: REMEMBERED_FLUSHES });

  constructor(options: InspectorOptions) {
    this.#options = options;
  }

  diff({ id, from, to, path, text }: DiffRequest, signal: AbortSignal): Promise<Diff> {
    return this.#run(id, signal, async (job) => {
      const newer = mountsOf(await this.#disksOf(job, to ?? (await this.#present(job))));
      const older = mountsOf(await this.#disksOf(job, from));
      return diffMounts(newer, path, async (index, under) => {
        const [before, after] = [older[index]?.stack, newer[index]?.stack];
        if (!before || !after) throw new AenvError('conflict', 'The two snapshots have different drives.');
        const args = ['diff', await this.#open(job, before), await this.#open(job, after), text ? 'text' : 'paths'];
        const input = JSON.stringify([under, await this.#rangesBetween(before, after)]);
        return Diff.parse(await this.#convert(job, 'The disks cannot be compared', args, input));
      });
    });
  }

  read(request: FileRequest, signal: AbortSignal): Promise<FilePart> {
    return this.#atPath(request, 'read', FILE_PART_BYTES, signal).then((answer) => FilePart.parse(answer));
  }

  list(request: FileRequest, signal: AbortSignal): Promise<Folder> {
    return this.#atPath(request, 'list', FOLDER_PAGE, signal).then((answer) => Folder.parse(answer));
  }

  /** Runs the command on whichever disk the path leads to. */
  #atPath(request: FileRequest, command: 'read' | 'list', limit: number, signal: AbortSignal): Promise<unknown> {
    const { id, snapshotId, path, offset } = request;
    return this.#run(id, signal, async (job) => {
      const failure = `${quoted(path)} cannot be read`;
      const disks = await this.#disksOf(job, snapshotId ?? (await this.#present(job)));
      const found = await locate(mountsOf(disks), path, async (stack, inner) => {
        return Link.parse(await this.#convert(job, failure, ['link', await this.#open(job, stack)], inner)).link;
      });
      const args = [command, await this.#open(job, found.stack), String(offset), String(limit)];
      return this.#convert(job, failure, args, found.path);
    });
  }

  /** A snapshot's root disk, for a reader that takes long and keeps what `use` is given. */
  async flushed(job: Omit<Job, 'cleanup'>, snapshotId: string): Promise<Stack> {
    const { disk, resources } = await this.#limit(() => this.#disksOf(job, snapshotId));
    return { layers: disk, bytes: resources.diskMiB * MIB };
  }

  #run<T>(sandboxId: string, signal: AbortSignal, work: (job: Job) => Promise<T>): Promise<T> {
    const { snapshots, logger } = this.#options;
    return this.#limit(() =>
      snapshots.usage.during(async (use) => {
        signal.throwIfAborted();
        const cleanup = new Cleanup((err) => logger.warn({ err, sandbox: sandboxId }, 'clean-up failed'));
        return work({ sandboxId, signal, use, cleanup }).finally(() => cleanup.run());
      }),
    );
  }

  async #present({ sandboxId, cleanup }: Job): Promise<string> {
    const snapshotId = unnumberedSnapshotId(sandboxId, randomId());
    cleanup.add(() => this.#options.snapshots.remove(snapshotId));
    await this.#options.supervisor.captureDisk(sandboxId, snapshotId);
    return snapshotId;
  }

  /** With the writes that were still in the snapshot's memory. */
  async #disksOf(job: Omit<Job, 'cleanup'>, snapshotId: string): Promise<Disks> {
    const { blocks, snapshots, vmm } = this.#options;
    const manifest = await snapshots.load(snapshotId);
    job.use(layersOf(manifest).map(({ id }) => id));
    if (!manifest.memory) return manifest;
    const key = `${job.sandboxId} ${snapshotId}`;
    const known = this.#flushes.get(key) ?? [];
    job.use(known);
    const isKept = known.length > 0 && (await Promise.all(known.map((id) => hasLayer(blocks, id)))).every(Boolean);
    const ids: string[] = [];
    const flushed = {
      resources: manifest.resources,
      ...mapWritable(manifest, (chain) => {
        const id = (isKept && known[ids.length]) || randomUUID();
        ids.push(id);
        return [...chain, { id }];
      }),
    };
    if (isKept) return flushed;
    job.use(ids);
    // A build has synced its disks, so a boot will do where this host cannot restore its memory.
    const mayBoot = manifest.disk.at(-1)?.owner === undefined && !restores(vmm, manifest.memory.vmm);
    await this.#flush(job, mayBoot ? { ...manifest, memory: undefined } : manifest, flushed);
    this.#flushes.set(key, ids);
    return flushed;
  }

  /** Runs a copy of the snapshot, with no network, for as long as it takes to freeze its file systems. */
  async #flush({ sandboxId, signal: wanted }: Omit<Job, 'cleanup'>, manifest: Manifest, into: Disks): Promise<void> {
    const { blocks, launcher } = this.#options;
    const timeout = AbortSignal.timeout(FLUSH_TIMEOUT_MS);
    const signal = AbortSignal.any([wanted, timeout]);
    const guest = await launcher.launch(manifest, signal);
    try {
      await guest.slot.mute();
      // Under the sandbox's name, so that the files which hold it do not differ from a template's.
      await launcher.run(guest, sandboxId, signal);
      await guest.agent.freeze(signal);
      await guest.machine.pause();
      await sealDisks(blocks, guest.name, into);
    } catch (cause) {
      throw timeout.aborted
        ? new AenvError('failed', 'The guest did not flush its file system in time.', { cause })
        : cause;
    } finally {
      await launcher.destroy(guest);
    }
  }

  #open({ cleanup }: Job, stack: Stack): Promise<string> {
    const [{ blocks }, name] = [this.#options, `inspect-${randomId()}`];
    cleanup.add(() => blocks.closeDisk(name));
    return blocks.openDisk(name, stack, { asFile: true });
  }

  /** The two can differ only where the layers lie that they do not share. */
  #rangesBetween(one: Stack, other: Stack): Promise<ByteRange[]> {
    let shared = 0;
    while (shared < one.layers.length && one.layers[shared]?.id === other.layers[shared]?.id) shared++;
    const layers = [...one.layers.slice(shared), ...other.layers.slice(shared)];
    return writtenBy(this.#options.blocks, { layers, bytes: one.bytes });
  }

  #convert({ signal }: Job, failure: string, args: string[], input: string): Promise<unknown> {
    return runConverter({ program: this.#options.program, failure, signal }, args, [Buffer.from(input)]);
  }
}
