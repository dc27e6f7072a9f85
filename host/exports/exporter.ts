import { once } from 'node:events';
import { createReadStream } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Semaphore } from 'async-mutex';
import type { Logger } from 'pino';
import { z } from 'zod';
import { RegistryLogin } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Export, ExportProduct, ExportProgress, ExportRef } from '../../domain/exports.ts';
import { randomId } from '../../domain/ids.ts';
import { type ImageReference, parseImageReference, quoted } from '../../domain/images/reference.ts';
import { Environment, type Manifest, MIB, type Origin, sealedBuildEnvOf } from '../../domain/manifest.ts';
import { isId } from '../../domain/names.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { originOf } from '../../fleet/gc/schemas.ts';
import type { Exports } from '../../store/exports.ts';
import { Cleanup } from '../../util/cleanup.ts';
import { namedBundles, publicAuthorities } from '../agent/trust.ts';
import { addedVariables, containerSettings } from '../builds/disks.ts';
import type { BuildTools } from '../builds/tools.ts';
import { DEFAULT_LAYER_LIMITS, MAX_DISK_MIB } from '../images/index.ts';
import type { RegistrySource } from '../images/registry-source.ts';
import { digestOf } from '../images/source.ts';
import { type Stack, writtenBy } from '../layers/blocks.ts';
import { Authority } from '../network/authority.ts';
import type { Inspector } from '../timeline/inspector.ts';
import { type Destination, toArchive, toRegistry } from './destinations.ts';
import { imageOf, LAYER_TYPE, type SourceImage } from './image.ts';
import { type PackedLayer, packLayer } from './layer.ts';
import { NoSource, sourceOf } from './source.ts';

/** Each takes a core, and scratch space for its layer. */
const PARALLEL = 2;
const TIMEOUT_HOURS = 6;

const Logins = z.record(z.string(), RegistryLogin);

export interface ExporterOptions extends Pick<
  BuildTools,
  'store' | 'secret' | 'registry' | 'pullers' | 'blocks' | 'snapshots' | 'program' | 'limits'
> {
  records: Exports;
  inspector: Pick<Inspector, 'flushed'>;
  /** It is emptied when the worker starts. */
  scratchDirectory: string;
  logger: Logger;
}

export interface ExportCall {
  signal: AbortSignal;
  report: (progress: ExportProgress) => void;
}

/** What one attempt works with. */
interface Job extends ExportCall {
  manifest: Manifest;
  /** With the writes that were still in the snapshot's memory. */
  disk: Stack;
  origin: Origin | undefined;
  destination: Destination;
}

function leftOutNote({ count, examples }: PackedLayer['leftOut']): string[] {
  const some =
    examples.map(quoted).join(', ') + (count > examples.length ? ` and ${count - examples.length} more` : '');
  return count === 0 ? [] : [`A layer cannot hold sockets, or files that read as whiteouts, so it lacks ${some}.`];
}

/** Writes snapshots as OCI images. */
export class Exporter {
  readonly #options: ExporterOptions;
  readonly #authority: Authority;
  readonly #turns = new Semaphore(PARALLEL);

  constructor(options: ExporterOptions) {
    this.#options = options;
    this.#authority = new Authority(options.secret);
  }

  async export(ref: ExportRef, { signal: wanted, report }: ExportCall): Promise<ExportProduct> {
    wanted.throwIfAborted();
    report({ phase: 'waiting' });
    const turn = this.#turns.acquire();
    try {
      await Promise.race([turn, once(wanted, 'abort')]);
      wanted.throwIfAborted();
      const timeout = AbortSignal.timeout(TIMEOUT_HOURS * 3600 * 1000);
      return await this.#attempt(ref, { signal: AbortSignal.any([wanted, timeout]), report }).catch(
        (cause: unknown) => {
          throw timeout.aborted
            ? new AenvError('failed', `The export took more than ${TIMEOUT_HOURS} hours.`, { cause })
            : cause;
        },
      );
    } finally {
      void turn.then(([, release]) => release());
    }
  }

  async #attempt(ref: ExportRef, call: ExportCall): Promise<ExportProduct> {
    const { records, snapshots, inspector } = this.#options;
    const { signal } = call;
    call.report({ phase: 'preparing' });
    const record = await records.find(teamIdOf(ref), ref.id);
    if (record?.state !== 'running') throw new AenvError('conflict', `Export ${ref.id} has ended; start a new one.`);
    const { destination, openSource } = await this.#endsOf(ref, record, signal);
    const earlier = await destination.check();
    if (earlier) return { result: earlier };

    return snapshots.usage.during(async (use) => {
      const manifest = await snapshots.load(record.snapshot.id);
      const { maker } = originOf(manifest.id);
      const disk = await inspector.flushed({ sandboxId: isId(maker) ? maker : 'sandbox', signal, use }, manifest.id);
      // What another team's public template was made of is not this team's to learn.
      const origin = manifest.guest.origin?.teamId === ref.teamId ? manifest.guest.origin : undefined;
      const job = { ...call, manifest, disk, origin, destination };
      try {
        return await this.#write(job, await sourceOf(origin, openSource, signal), []);
      } catch (error) {
        if (!(error instanceof NoSource)) throw error;
        return this.#write(job, undefined, [`The image is one layer, because ${error.message}.`]);
      }
    });
  }

  async #endsOf(
    ref: ExportRef,
    record: Export,
    signal: AbortSignal,
  ): Promise<{ destination: Destination; openSource: (reference: ImageReference) => RegistrySource }> {
    const { store, secret, registry, pullers } = this.#options;
    const registries = registry.for(await pullers.now(ref));
    const logins = new Map(Object.entries(record.sealedLogins ? secret.decrypt(record.sealedLogins, Logins) : {}));
    const target = parseImageReference(record.image);
    return {
      destination: record.toArchive
        ? toArchive(store, record, signal)
        : toRegistry(registries.target(target, logins.get(target.registry)), record, signal),
      openSource(reference) {
        const login = logins.get(reference.registry);
        return registries.source(reference, login && { type: 'registry', ...login });
      },
    };
  }

  async #write(job: Job, source: SourceImage | undefined, notes: string[]): Promise<ExportProduct> {
    const { secret, scratchDirectory } = this.#options;
    const { manifest, destination, report } = job;
    const { guest } = manifest;
    const path = join(scratchDirectory, `export-${randomId()}`);
    try {
      const { home, leftOut, ...packed } = await this.#pack(job, path, { whole: !source });
      const buildEnv = sealedBuildEnvOf(manifest);
      if (buildEnv === undefined || guest.lacksBuildEnv) {
        notes.push(
          "It lacks its template's ENV steps, which so old a snapshot cannot tell from its sandbox's variables.",
        );
      }
      const mounted = [
        ...(manifest.resources.drives ?? []).map(({ mountPath }) => mountPath),
        ...(manifest.memory?.volumes ?? []).map(({ path }) => path),
      ];
      if (mounted.length > 0)
        notes.push(`It has the root disk only, and not what is mounted at ${mounted.map(quoted).join(', ')}.`);
      const settings = containerSettings(secret, guest);
      if (settings.labels && guest.origin && !job.origin) {
        delete settings.labels;
        notes.push("It has no labels, since those of another team's image say what that was made of.");
      }
      const image = imageOf({
        snapshot: manifest,
        source,
        layer: { ...packed, mediaType: `${LAYER_TYPE}+gzip`, read: () => createReadStream(path) },
        env: { ...guest.env, ...(buildEnv && secret.decrypt(buildEnv, Environment)) },
        user: guest.user,
        workdir: guest.workdir ?? home,
        settings,
      });
      report({ phase: 'uploading' });
      const archive = await destination.write(image, (bytes, totalBytes) =>
        report({ phase: 'uploading', bytes, totalBytes }),
      );
      const layers = { layers: image.layers.length, sourceLayers: source?.layers.length ?? 0 };
      return {
        result: { digest: digestOf(image.manifest), ...layers, notes: [...notes, ...leftOutNote(leftOut)] },
        archive,
      };
    } finally {
      await rm(path, { force: true });
    }
  }

  async #pack(
    { manifest, disk, origin, signal, report }: Job,
    path: string,
    { whole }: { whole: boolean },
  ): Promise<PackedLayer> {
    const { blocks, program, secret, limits, logger } = this.#options;
    const { guest, createdAt } = manifest;
    const ofImage = disk.layers.findIndex(({ id }) => id === origin?.topLayer) + 1;
    if (ofImage === 0 && !whole) throw new NoSource("its disk no longer has its source image's layers");
    // A file system states its own size, and an image's is larger than what it was resized to.
    const bytes = MAX_DISK_MIB * MIB;
    const cleanup = new Cleanup((err) => logger.warn({ err, snapshot: manifest.id }, 'clean-up failed'));
    const open = (stack: Stack): Promise<string> => {
      const name = `export-${randomId()}`;
      cleanup.add(() => blocks.closeDisk(name));
      return blocks.openDisk(name, stack, { asFile: true });
    };
    try {
      const request = {
        ...DEFAULT_LAYER_LIMITS,
        ...limits,
        whole,
        written: whole ? [] : await writtenBy(blocks, { layers: disk.layers.slice(ofImage), bytes }),
        seconds: Math.floor(Date.parse(createdAt) / 1000),
        user: guest.user,
        init: guest.init === true,
        authority: this.#authority.mark,
        publicAuthorities: digestOf(Buffer.from(publicAuthorities().trimEnd())),
        bundles: namedBundles({ ...guest.env, ...addedVariables(secret, guest) }),
      };
      return await packLayer({
        program,
        disk: await open(disk),
        imageDisk: ofImage > 0 ? await open({ layers: disk.layers.slice(0, ofImage), bytes }) : undefined,
        request,
        path,
        signal,
        onProgress: (progress) => report({ phase: 'packing', ...progress }),
      });
    } finally {
      await cleanup.run();
    }
  }
}
