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

export interface RepositoryOptions {
  http: Pick<Http, 'send'>;
  endpoint: Endpoint;
  /** It is called only when the registry asks, and again whenever it asks anew. */
  findLogin: () => Promise<Login | undefined>;
  /** The name of a team that may not use the host's logins. */
  noHostLoginsFor?: string;
}

/** One repository as one login sees it: what it has learnt is never used for another. */
export class Repository {
  readonly #http: RepositoryOptions['http'];
  readonly #endpoint: Endpoint;
  readonly #findLogin: () => Promise<Login | undefined>;
  readonly #noHostLoginsFor: string | undefined;
  /** Where the registry last redirected each path. Going straight there halves the cost of a range read. */
  readonly #shortcuts = new Map<string, URL>();
  #protocol: string;
  #authorization: Authorization | undefined;
  #authorizing: Promise<void> | undefined;
  #hasLogin = false;

  constructor({ http, endpoint, findLogin, noHostLoginsFor }: RepositoryOptions) {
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
    if ([401, 403].includes(response.status) && this.#isOwn(response)) {
      await response.discard();
      throw this.#denied();
    }
    throw await statusError(response);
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

  async #sendAuthorized(request: RepositoryRequest): Promise<HttpResponse> {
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
    const { repository } = this.#endpoint;
    this.#authorization = await answerChallenge(refusal, { http: this.#http, repository, login });
    if (!this.#authorization) throw this.#denied();
  }

  async #send(request: RepositoryRequest, authorization: Authorization | undefined): Promise<HttpResponse> {
    const { path, ...options } = request;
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
