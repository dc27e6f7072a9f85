// An image in an OCI layout or in what `docker save` writes, which since Docker 25 is both.
import { createHash } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { MAX_IMAGE_LAYERS, type Digest, type ImageBlob, type ResolvedImage } from '../../domain/images/image.ts';
import { quoted } from '../../domain/images/reference.ts';
import { isGzip, type ArchiveFile } from './archive-bytes.ts';
import { ArchiveMembers, type Member } from './archive-members.ts';
import { Config, Index, MAX_CONFIG_BYTES, parseDocument, tooLarge } from './oci.ts';
import { isImage, resolveImage } from './resolve.ts';
import { digestOf, verified, type Chunks, type ImageSource } from './source.ts';

const NAME_ANNOTATIONS = ['io.containerd.image.name', 'org.opencontainers.image.ref.name'];
const ZSTD_MAGIC = Buffer.from([0x28, 0xb5, 0x2f, 0xfd]);
const LAYER_TYPE = 'application/vnd.oci.image.layer.v1.tar';

const SavedImages = z.array(
  z.object({ Config: z.string(), RepoTags: z.array(z.string()).nullish(), Layers: z.array(z.string()).nullish() }),
);

/** An archive's image, as a registry would hold it. */
interface Contents {
  members: ArchiveMembers;
  name: string | undefined;
  root: Buffer;
  /** The blobs that are not under `blobs/`. */
  paths: Map<Digest, string>;
}

interface Candidate {
  id: string;
  names: string[];
}

/** One image has several entries if it has several names or platforms. */
function requireOneImage(all: Candidate[]): void {
  const [first] = all;
  if (all.every(({ id, names }) => id === first?.id || names[0] === first?.names[0])) return;
  const held = quoted([...new Set(all.flatMap(({ names }) => names.slice(0, 1)))].join(', '));
  throw new AenvError('invalid', `The archive holds several images; save only one of ${held}.`);
}

function need(members: ArchiveMembers, path: string): Member {
  const member = members.find(path);
  if (member) return member;
  throw new AenvError('invalid', `The archive lacks ${quoted(path)}; save it again, with --platform linux/amd64.`);
}

function readDocument(members: ArchiveMembers, path: string, signal?: AbortSignal): Promise<Buffer> {
  const member = need(members, path);
  if (member.size > MAX_CONFIG_BYTES) throw tooLarge(`${quoted(path)} in the archive`, MAX_CONFIG_BYTES);
  return buffer(members.stream(member, {}, signal));
}

async function readLayout(members: ArchiveMembers, signal?: AbortSignal): Promise<Contents | undefined> {
  if (!members.find('index.json')) return undefined;
  const index = parseDocument(Index, await readDocument(members, 'index.json', signal), "The archive's index.json");
  const candidates = (index.manifests ?? []).filter(isImage).map((descriptor) => ({
    descriptor,
    id: descriptor.digest,
    names: NAME_ANNOTATIONS.flatMap((key) => descriptor.annotations?.[key] ?? []),
  }));
  // Some versions of Docker leave the index empty for an image that was saved by its id.
  if (candidates.length === 0) return undefined;
  requireOneImage(candidates);
  const root = Buffer.from(JSON.stringify({ manifests: candidates.map(({ descriptor }) => descriptor) }));
  return { members, name: candidates[0]?.names[0], root, paths: new Map() };
}

/** The old form states no digests for layers. Docker's own are plain, so the diff id serves; other tools compress. */
async function describeLayer(
  members: ArchiveMembers,
  { path, diffId }: { path: string; diffId: Digest | undefined },
  signal?: AbortSignal,
): Promise<ImageBlob & { mediaType: string }> {
  const member = need(members, path);
  const { size } = member;
  const isCompressed = member.head.subarray(0, 4).equals(ZSTD_MAGIC) || isGzip(member.head);
  if (!isCompressed && diffId) return { mediaType: LAYER_TYPE, digest: diffId, size };
  let hex = /(?:^|\/)([0-9a-f]{64})(?:\.tar\.\w+)?$/.exec(path)?.[1];
  if (hex === undefined) {
    const hash = createHash('sha256');
    for await (const chunk of members.stream(member, {}, signal)) hash.update(chunk);
    hex = hash.digest('hex');
  }
  return { mediaType: `${LAYER_TYPE}+${isGzip(member.head) ? 'gzip' : 'zstd'}`, digest: `sha256:${hex}`, size };
}

async function readSaved(members: ArchiveMembers, signal?: AbortSignal): Promise<Contents> {
  const list = members.find('manifest.json') && (await readDocument(members, 'manifest.json', signal));
  const saved = list ? parseDocument(SavedImages, list, "The archive's manifest.json") : [];
  const [image] = saved;
  if (!image) {
    throw new AenvError('invalid', 'The archive holds no image; make it with "docker save", not "docker export".');
  }
  // This form has no platforms, so two entries are two images, even if neither has a name.
  requireOneImage(saved.map((it) => ({ id: it.Config, names: [...(it.RepoTags ?? []), it.Config] })));
  const configBytes = await readDocument(members, image.Config, signal);
  const diffIds = parseDocument(Config, configBytes, "The archive's config").rootfs.diff_ids ?? [];
  const config = { digest: digestOf(configBytes), size: configBytes.length };

  const paths = new Map([[config.digest, image.Config]]);
  const layers = [];
  // One more than the limit is enough for the image to be refused.
  for (const [index, path] of (image.Layers ?? []).slice(0, MAX_IMAGE_LAYERS + 1).entries()) {
    const layer = await describeLayer(members, { path, diffId: diffIds[index] }, signal);
    layers.push(layer);
    paths.set(layer.digest, path);
  }
  const root = Buffer.from(JSON.stringify({ schemaVersion: 2, config, layers }));
  return { members, name: image.RepoTags?.[0], root, paths };
}

const pathOf = ({ paths }: Contents, { digest }: ImageBlob): string =>
  paths.get(digest) ?? `blobs/${digest.replace(':', '/')}`;

export class ArchiveSource implements ImageSource {
  readonly #file: ArchiveFile;
  #contents: Contents | undefined;

  constructor(file: ArchiveFile) {
    this.#file = file;
  }

  async resolve(signal?: AbortSignal): Promise<ResolvedImage> {
    const contents = await this.#open(signal);
    const read = (blob: ImageBlob): Promise<Buffer> => readDocument(contents.members, pathOf(contents, blob), signal);
    const { name } = contents;
    const shown = name && /^[!-~]{1,255}$/.test(name) ? name : 'archive';
    return resolveImage(shown, contents.root, { manifest: read, config: read });
  }

  streamBlob(blob: ImageBlob, signal?: AbortSignal): Chunks {
    return verified(this.#stream(blob, {}, signal), blob);
  }

  readRange(blob: ImageBlob, offset: number, length: number, signal?: AbortSignal): Promise<Buffer> {
    return buffer(this.#stream(blob, { offset, length }, signal));
  }

  async *#stream(blob: ImageBlob, range: { offset?: number; length?: number }, signal?: AbortSignal): Chunks {
    const contents = await this.#open(signal);
    yield* contents.members.stream(need(contents.members, pathOf(contents, blob)), range, signal);
  }

  async #open(signal?: AbortSignal): Promise<Contents> {
    if (this.#contents) return this.#contents;
    const members = await ArchiveMembers.open(this.#file, signal);
    const layout = await readLayout(members, signal);
    return (this.#contents = layout ?? (await readSaved(members, signal)));
  }
}
