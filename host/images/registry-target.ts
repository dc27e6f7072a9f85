// Pushes, by the OCI distribution specification.
import { AenvError } from '../../domain/errors.ts';
import type { ImageBlob } from '../../domain/images/image.ts';
import { formatImageReference, type ImageReference } from '../../domain/images/reference.ts';
import { collect } from '../../util/streams.ts';
import { followLink } from './endpoint.ts';
import type { HttpResponse } from './http.ts';
import { MANIFEST_TYPES, MAX_MANIFEST_BYTES, tooLarge } from './oci.ts';
import type { Repository } from './repository.ts';
import { retrying, type RetryPolicy } from './retry.ts';
import type { Chunks } from './source.ts';

const UPLOADS = 'blobs/uploads/';
const ABANDON_MS = 5_000;

export interface OutgoingBlob extends ImageBlob {
  /** From the start, each time. */
  read: () => Chunks | Buffer;
  /** An image that has it. */
  from?: ImageReference;
}

export interface RegistryTargetOptions {
  /** The repository, with the right to read another of its registry too. */
  open: (mountFrom?: string) => Repository;
  retry: RetryPolicy;
}

const unlessAbsent = <T>(call: Promise<T>): Promise<T | undefined> =>
  call.catch((error: unknown) => {
    if (error instanceof AenvError && error.kind === 'not-found') return undefined;
    throw error;
  });

function locationOf(response: HttpResponse): URL {
  const location = response.header('location');
  if (location !== undefined) return followLink(response.url, location);
  throw new AenvError('failed', `${response.url.host} named no place to upload to; check that it is a registry.`);
}

/** One tag of one repository. */
export class RegistryTarget {
  readonly #reference: ImageReference;
  readonly #options: RegistryTargetOptions;
  readonly #repository: Repository;
  readonly #manifestPath: string;

  constructor(reference: ImageReference, options: RegistryTargetOptions) {
    this.#reference = reference;
    this.#options = options;
    this.#repository = options.open();
    this.#manifestPath = `manifests/${reference.tag ?? 'latest'}`;
  }

  /** Fails as a push would for its login, and stores nothing. */
  requireAccess(signal: AbortSignal): Promise<void> {
    return retrying(this.#options.retry, async () => this.#abandon(await this.#begin(signal)), signal);
  }

  /** The manifest or index that the tag stands for now. */
  current(signal: AbortSignal): Promise<Buffer | undefined> {
    const read = async (): Promise<Buffer | undefined> => {
      const request = { path: this.#manifestPath, headers: { accept: MANIFEST_TYPES.join(', ') }, missing: '', signal };
      const response = await unlessAbsent(this.#repository.get(request));
      const bytes = response && (await collect(response.body, MAX_MANIFEST_BYTES));
      if (response && !bytes)
        throw tooLarge(`The manifest of ${formatImageReference(this.#reference)}`, MAX_MANIFEST_BYTES);
      return bytes;
    };
    return retrying(this.#options.retry, read, signal);
  }

  /** It reads the blob only if the registry neither has it nor can mount it. */
  putBlob(blob: OutgoingBlob, signal: AbortSignal): Promise<void> {
    const put = async (): Promise<void> => {
      const request = { method: 'HEAD', path: `blobs/${blob.digest}`, missing: '', signal } as const;
      const present = await unlessAbsent(this.#repository.get(request));
      if (present) return present.discard();
      const mounting = await this.#mount(blob, signal);
      if (mounting?.status === 201) return;
      await this.#upload(mounting ? locationOf(mounting) : await this.#begin(signal), blob, signal);
    };
    return retrying(this.#options.retry, put, signal);
  }

  async putManifest(bytes: Buffer, mediaType: string, signal: AbortSignal): Promise<void> {
    const request = { path: this.#manifestPath, headers: { 'content-type': mediaType }, body: () => bytes, signal };
    await retrying(this.#options.retry, () => this.#repository.write({ ...request, method: 'PUT' }), signal);
  }

  async #begin(signal: AbortSignal): Promise<URL> {
    return locationOf(await this.#repository.write({ method: 'POST', path: UPLOADS, signal }));
  }

  /** A registry that will not mount it begins an upload instead, or refuses. */
  async #mount({ digest, from }: OutgoingBlob, signal: AbortSignal): Promise<HttpResponse | undefined> {
    if (from?.registry !== this.#reference.registry) return undefined;
    const path = `${UPLOADS}?${new URLSearchParams({ mount: digest, from: from.repository }).toString()}`;
    const mounting = this.#options.open(from.repository).write({ method: 'POST', path, signal });
    return mounting.catch(() => {
      signal.throwIfAborted();
      return undefined;
    });
  }

  async #upload(location: URL, { digest, size, read }: OutgoingBlob, signal: AbortSignal): Promise<void> {
    const path = new URL(location);
    // The rest of the query is the registry's, and may be signed as it is spelt.
    path.search += `${path.search ? '&' : ''}digest=${encodeURIComponent(digest)}`;
    const headers = { 'content-type': 'application/octet-stream', 'content-length': String(size) };
    try {
      await this.#repository.write({ method: 'PUT', path, headers, body: read, signal });
    } catch (error) {
      await this.#abandon(location);
      throw error;
    }
  }

  /** Many registries refuse this, and all drop an upload after a while. */
  async #abandon(path: URL): Promise<void> {
    const signal = AbortSignal.timeout(ABANDON_MS);
    await this.#repository.write({ method: 'DELETE', path, signal }).catch(() => undefined);
  }
}
