// From a manifest or an index to the one image that can run here, whatever holds them.
import { AenvError } from '../../domain/errors.ts';
import {
  MAX_IMAGE_LAYERS,
  type ImageBlob,
  type ImageConfig,
  type ImageLayer,
  type ResolvedImage,
} from '../../domain/images/image.ts';
import { quoted } from '../../domain/images/reference.ts';
import { isSmallEnough } from '../../domain/images/settings.ts';
import {
  AnyManifest,
  Config,
  Index,
  Manifest,
  MAX_CONFIG_BYTES,
  MAX_MANIFEST_BYTES,
  parseDocument,
  tooLarge,
  type Descriptor,
} from './oci.ts';
import { digestMismatch, digestOf } from './source.ts';

const MAX_INDEX_DEPTH = 4;
/** Oldest first, because that runs on the most hosts. */
const AMD64_VARIANTS = ['', 'v1', 'v2', 'v3', 'v4'];
const CONFIG_TYPES = [
  '',
  'application/octet-stream',
  'application/vnd.oci.image.config.v1+json',
  'application/vnd.docker.container.image.v1+json',
];
const LAYER_TYPE = /^$|^application\/vnd\.(oci\.image\.layer|docker\.image\.rootfs)\.[a-z0-9.]*tar([.+](gzip|zstd))?$/;
const OVERLAYBD = 'containerd.io/snapshot/overlaybd/';

/** Neither has to verify what it returns, and neither is asked for more than a few MiB. */
export interface Documents {
  manifest(blob: ImageBlob): Promise<Buffer>;
  config(blob: ImageBlob): Promise<Buffer>;
}

const platformName = ({ os, architecture }: Pick<Config, 'os' | 'architecture'>): string =>
  `${os || 'linux'}/${!architecture || architecture === 'x86_64' ? 'amd64' : architecture}`;

const wrongPlatform = (name: string, platforms: string[]): AenvError =>
  new AenvError(
    'unsupported',
    `${name} is only for ${quoted([...new Set(platforms)].join(', '))}; build it with --platform linux/amd64.`,
  );

/** Indexes also list attestations, signatures and other things that refer to an image. */
export const isImage = ({ annotations, artifactType, platform }: Descriptor): boolean =>
  annotations?.['vnd.docker.reference.type'] === undefined &&
  annotations?.['io.containerd.manifest.subject'] === undefined &&
  platform?.os !== 'unknown' &&
  (Boolean(platform) || CONFIG_TYPES.includes(artifactType ?? ''));

function choosePlatform(name: string, manifests: Descriptor[]): Descriptor {
  const images = manifests.filter(isImage);
  if (images.length === 0) throw new AenvError('invalid', `${name} lists no container image.`);
  const amd64 = images.filter(({ platform }) => platform && platformName(platform) === 'linux/amd64');
  const byVariant = AMD64_VARIANTS.flatMap((variant) => amd64.filter((it) => (it.platform?.variant ?? '') === variant));
  const chosen = byVariant[0] ?? images.find(({ platform }) => !platform);
  if (chosen) return chosen;
  const platforms = images.map(({ platform }) => platformName(platform ?? {}));
  throw wrongPlatform(name, platforms);
}

async function fetchVerified(
  read: (blob: ImageBlob) => Promise<Buffer>,
  blob: ImageBlob,
  limit: { what: string; maxBytes: number },
): Promise<Buffer> {
  if (blob.size > limit.maxBytes) throw tooLarge(limit.what, limit.maxBytes);
  const bytes = await read(blob);
  if (digestOf(bytes) !== blob.digest) throw digestMismatch(blob.digest);
  return bytes;
}

function formatOf(name: string, { mediaType, annotations }: Descriptor): ImageLayer['format'] {
  const note = (key: string): string | undefined => annotations?.[OVERLAYBD + key];
  // Before the test for overlaybd, whose annotations it has too.
  if (note('turbo-oci/target-digest') ?? note('fastoci/target-digest')) {
    throw new AenvError('unsupported', `${name} is in TurboOCI form; pull the ordinary image that it was made from.`);
  }
  if (note('blob-digest') && note('blob-size')) {
    const fileSystem = note('blob-fs-type') || 'ext4';
    if (fileSystem === 'ext4') return 'overlaybd';
    throw new AenvError('unsupported', `${name} holds a ${quoted(fileSystem)} file system; convert it with ext4.`);
  }
  if (LAYER_TYPE.test(mediaType)) return 'tar';
  throw new AenvError(
    'unsupported',
    `${name} has a layer of type ${quoted(mediaType)}; use an image whose layers are tar, plain or in gzip or zstd.`,
  );
}

function layersOf(name: string, descriptors: Descriptor[], config: Config): ImageLayer[] {
  const diffIds = config.rootfs.diff_ids ?? [];
  const mismatch = new AenvError('invalid', `The manifest and config of ${name} list different layers; push it again.`);
  if (diffIds.length > descriptors.length) throw mismatch;
  const layers = descriptors.flatMap((descriptor, index): ImageLayer[] => {
    // It holds a trace for prefetching, and no blocks.
    if (descriptor.annotations?.[`${OVERLAYBD}acceleration-layer`] === 'yes') return [];
    const { digest, size, mediaType } = descriptor;
    const format = formatOf(name, descriptor);
    const diffId = format === 'overlaybd' ? digest : diffIds[index];
    if (diffId === undefined) throw mismatch;
    return [{ digest, size, mediaType, diffId, format }];
  });
  if (layers.some((layer, index) => layer.format === 'overlaybd' && layers[index - 1]?.format === 'tar')) {
    throw new AenvError('invalid', `${name} has an overlaybd layer above an ordinary one; convert the whole image.`);
  }
  return layers;
}

function settingsOf(name: string, { config }: Config): ImageConfig {
  const assignments = (config?.Env ?? []).filter((line) => line.indexOf('=') > 0);
  const settings = {
    env: Object.fromEntries(assignments.map((line) => [line.split('=', 1).join(), line.slice(line.indexOf('=') + 1)])),
    workdir: config?.WorkingDir ?? '',
    user: config?.User ?? '',
    entrypoint: config?.Entrypoint ?? [],
    cmd: config?.Cmd ?? [],
    shell: config?.Shell ?? undefined,
    onBuild: config?.OnBuild ?? undefined,
  };
  const { ExposedPorts: exposedPorts, Volumes: volumes, Labels: labels, StopSignal: stopSignal } = config ?? {};
  const described = { ...settings, exposedPorts, volumes, stopSignal };
  const fitting = [{ ...described, labels }, described, settings].find(isSmallEnough);
  if (fitting) return fitting;
  throw new AenvError('invalid', `The variables and command of ${name} pass 256 KiB; move the large ones into files.`);
}

async function resolveManifest(name: string, bytes: Buffer, documents: Documents): Promise<ResolvedImage> {
  const manifest = parseDocument(Manifest, bytes, `The manifest of ${name}`);
  const descriptors = manifest.layers ?? [];
  if (!CONFIG_TYPES.includes(manifest.config.mediaType)) {
    throw new AenvError('unsupported', `${name} is not a container image but ${quoted(manifest.config.mediaType)}.`);
  }
  if (descriptors.length > MAX_IMAGE_LAYERS) {
    throw new AenvError('invalid', `${name} has more than the limit of ${MAX_IMAGE_LAYERS} layers; squash some.`);
  }
  const limit = { what: `The config of ${name}`, maxBytes: MAX_CONFIG_BYTES };
  const configBytes = await fetchVerified((blob) => documents.config(blob), manifest.config, limit);
  const config = parseDocument(Config, configBytes, limit.what);
  if (platformName(config) !== 'linux/amd64') throw wrongPlatform(name, [platformName(config)]);
  const layers = layersOf(name, descriptors, config);
  return { name, digest: digestOf(bytes), config: settingsOf(name, config), layers };
}

/** `root` is a manifest or an index that the caller has verified. */
export async function resolveImage(name: string, root: Buffer, documents: Documents): Promise<ResolvedImage> {
  const limit = { what: `The manifest of ${name}`, maxBytes: MAX_MANIFEST_BYTES };
  let bytes = root;
  for (let depth = 0; depth <= MAX_INDEX_DEPTH; depth++) {
    const { schemaVersion, manifests } = parseDocument(AnyManifest, bytes, limit.what);
    if (schemaVersion === 1) {
      throw new AenvError('unsupported', `${name} has a schema 1 manifest; push it again with a current Docker.`);
    }
    if (manifests === undefined) return resolveManifest(name, bytes, documents);
    const chosen = choosePlatform(name, parseDocument(Index, bytes, limit.what).manifests ?? []);
    bytes = await fetchVerified((blob) => documents.manifest(blob), chosen, limit);
  }
  throw new AenvError('invalid', `${name} nests more than ${MAX_INDEX_DEPTH} indexes; push one of its images.`);
}
