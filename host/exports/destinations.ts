// Where an exported image goes.
import { createHash, randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import type { Pack } from 'tar-stream';
import { AenvError } from '../../domain/errors.ts';
import type { Export, ExportResult, StoredArchive } from '../../domain/exports.ts';
import { shortDigest } from '../../domain/images/image.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { formatBytes } from '../../util/format.ts';
import { packed } from '../../util/tar.ts';
import type { OutgoingBlob, RegistryTarget } from '../images/registry-target.ts';
import { type Chunks, digestOf } from '../images/source.ts';
import { blobOf, blobsOf, type Image, layersOfExport, MANIFEST_TYPE } from './image.ts';

/** With how many bytes of how many are done. */
type OnProgress = (bytes: number, totalBytes: number) => void;

export interface Destination {
  /** Fails before any work if the image could not go there. Gives a result if it is there already. */
  check(): Promise<ExportResult | undefined>;
  write(image: Image, onProgress: OnProgress): Promise<StoredArchive | undefined>;
}

const sizeOf = (blobs: OutgoingBlob[]): number => blobs.reduce((sum, { size }) => sum + size, 0);

/** The blobs, each of which reports as it is read that those before it are done. */
function counted(blobs: OutgoingBlob[], onProgress: OnProgress): (OutgoingBlob & { read: () => Chunks })[] {
  const total = sizeOf(blobs);
  return blobs.map((blob, index) => ({
    ...blob,
    async *read() {
      let bytes = sizeOf(blobs.slice(0, index));
      const content = blob.read();
      for await (const chunk of Buffer.isBuffer(content) ? [content] : content) {
        onProgress((bytes += chunk.length), total);
        yield chunk;
      }
    },
  }));
}

export function toRegistry(
  target: RegistryTarget,
  { image: name, snapshot, force }: Export,
  signal: AbortSignal,
): Destination {
  /** Undefined if the tag is free, or may be moved. */
  async function earlierExport(): Promise<ExportResult | undefined> {
    const manifest = force ? undefined : await target.current(signal);
    if (!manifest) return undefined;
    const [digest, layers] = [digestOf(manifest), layersOfExport(manifest, snapshot.id)];
    if (layers)
      return { digest, ...layers, notes: ['The tag stood for this snapshot already, so nothing was pushed.'] };
    const remedy = 'choose another tag, or move this one with --force';
    throw new AenvError('conflict', `${name} is another image (${shortDigest(digest)}); ${remedy}.`);
  }
  return {
    async check() {
      await target.requireAccess(signal);
      return earlierExport();
    },
    async write(image, onProgress) {
      for (const blob of counted(blobsOf(image), onProgress)) await target.putBlob(blob, signal);
      // A registry has no conditional write, so this is as late as the tag can be looked at.
      await earlierExport();
      await target.putManifest(image.manifest, MANIFEST_TYPE, signal);
      return undefined;
    },
  };
}

const pathOf = ({ digest }: OutgoingBlob): string => `blobs/${digest.replace(':', '/')}`;

/** An OCI layout, with the `manifest.json` that Docker's classic image store needs. */
async function fill(archive: Pack, image: Image, name: string, onProgress: OnProgress): Promise<void> {
  const header = { mode: 0o644, mtime: new Date(0) };
  const manifest = blobOf(image.manifest);
  const annotations = {
    'io.containerd.image.name': name,
    'org.opencontainers.image.ref.name': parseImageReference(name).tag,
  };
  const descriptor = { mediaType: MANIFEST_TYPE, digest: manifest.digest, size: manifest.size, annotations };
  const documents = {
    'oci-layout': { imageLayoutVersion: '1.0.0' },
    'index.json': { schemaVersion: 2, mediaType: 'application/vnd.oci.image.index.v1+json', manifests: [descriptor] },
    'manifest.json': [{ Config: pathOf(image.config), RepoTags: [name], Layers: image.layers.map(pathOf) }],
  };
  for (const [path, document] of Object.entries(documents))
    archive.entry({ ...header, name: path }, JSON.stringify(document));
  for (const path of ['blobs/', 'blobs/sha256/'])
    archive.entry({ ...header, name: path, type: 'directory', mode: 0o755 });
  for (const blob of counted([manifest, ...blobsOf(image)], onProgress)) {
    await pipeline(blob.read(), archive.entry({ ...header, name: pathOf(blob), size: blob.size }));
  }
  archive.finalize();
}

export function toArchive(
  store: ObjectStore,
  { id: exportId, image: name, maxBytes = Infinity }: Export,
  signal: AbortSignal,
): Destination {
  return {
    check: () => Promise.resolve(undefined),
    async write(image, onProgress) {
      const size = sizeOf(blobsOf(image));
      if (size > maxBytes) {
        const limit = `more than all that the team may store (max-stored); push it to a registry`;
        throw new AenvError('exhausted', `The archive would have ${formatBytes(size)}, ${limit}.`);
      }
      const [id, hash] = [randomUUID(), createHash('sha256')];
      let bytes = 0;
      async function* content(): Chunks {
        for await (const chunk of packed((archive) => fill(archive, image, name, onProgress))) {
          signal.throwIfAborted();
          bytes += chunk.length;
          hash.update(chunk);
          yield chunk;
        }
      }
      await store.upload(keys.archive(exportId, id), Readable.from(content(), { objectMode: false }));
      return { id, bytes, digest: `sha256:${hash.digest('hex')}` };
    },
  };
}
