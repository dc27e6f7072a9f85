import { buffer } from 'node:stream/consumers';
import { AenvError } from '../../domain/errors.ts';
import { Digest, shortDigest, type ImageBlob, type ResolvedImage } from '../../domain/images/image.ts';
import { formatImageReference, type ImageReference } from '../../domain/images/reference.ts';
import { collect } from '../../util/streams.ts';
import type { HttpResponse } from './http.ts';
import type { Manifests } from './manifest-cache.ts';
import { MANIFEST_TYPES, MAX_MANIFEST_BYTES, tooLarge } from './oci.ts';
import type { Repository, RepositoryRequest } from './repository.ts';
import { resolveImage } from './resolve.ts';
import { backOff, retrying, type RetryPolicy } from './retry.ts';
import { digestMismatch, digestOf, verified, type Chunks, type ImageSource } from './source.ts';

/** Its digest leaves out its signature, so it cannot be checked, and it is refused in any case. */
const SCHEMA_1_TYPE = 'application/vnd.docker.distribution.manifest.v1+prettyjws';

/** The position in the blob of the body's first byte. */
function startOf(response: HttpResponse): number {
  return response.status === 200 ? 0 : Number(/^bytes (\d+)-/.exec(response.header('content-range') ?? '')?.[1]);
}

export interface RegistrySourceOptions {
  repository: Repository;
  manifests: Manifests;
  retry: RetryPolicy;
}

export class RegistrySource implements ImageSource {
  readonly #repository: Repository;
  readonly #manifests: Manifests;
  /** The tag or digest by which the registry knows the image. */
  readonly #root: string;
  readonly #name: string;
  readonly #retry: RetryPolicy;

  constructor(reference: ImageReference, { repository, manifests, retry }: RegistrySourceOptions) {
    this.#repository = repository;
    this.#manifests = manifests;
    this.#root = reference.digest ?? reference.tag ?? 'latest';
    this.#name = formatImageReference(reference);
    this.#retry = retry;
  }

  async resolve(signal?: AbortSignal): Promise<ResolvedImage> {
    return (await this.resolveWithConfig(signal)).image;
  }

  /** Docker takes the digest of `configBytes` for the image's id. */
  async resolveWithConfig(signal?: AbortSignal): Promise<{ image: ResolvedImage; configBytes: Buffer }> {
    let configBytes: Buffer = Buffer.alloc(0);
    const manifest = (name: string): Promise<Buffer> =>
      retrying(this.#retry, () => this.#manifest(name, signal), signal);
    const root = await manifest(this.#root);
    const image = await resolveImage(this.#name, root, {
      manifest: ({ digest }) => manifest(digest),
      config: async (blob) => (configBytes = await buffer(this.streamBlob(blob, signal))),
    });
    return { image: { ...image, rootDigest: digestOf(root) }, configBytes };
  }

  isAt(rootDigest: Digest, signal?: AbortSignal): Promise<boolean> {
    return retrying(this.#retry, () => this.#names(this.#root, rootDigest, signal), signal);
  }

  streamBlob(blob: ImageBlob, signal?: AbortSignal): Chunks {
    return verified(this.#download(blob, undefined, signal), blob);
  }

  async readRange(blob: ImageBlob, offset: number, length: number, signal?: AbortSignal): Promise<Buffer> {
    const end = Math.min(offset + length, blob.size);
    if (end <= offset) return Buffer.alloc(0);
    const bytes = await collect(this.#download(blob, { offset, end }, signal), end - offset);
    if (bytes?.length === end - offset) return bytes;
    throw this.#noRanges();
  }

  #manifestRequest(tagOrDigest: string, signal?: AbortSignal): RepositoryRequest {
    return {
      path: `manifests/${tagOrDigest}`,
      headers: { accept: MANIFEST_TYPES.join(', ') },
      missing: `The image ${this.#name} does not exist; check its name and tag.`,
      signal,
    };
  }

  /** False also where the registry does not say: some refuse HEAD, and only a GET's answer gives a reason. */
  async #names(tagOrDigest: string, digest: Digest, signal?: AbortSignal): Promise<boolean> {
    try {
      const response = await this.#repository.get({ ...this.#manifestRequest(tagOrDigest, signal), method: 'HEAD' });
      await response.discard();
      return (response.header('docker-content-digest') ?? tagOrDigest) === digest;
    } catch (error) {
      if (error instanceof AenvError && error.kind !== 'unavailable') return false;
      throw error;
    }
  }

  async #manifest(tagOrDigest: string, signal?: AbortSignal): Promise<Buffer> {
    // The registry is asked even about a digest, because the image may be gone or the login revoked.
    const known = this.#manifests.get(tagOrDigest);
    if (known && (await this.#names(tagOrDigest, digestOf(known), signal))) return known;

    const response = await this.#repository.get(this.#manifestRequest(tagOrDigest, signal));
    const bytes = await collect(response.body, MAX_MANIFEST_BYTES);
    if (!bytes) throw tooLarge(`The manifest of ${this.#name}`, MAX_MANIFEST_BYTES);
    const expected = Digest.safeParse(tagOrDigest).data;
    const stated = response.header('content-type') === SCHEMA_1_TYPE ? '' : response.header('docker-content-digest');
    const digest = expected ?? Digest.safeParse(stated).data;
    if (digest && digest !== digestOf(bytes)) throw digestMismatch(digest);
    for (const name of [tagOrDigest, digestOf(bytes)]) this.#manifests.set(name, bytes);
    return bytes;
  }

  #noRanges(): AenvError {
    const message = `The registry of ${this.#name} does not serve byte ranges properly; use the image's ordinary form.`;
    return new AenvError('unsupported', message);
  }

  /** After a failure it goes on from the byte where it stopped. */
  async *#download(blob: ImageBlob, range: { offset: number; end: number } | undefined, signal?: AbortSignal): Chunks {
    const end = range?.end ?? blob.size;
    let position = range?.offset ?? 0;
    for (let failures = 0; position < end;) {
      try {
        const response = await this.#repository.get({
          path: `blobs/${blob.digest}`,
          headers: range || position > 0 ? { range: `bytes=${position}-${end - 1}` } : {},
          missing: `Blob ${shortDigest(blob.digest)} of ${this.#name} is missing; push the image again.`,
          signal,
        });
        // A whole blob can be resumed from a server that starts over, but a range read would cost all of it.
        let surplus = position - startOf(response);
        if (!(surplus === 0 || (surplus > 0 && !range))) {
          await response.discard();
          throw this.#noRanges();
        }
        for await (const chunk of response.body) {
          const fresh = chunk.subarray(Math.min(surplus, chunk.length));
          surplus -= chunk.length - fresh.length;
          if (fresh.length === 0) continue;
          position += fresh.length;
          failures = 0;
          yield fresh;
        }
        if (position < end) {
          const message = `${response.url.host} sent only part of blob ${shortDigest(blob.digest)}; push the image again.`;
          throw new AenvError('unavailable', message);
        }
      } catch (error) {
        await backOff(this.#retry, error, ++failures, signal);
      }
    }
  }
}
