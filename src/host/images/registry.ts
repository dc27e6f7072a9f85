import type { RegistryCredentials } from '../../domain/image-credentials.ts';
import type { ImageReference } from '../../domain/image-reference.ts';
import { loginOf } from './credentials.ts';
import { dockerLogin } from './docker-config.ts';
import { endpointOf, parseMirror, type Endpoint } from './endpoint.ts';
import { Http } from './http.ts';
import { RegistrySource } from './registry-source.ts';
import { Repository } from './repository.ts';
import { DEFAULT_RETRY, type RetryPolicy } from './retry.ts';
import { digestOf, type ImageSource } from './source.ts';

const MAX_REMEMBERED_REPOSITORIES = 1000;

export interface RegistryClientOptions {
  /** Read for `DOCKER_CONFIG`, `HOME`, `HTTPS_PROXY` and `NO_PROXY`, and given to credential helpers. */
  env: NodeJS.ProcessEnv;
  /** `AENV_REGISTRY_MIRROR`: the registry that stands in for Docker Hub. */
  mirror?: string;
  /** How long a server may stay silent. @default 30 seconds */
  stallMs?: number;
  retry?: Partial<RetryPolicy>;
  /** @default the region's own */
  ecrEndpoint?: string;
}

/** Make one for the process: it holds the connections and the tokens. */
export class RegistryClient {
  readonly #options: RegistryClientOptions;
  readonly #mirror: Endpoint | undefined;
  readonly #http: Http;
  /** The most recently used comes last. */
  readonly #repositories = new Map<string, Repository>();

  constructor(options: RegistryClientOptions) {
    this.#options = options;
    this.#mirror = options.mirror ? parseMirror(options.mirror) : undefined;
    this.#http = new Http(options.env, options.stallMs ?? 30_000);
  }

  /** Cheap, and sends nothing. Without `credentials`, those in Docker's config are used. */
  source(reference: ImageReference, credentials?: RegistryCredentials): ImageSource {
    const repository = this.#repository(endpointOf(reference, this.#mirror), credentials);
    return new RegistrySource(repository, reference, { ...DEFAULT_RETRY, ...this.#options.retry });
  }

  close(): Promise<void> {
    return this.#http.close();
  }

  #repository(endpoint: Endpoint, credentials?: RegistryCredentials): Repository {
    const { env, ecrEndpoint } = this.#options;
    const key = digestOf(Buffer.from(JSON.stringify([endpoint, credentials])));
    const repository =
      this.#repositories.get(key) ??
      new Repository(this.#http, endpoint, () =>
        credentials ? loginOf(credentials, ecrEndpoint) : dockerLogin(endpoint.host, env),
      );
    this.#repositories.delete(key);
    this.#repositories.set(key, repository);
    const [oldest = ''] = this.#repositories.keys();
    if (this.#repositories.size > MAX_REMEMBERED_REPOSITORIES) this.#repositories.delete(oldest);
    return repository;
  }
}
