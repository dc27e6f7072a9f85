// Single HTTP exchanges with registries, their token services and their storage.
import { isIP } from 'node:net';
import { Readable } from 'node:stream';
import { LRUCache } from 'lru-cache';
import { Agent, EnvHttpProxyAgent, request, type Dispatcher } from 'undici';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import { messageOf } from '../../util/errors.ts';
import { collect } from '../../util/streams.ts';
import { followLink, isLoopback } from './endpoint.ts';
import { parseJson } from './oci.ts';
import { PrivateAddress, publicAddressesOf, publicLookup } from './public-addresses.ts';
import { RetryLater } from './retry.ts';
import type { Chunks } from './source.ts';

const MAX_REDIRECTS = 10;
const REDIRECTS = [301, 302, 303, 307, 308];
/** The others would turn a write into a read. */
const REDIRECTS_OF_WRITES = [307, 308];
/** A registry may copy a large blob within its storage before it answers. */
const COMMIT_MS = 600_000;
const TRANSIENT = [408, 425, 500, 502, 503, 504, 520, 521, 522, 523, 524];
const MAX_ERROR_BYTES = 64 << 10;
const CHECKED_HOSTS = { max: 1_000, ttl: 10_000 };

const ErrorBody = z.object({ errors: z.array(z.object({ message: z.string() })) });

export interface HttpRequest {
  /** @default GET */
  method?: 'HEAD' | 'POST' | 'PUT' | 'DELETE';
  headers?: Record<string, string>;
  /** Goes only to the origin that was asked first. */
  authorization?: string;
  /** Called again for each redirect. */
  body?: () => Chunks | Buffer;
  /** Makes the request a POST, which is not redirected. */
  form?: URLSearchParams;
  /** The name of a team that may reach only public addresses. */
  publicOnlyFor?: string;
  signal?: AbortSignal;
}

/** Read `body` or call `discard`, or the connection is lost to the pool. */
export interface HttpResponse {
  /** After redirects. */
  url: URL;
  status: number;
  header(name: string): string | undefined;
  body: Chunks;
  discard(): Promise<void>;
}

const codeOf = (error: unknown): string => (error instanceof Error && 'code' in error ? String(error.code) : '');

/** The server answered a TLS handshake with something else, as a plain HTTP server does. */
export class NotTls extends AenvError {}

// Messages name the host alone, because the query of a storage URL is a credential.
function networkError({ host }: URL, cause: unknown): AenvError {
  const code = codeOf(cause);
  if (/^(EPROTO|ERR_SSL_(WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG))$/.test(code)) {
    return new NotTls('failed', `${host} does not speak HTTPS, which only a registry on loopback may omit.`, { cause });
  }
  if (/CERT|SIGNATURE/.test(code)) {
    const message = `The certificate of ${host} is not trusted (${code}); name its authority in NODE_EXTRA_CA_CERTS.`;
    return new AenvError('failed', message, { cause });
  }
  if (code === 'ENOTFOUND') {
    return new AenvError('not-found', `The host ${host} is unknown; check the image's name.`, { cause });
  }
  const fault = /TIMEOUT/.test(code) ? 'stopped answering' : `cannot be reached (${code || quoted(messageOf(cause))})`;
  return new AenvError('unavailable', `${host} ${fault}; check the registry and the network.`, { cause });
}

function refusal({ host }: URL, team: string, why: string): AenvError {
  const remedy = `the operator allows that with \`aenv team set ${team} --private-registries\``;
  return new AenvError('forbidden', `${host} ${why}, and team ${team} may use only public ones; ${remedy}.`);
}

/** For a status that the caller has no better words for. It uses up the body. */
export async function statusError(
  response: HttpResponse,
  remedy = 'check that it is a container registry and holds the image',
): Promise<AenvError> {
  const { status, url } = response;
  const body = await collect(response.body, MAX_ERROR_BYTES).catch(() => undefined);
  const said = ErrorBody.safeParse(parseJson(body ?? '')).data?.errors[0]?.message;
  const answer = `${url.host} answered ${status}${said ? ` ${quoted(said)}` : ''}`;
  const retryAfter = response.header('retry-after');
  if (status === 429) {
    return new RetryLater(`${answer}; wait for its rate limit, give credentials or use a mirror.`, retryAfter);
  }
  if (TRANSIENT.includes(status)) return new RetryLater(`${answer}; try again later.`, retryAfter);
  return new AenvError('failed', `${answer}; ${remedy}.`);
}

export class Http {
  readonly #local: Dispatcher;
  readonly #remote: Dispatcher;
  /** It shares no connection with `#remote`, whose addresses nobody has checked. */
  readonly #public: Dispatcher;
  readonly #hasProxy: boolean;
  readonly #checked = new LRUCache<string, true>(CHECKED_HOSTS);

  constructor(env: NodeJS.ProcessEnv, stallMs: number) {
    const options = { headersTimeout: stallMs, bodyTimeout: stallMs, keepAliveTimeout: 30_000, allowH2: false };
    // Plain HTTP is allowed on loopback, so a certificate there has nothing to prove.
    this.#local = new Agent({ ...options, connect: { timeout: stallMs, rejectUnauthorized: false } });
    const proxy = {
      httpProxy: '',
      httpsProxy: env.https_proxy ?? env.HTTPS_PROXY ?? '',
      noProxy: env.no_proxy ?? env.NO_PROXY ?? '',
    };
    this.#remote = new EnvHttpProxyAgent({ ...options, ...proxy });
    this.#public = new EnvHttpProxyAgent({ ...options, ...proxy, connect: { lookup: publicLookup } });
    this.#hasProxy = proxy.httpsProxy !== '';
  }

  async send(first: URL, options: HttpRequest): Promise<HttpResponse> {
    let { authorization } = options;
    const followed = (options.method ?? 'HEAD') === 'HEAD' ? REDIRECTS : REDIRECTS_OF_WRITES;
    for (let url = first, redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
      if (url.origin !== first.origin) authorization = undefined;
      const response = await this.#exchange(url, { ...options, authorization });
      const location = response.header('location');
      if (!followed.includes(response.status) || location === undefined || options.form) return response;
      await response.discard();
      url = followLink(url, location);
    }
    throw new AenvError('failed', `${first.host} redirects more than ${MAX_REDIRECTS} times; check the registry.`);
  }

  async close(): Promise<void> {
    await Promise.all([this.#local.destroy(), this.#remote.destroy(), this.#public.destroy()]);
  }

  /** A socket looks up neither an address nor a name that it hands to a proxy, so those are checked here. */
  async #dispatcherFor(url: URL, team: string | undefined): Promise<Dispatcher> {
    if (team === undefined) return isLoopback(url) ? this.#local : this.#remote;
    if (isLoopback(url)) throw new PrivateAddress();
    const host = url.hostname.replace(/^\[|\]$/g, '');
    if ((this.#hasProxy || isIP(host) !== 0) && !this.#checked.has(host)) {
      await publicAddressesOf(host).catch((error: unknown) => {
        if (codeOf(error) !== 'ENOTFOUND') throw error;
        throw refusal(url, team, "is unknown to the host's resolver, so its address may be private");
      });
      this.#checked.set(host, true);
    }
    return this.#public;
  }

  async #exchange(url: URL, options: HttpRequest): Promise<HttpResponse> {
    const { method, headers, authorization, form, publicOnlyFor: team, signal } = options;
    const fail = (error: unknown): never => {
      signal?.throwIfAborted();
      if (error instanceof PrivateAddress) throw refusal(url, team ?? '', 'is at a private address');
      throw error instanceof AenvError ? error : networkError(url, error);
    };
    const dispatcher = await this.#dispatcherFor(url, team).catch(fail);
    const content = options.body?.();
    const response = await request(url, {
      dispatcher,
      method: form ? 'POST' : (method ?? 'GET'),
      body:
        form?.toString() ??
        (Buffer.isBuffer(content) ? content : content && Readable.from(content, { objectMode: false })),
      headersTimeout: content && COMMIT_MS,
      headers: {
        'user-agent': 'aenv',
        ...headers,
        ...(authorization && { authorization }),
        ...(form && { 'content-type': 'application/x-www-form-urlencoded' }),
      },
      signal,
    }).catch(fail);
    // An error before the first read must not be an unhandled one; the read still sees it.
    response.body.on('error', () => undefined);
    async function* body(): Chunks {
      try {
        yield* response.body;
      } catch (error) {
        fail(error);
      }
    }
    return {
      url,
      status: response.statusCode,
      header: (name) => [response.headers[name] ?? []].flat().join(', ') || undefined,
      body: body(),
      discard: () => response.body.dump().catch(() => undefined),
    };
  }
}
