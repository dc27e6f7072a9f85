import { LRUCache } from 'lru-cache';
import type { RegistryCredentials } from '../../domain/images/credentials.ts';
import type { ImageReference } from '../../domain/images/reference.ts';
import { loginOf } from './credentials.ts';
import { dockerLogin } from './docker-config.ts';
import { endpointOf, parseMirror, type Endpoint } from './endpoint.ts';
import { Http } from './http.ts';
import { ManifestCache } from './manifest-cache.ts';
import { RegistrySource } from './registry-source.ts';
import { Repository } from './repository.ts';
import { DEFAULT_RETRY, type RetryPolicy } from './retry.ts';
import { digestOf } from './source.ts';

const MAX_REMEMBERED_REPOSITORIES = 1000;

export interface RegistryClientOptions {
  /** Read for `DOCKER_CONFIG`, `HOME` and the proxy's variables, and given to credential helpers. */
  env: NodeJS.ProcessEnv;
  /** `AENV_REGISTRY_MIRROR`: the registry that stands in for Docker Hub. */
  mirror?: string;
  /** How long a server may stay silent. @default 30 seconds */
  stallMs?: number;
  retry?: Partial<RetryPolicy>;
  /** @default the region's own */
  ecrEndpoint?: string;
}

/** Make one for the process: it holds the connections, the tokens and the manifests. */
export class RegistryClient {
  readonly #options: RegistryClientOptions;
  readonly #mirror: Endpoint | undefined;
  readonly #http: Http;
  readonly #repositories = new LRUCache<string, Repository>({ max: MAX_REMEMBERED_REPOSITORIES });
  readonly #manifests = new ManifestCache();

  constructor(options: RegistryClientOptions) {
    this.#options = options;
    this.#mirror = options.mirror ? parseMirror(options.mirror) : undefined;
    this.#http = new Http(options.env, options.stallMs ?? 30_000);
  }

  /** Cheap, and sends nothing. Without `credentials`, those in Docker's config are used. */
  source(reference: ImageReference, credentials?: RegistryCredentials): RegistrySource {
    const endpoint = endpointOf(reference, this.#mirror);
    const key = digestOf(Buffer.from(JSON.stringify([endpoint, credentials])));
    return new RegistrySource(reference, {
      repository: this.#repository(key, endpoint, credentials),
      manifests: this.#manifests.scoped(key),
      retry: { ...DEFAULT_RETRY, ...this.#options.retry },
    });
  }

  close(): Promise<void> {
    return this.#http.close();
  }

  #repository(key: string, endpoint: Endpoint, credentials?: RegistryCredentials): Repository {
    const repository =
      this.#repositories.get(key) ??
      new Repository(this.#http, endpoint, () =>
        credentials ? loginOf(credentials, this.#options) : dockerLogin(endpoint.host, this.#options.env),
      );
    this.#repositories.set(key, repository);
    return repository;
  }
}
