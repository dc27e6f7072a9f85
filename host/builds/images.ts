import { Readable } from 'node:stream';
import { type ImageOrigin, ownDrivesOf } from '../../domain/builds/plan.ts';
import { BASE_STEP, type BuildSize, DEFAULT_FREE_DISK_MIB } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { derivedId, derivedUuid } from '../../domain/ids.ts';
import { RegistryCredentials } from '../../domain/images/credentials.ts';
import {
  type Digest,
  ImageConfig,
  type ImageLayer,
  type ResolvedImage,
  shortDigest,
} from '../../domain/images/image.ts';
import { formatImageReference, parseImageReference } from '../../domain/images/reference.ts';
import { withChanges } from '../../domain/images/settings.ts';
import type { Layer, LayerId } from '../../domain/layer.ts';
import { type GuestConfig, MIB } from '../../domain/manifest.ts';
import { type Owned, scopeOf } from '../../domain/teams.ts';
import { holdLayer } from '../../fleet/gc/holds.ts';
import type { CachedDisk } from '../../store/build-cache.ts';
import { keys } from '../../store/keys.ts';
import {
  ArchiveSource,
  type Chunks,
  CONVERSION_DISK_BYTES,
  CONVERTER_VERSION,
  convertLayer,
  createEmptyDisk,
  type ImageSource,
  MAX_DISK_MIB,
} from '../images/index.ts';
import { saveResized } from './disks.ts';
import type { StepLog } from './log.ts';
import type { BuildTools } from './tools.ts';

const DEFAULT_DISK = { diskMiB: 16 * 1024, minFreeMiB: DEFAULT_FREE_DISK_MIB };
/** As small as holds its files. */
const SNUG_DISK = { diskMiB: 64, minFreeMiB: 0 };
const PROGRESS_MS = 2_000;
const NO_CONFIG: ImageConfig = { env: {}, workdir: '', user: '', entrypoint: [], cmd: [] };

/** An image as it stands in a history. */
export interface SealedImage extends Omit<ResolvedImage, 'config'> {
  sealedConfig: string;
}

/** Where an image's blobs are, and who asks. A conversion has its own copy, because it may outlive its build. */
export type BlobOrigin = Owned & ({ image: string; sealedCredentials?: string } | { uploadId: string });

/** With `knownRoot`, the `rootDigest` of an earlier answer, an image that has not changed is not read again. */
export type ImageQuery = BlobOrigin & { knownRoot?: Digest };

export interface DriveRef {
  buildId: string;
  drive: number;
}

/** What in a build's plan has an image. */
export type ImageRef = { buildId: string; stage: number } | DriveRef;

export interface Conversion {
  /** Its key in the build cache, which is its team's own. */
  name: string;
  /** Short, for Temporal UI's list. Histories of 0.1.0 have none, and use `name`. */
  workflowId?: string;
  origin: BlobOrigin;
  /** Without it, the layer is an empty file system. */
  source?: ImageLayer;
  parent: Layer[];
  /** Whether the lowest layers came in overlaybd form, on a disk of a size that only they know. */
  onOverlaybd: boolean;
  /** Whose log shows the progress. */
  buildId: string;
}

const conversionName = (digest: Digest | undefined, parent: Layer[], scope: string[] = []): string =>
  ['convert', digest ?? 'empty', parent.at(-1)?.id ?? 'bottom', `v${CONVERTER_VERSION}`, ...scope].join('/');

/** Where the teams other than `default` leave their conversions for each other. */
const ANY_TEAM = ['any-team'];

/** An archive may give its image any name, so only a registry's counts. */
const pinnedName = ({ name, digest, rootDigest }: SealedImage): string | undefined =>
  rootDigest && formatImageReference({ ...parseImageReference(name), tag: undefined, digest });

const mib = (bytes: number): string => (bytes / MIB).toFixed(1);

function progressOf(log: StepLog, { digest, size }: ImageLayer): (bytes: number) => void {
  let shownAt = Date.now();
  log.write(`Pulling layer ${shortDigest(digest)} (${mib(size)} MiB)`);
  return (bytes) => {
    if (Date.now() < shownAt + PROGRESS_MS) return;
    shownAt = Date.now();
    log.write(`Layer ${shortDigest(digest)}: ${mib(bytes)} of ${mib(size)} MiB`);
  };
}

/** Fails unless the blob matches its digest. */
async function download(blob: Chunks, onProgress: (bytes: number) => void): Promise<void> {
  let bytes = 0;
  for await (const chunk of blob) onProgress((bytes += chunk.length));
}

/** Turns images into disks. Every call is safe to repeat. */
export class Images {
  readonly #tools: BuildTools;

  constructor(tools: BuildTools) {
    this.#tools = tools;
  }

  async resolve(origin: BlobOrigin): Promise<SealedImage> {
    const { config, ...image } = await (await this.#open(origin)).resolve(this.#tools.stopping);
    return { ...image, sealedConfig: this.#tools.secret.encrypt(config) };
  }

  /** Undefined if the image has not changed. */
  async inspect({ knownRoot, ...origin }: ImageQuery): Promise<SealedImage | undefined> {
    const isSame = knownRoot && (await (await this.#open(origin)).isAt?.(knownRoot, this.#tools.stopping));
    return isSame ? undefined : this.resolve(origin);
  }

  async resolvePlanned(ref: ImageRef): Promise<SealedImage> {
    return this.resolve(await this.#originOf(ref));
  }

  /** Adds to `done` each of the image's layers that needs no conversion, and says which must be converted next. */
  async findLayers(
    ref: ImageRef,
    sources: ImageLayer[],
    done: Layer[],
  ): Promise<{ layers: Layer[]; next?: Conversion }> {
    const { buildId } = ref;
    const onOverlaybd = sources[0]?.format === 'overlaybd';
    const origin = await this.#originOf(ref);
    return this.#tools.logs.during(buildId, BASE_STEP, async (log) => {
      const layers = [...done];
      for (const source of (sources.length > 0 ? sources : [undefined]).slice(done.length)) {
        if (source?.format === 'overlaybd') {
          layers.push(await this.#adopt(origin, source, log));
          continue;
        }
        const name = conversionName(source?.digest, layers, source && scopeOf(origin));
        const layer = await this.#tools.cache.conversion(name);
        if (!layer) {
          const workflowId = `convert/${derivedId(name)}`;
          return { layers, next: { name, workflowId, origin, source, parent: layers, onOverlaybd, buildId } };
        }
        if (source) log.write(`Layer ${shortDigest(source.digest)} is already converted`);
        layers.push(layer);
      }
      return { layers };
    });
  }

  async convert({ name, origin, source, parent, onOverlaybd, buildId }: Conversion, layerId: LayerId): Promise<Layer> {
    const { blocks, program, limits, cache, persister, logs, stopping: signal } = this.#tools;
    const known = await cache.conversion(name);
    if (known) return known;
    const options = { blocks, program, layerId, signal };
    if (source) {
      const blob = (await this.#open(origin)).streamBlob(source, signal);
      const shared = await this.#convertedByOthers(source, parent);
      if (shared) {
        await logs.during(buildId, BASE_STEP, (log) => download(blob, progressOf(log, source)));
        return cache.saveConversion(name, shared);
      }
      const stack = { layers: parent, bytes: onOverlaybd ? MAX_DISK_MIB * MIB : CONVERSION_DISK_BYTES };
      await logs.during(buildId, BASE_STEP, (log) =>
        convertLayer({ ...options, parent: stack, layer: source, blob, limits, onProgress: progressOf(log, source) }),
      );
    } else {
      await createEmptyDisk(options);
    }
    const layer = await cache.saveConversion(name, { id: layerId, bytes: await persister.uploadLayer(layerId) });
    if (source && origin.teamId) await cache.saveConversion(conversionName(source.digest, parent, ANY_TEAM), layer);
    return layer;
  }

  /** Saves an image's layers as a disk of the build's size, with the settings that Docker would give a container. */
  async saveDisk(buildId: string, snapshotId: string, layers: Layer[], image?: SealedImage): Promise<void> {
    const { builds, secret } = this.#tools;
    const { size, teamId } = await builds.plan(buildId);
    const config = image ? secret.decrypt(image.sealedConfig, ImageConfig) : NO_CONFIG;
    const { env, user, workdir } = config;
    const topLayer = layers.at(-1)?.id;
    const guest: GuestConfig = {
      env,
      user: user || 'root',
      workdir: workdir.startsWith('/') ? workdir : `/${workdir}`,
      sealedSettings: secret.encrypt(withChanges(config, {})),
      origin: topLayer === undefined ? undefined : { teamId, image: image && pinnedName(image), topLayer },
    };
    await this.#saveSized({ snapshotId, size }, { disk: layers, guest }, image, size.diskMiB ?? DEFAULT_DISK);
  }

  /** Saves an image's layers as a disk of a drive's size. */
  async saveDrive(
    { buildId, drive }: DriveRef,
    snapshotId: string,
    layers: Layer[],
    image?: SealedImage,
  ): Promise<void> {
    const plan = await this.#tools.builds.plan(buildId);
    const { diskMiB, readOnly } = ownDrivesOf(plan)[drive] ?? {};
    const from = { disk: layers, guest: { user: 'root', env: {} } };
    await this.#saveSized(
      { snapshotId, size: plan.size },
      from,
      image,
      diskMiB ?? (readOnly ? SNUG_DISK : DEFAULT_DISK),
    );
  }

  /** `size` is exact, or the least that it must have. */
  #saveSized(
    target: { snapshotId: string; size: BuildSize },
    from: Pick<CachedDisk, 'disk' | 'guest'>,
    image: SealedImage | undefined,
    size: number | typeof DEFAULT_DISK,
  ): Promise<void> {
    // Shrinking would download the blocks that it has to move.
    const keepLarger = image?.layers[0]?.format === 'overlaybd';
    const wanted = typeof size === 'number' ? { diskMiB: size } : { ...size, keepLarger };
    return saveResized(this.#tools, target, { ...from, diskMiB: CONVERSION_DISK_BYTES / MIB }, wanted);
  }

  /** A manifest can name any digest, and a registry can claim to have it. So a team gets this only for the whole blob. */
  async #convertedByOthers({ digest }: ImageLayer, parent: Layer[]): Promise<Layer | undefined> {
    const { cache } = this.#tools;
    const ofDefault = await cache.conversion(conversionName(digest, parent));
    return ofDefault ?? cache.conversion(conversionName(digest, parent, ANY_TEAM));
  }

  /**
   * A layer in overlaybd form is used as it is: from its registry, or from a copy if it was uploaded. Nothing checks its
   * ranges against its digest, so each team has its own.
   */
  async #adopt(origin: BlobOrigin, source: ImageLayer, log: StepLog): Promise<Layer> {
    const { cache, store, stopping } = this.#tools;
    const id = derivedUuid('overlaybd', source.digest, ...scopeOf(origin));
    await holdLayer(store, id);
    if ('image' in origin) {
      // A registry that cannot serve it must fail the build, not stall the guest.
      await (await this.#open(origin)).readRange(source, source.size - 1, 1, stopping);
      await cache.saveRemoteLayer(id, source, origin);
      log.write(`Layer ${shortDigest(source.digest)} is in overlaybd form, and is read from the registry on demand`);
    } else if ((await store.size(keys.layer(id))) === undefined) {
      const blob = (await this.#open(origin)).streamBlob(source, stopping);
      await store.upload(keys.layer(id), Readable.from(blob, { objectMode: false }));
    }
    return { id, bytes: source.size };
  }

  async #originOf(ref: ImageRef): Promise<BlobOrigin> {
    const plan = await this.#tools.builds.plan(ref.buildId);
    const { teamId, uploads } = plan;
    const from = ('stage' in ref ? plan.stages[ref.stage] : ownDrivesOf(plan)[ref.drive])?.from;
    if (from && 'scratch' in from) return { image: 'scratch' };
    if (from && ('image' in from || 'archive' in from)) return { ...this.#sealed(from, uploads), teamId };
    throw new AenvError('failed', `The plan of build ${ref.buildId} has no such image.`);
  }

  #sealed(from: ImageOrigin, uploads: Record<string, string>): BlobOrigin {
    if ('archive' in from) return { uploadId: uploads[from.archive] ?? '' };
    const image = formatImageReference(parseImageReference(from.image));
    return { image, sealedCredentials: from.credentials && this.#tools.secret.encrypt(from.credentials) };
  }

  async #open(origin: BlobOrigin): Promise<ImageSource> {
    const { registry, pullers, uploads, secret } = this.#tools;
    if ('uploadId' in origin) {
      return new ArchiveSource({ readRange: (offset, length) => uploads.readRange(origin.uploadId, offset, length) });
    }
    const { image, sealedCredentials: sealed } = origin;
    const credentials = sealed === undefined ? undefined : secret.decrypt(sealed, RegistryCredentials);
    return registry.for(await pullers.now(origin)).source(parseImageReference(image), credentials);
  }
}
