import { LRUCache } from 'lru-cache';
import type { RegistryCredentials } from '../../domain/images/credentials.ts';
import { DOCKER_HUB, type ImageReference } from '../../domain/images/reference.ts';
import type { Puller } from '../../domain/teams.ts';
import { loginOf } from './credentials.ts';
import { dockerLogin, type Login } from './docker-config.ts';
import { endpointOf, parseMirror, type Endpoint } from './endpoint.ts';
import { Http } from './http.ts';
import { ManifestCache } from './manifest-cache.ts';
import { RegistrySource } from './registry-source.ts';
import { RegistryTarget } from './registry-target.ts';
import { Repository, type RepositoryOptions } from './repository.ts';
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

/** The registries that one team can reach. */
export interface Registries {
  /** Cheap, and sends nothing. Without `credentials`, those in Docker's config are used if the team may. */
  source(reference: ImageReference, credentials?: RegistryCredentials): RegistrySource;
  /** No team pushes with a login of the host's, which was put there to read with, nor to the mirror. */
  target(reference: ImageReference, login?: Login): RegistryTarget;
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

  for(puller: Puller): Registries {
    return {
      source: (reference, credentials) => this.#source(puller, reference, credentials),
      target: (reference, login) => this.#target(puller, reference, login),
    };
  }

  close(): Promise<void> {
    return this.#http.close();
  }

  #target({ name, privateRegistries }: Puller, reference: ImageReference, login?: Login): RegistryTarget {
    const publicOnlyFor = privateRegistries ? undefined : name;
    const send: Http['send'] = (url, request) => this.#http.send(url, { ...request, publicOnlyFor });
    const options = { http: { send }, endpoint: endpointOf(reference), findLogin: () => Promise.resolve(login) };
    return new RegistryTarget(reference, {
      open: (mountFrom) => new Repository({ ...options, push: { mountFrom } }),
      retry: { ...DEFAULT_RETRY, ...this.#options.retry },
    });
  }

  #source(puller: Puller, reference: ImageReference, credentials?: RegistryCredentials): RegistrySource {
    const { name, hostLogins, privateRegistries } = puller;
    const endpoint = endpointOf(reference, this.#mirror);
    // The operator has chosen the mirror, and so also where that redirects to.
    const isMirrored = this.#mirror !== undefined && reference.registry === DOCKER_HUB;
    const publicOnlyFor = privateRegistries || isMirrored ? undefined : name;
    const noHostLoginsFor = hostLogins ? undefined : name;
    // Tokens and manifests are shared only by those who could have fetched them alike.
    const key = digestOf(Buffer.from(JSON.stringify([endpoint, credentials, publicOnlyFor, noHostLoginsFor])));
    const findLogin: RepositoryOptions['findLogin'] = async () => {
      if (credentials) return loginOf(credentials, this.#options);
      return hostLogins ? dockerLogin(endpoint.host, this.#options.env) : undefined;
    };
    const send: Http['send'] = (url, request) => this.#http.send(url, { ...request, publicOnlyFor });
    const repository =
      this.#repositories.get(key) ?? new Repository({ http: { send }, endpoint, findLogin, noHostLoginsFor });
    this.#repositories.set(key, repository);
    return new RegistrySource(reference, {
      repository,
      manifests: this.#manifests.scoped(key),
      retry: { ...DEFAULT_RETRY, ...this.#options.retry },
    });
  }
}
