import { AenvError } from '../../domain/errors.ts';
import { answerChallenge, type Authorization } from './challenge.ts';
import type { Login } from './docker-config.ts';
import type { Endpoint } from './endpoint.ts';
import { NotTls, statusError, type Http, type HttpRequest, type HttpResponse } from './http.ts';

export interface RepositoryRequest extends Pick<HttpRequest, 'method' | 'headers' | 'signal'> {
  /** Below the repository, such as `manifests/latest`. */
  path: string;
  /** The message for a 404. */
  missing: string;
}

export interface WriteRequest extends Pick<HttpRequest, 'method' | 'headers' | 'body' | 'signal'> {
  /** Below the repository, or where the registry wants an upload. */
  path: string | URL;
}

export interface RepositoryOptions {
  http: Pick<Http, 'send'>;
  endpoint: Endpoint;
  /** It is called only when the registry asks, and again whenever it asks anew. */
  findLogin: () => Promise<Login | undefined>;
  /** The name of a team that may not use the host's logins. */
  noHostLoginsFor?: string;
  /** It asks to push too, and to read that repository of the same registry. */
  push?: { mountFrom?: string };
}

/** One repository as one login sees it: what it has learnt is never used for another. */
export class Repository {
  readonly #http: RepositoryOptions['http'];
  readonly #endpoint: Endpoint;
  readonly #findLogin: () => Promise<Login | undefined>;
  readonly #noHostLoginsFor: string | undefined;
  readonly #push: RepositoryOptions['push'];
  /** Where the registry last redirected each path. Going straight there halves the cost of a range read. */
  readonly #shortcuts = new Map<string, URL>();
  #protocol: string;
  #authorization: Authorization | undefined;
  #authorizing: Promise<void> | undefined;
  #hasLogin = false;

  constructor({ http, endpoint, findLogin, noHostLoginsFor, push }: RepositoryOptions) {
    this.#push = push;
    this.#http = http;
    this.#endpoint = endpoint;
    this.#findLogin = findLogin;
    this.#noHostLoginsFor = noHostLoginsFor;
    this.#protocol = endpoint.protocol ?? 'https:';
  }

  /** One attempt, which gives a 200 or a 206 or throws. */
  async get(request: RepositoryRequest): Promise<HttpResponse> {
    const response = (await this.#tryShortcut(request)) ?? (await this.#sendAuthorized(request));
    if (isSuccess(response)) {
      if (request.headers?.range && !this.#isOwn(response)) this.#shortcuts.set(request.path, response.url);
      return response;
    }
    if (response.status === 404) {
      await response.discard();
      throw new AenvError('not-found', request.missing);
    }
    throw await this.#failure(response);
  }

  /** One attempt, which succeeds or throws. Its answer's body has been dropped. */
  async write(request: WriteRequest): Promise<HttpResponse> {
    const response = await this.#sendAuthorized(request);
    if (response.status >= 300)
      throw await this.#failure(response, 'check that it is a registry that takes OCI images');
    await response.discard();
    return response;
  }

  async #failure(response: HttpResponse, remedy?: string): Promise<AenvError> {
    if (![401, 403].includes(response.status) || !this.#isOwn(response)) return statusError(response, remedy);
    await response.discard();
    return this.#denied();
  }

  #url(path: string): URL {
    return new URL(`${this.#protocol}//${this.#endpoint.host}/v2/${this.#endpoint.repository}/${path}`);
  }

  #isOwn(response: HttpResponse): boolean {
    return response.url.origin === this.#url('').origin;
  }

  #denied(): AenvError {
    // Not `unauthenticated`, which a client would take to be about its API key.
    const { host, repository } = this.#endpoint;
    if (this.#push) {
      const remedy = this.#hasLogin ? 'check the login and the name' : 'give a login, as with `docker login`';
      return new AenvError('invalid', `${host} refused a push to ${repository}; ${remedy}.`);
    }
    const team = this.#noHostLoginsFor;
    // Whether the host has a login for it is not the team's to learn.
    const more = team
      ? ` The operator lets a team use the hosts' logins with \`aenv team set ${team} --host-logins\`.`
      : '';
    return this.#hasLogin
      ? new AenvError('invalid', `${host} refused the credentials for ${repository}; check them and the name.`)
      : new AenvError('not-found', `${host} has no public ${repository}; check the name, or give credentials.${more}`);
  }

  async #tryShortcut({ path, headers, signal }: RepositoryRequest): Promise<HttpResponse | undefined> {
    const url = this.#shortcuts.get(path);
    if (!url) return undefined;
    // Such URLs expire, and only the registry can say why one fails.
    const response = await this.#http.send(url, { headers, signal }).catch(() => undefined);
    if (response && isSuccess(response)) return response;
    await response?.discard();
    this.#shortcuts.delete(path);
    return undefined;
  }

  async #sendAuthorized(request: WriteRequest): Promise<HttpResponse> {
    if (this.#authorization && this.#authorization.expiresAt < Date.now()) this.#authorization = undefined;
    const tried = this.#authorization;
    let response = await this.#send(request, tried);
    if (tried && response.status === 403 && this.#isOwn(response)) {
      // ECR refuses an expired login so. Only a request without one gets the challenge.
      await response.discard();
      response = await this.#send(request, undefined);
    }
    // Storage that a redirect led to may not ask for the login.
    if (response.status !== 401 || !this.#isOwn(response)) return response;
    await response.discard();
    if (!this.#authorization || this.#authorization === tried) {
      await (this.#authorizing ??= this.#authorize(response).finally(() => (this.#authorizing = undefined)));
    }
    return this.#send(request, this.#authorization);
  }

  async #authorize(refusal: HttpResponse): Promise<void> {
    const login = await this.#findLogin();
    this.#hasLogin = login !== undefined;
    const scopes = [`repository:${this.#endpoint.repository}:${this.#push ? 'pull,push' : 'pull'}`];
    if (this.#push?.mountFrom) scopes.push(`repository:${this.#push.mountFrom}:pull`);
    this.#authorization = await answerChallenge(refusal, { http: this.#http, scopes, login });
    if (!this.#authorization) throw this.#denied();
  }

  async #send(request: WriteRequest, authorization: Authorization | undefined): Promise<HttpResponse> {
    const { path, ...options } = request;
    if (path instanceof URL) {
      const isOwn = path.origin === this.#url('').origin;
      return this.#http.send(path, { ...options, authorization: isOwn ? authorization?.header : undefined });
    }
    const url = this.#url(path);
    try {
      return await this.#http.send(url, { ...options, authorization: authorization?.header });
    } catch (error) {
      if (!(error instanceof NotTls) || this.#endpoint.protocol || url.protocol === 'http:') throw error;
      this.#protocol = 'http:';
      return this.#send(request, authorization);
    }
  }
}

const isSuccess = ({ status }: HttpResponse): boolean => status === 200 || status === 206;
