// Single HTTP exchanges with registries, their token services and their storage.
import { Agent, EnvHttpProxyAgent, request, type Dispatcher } from 'undici';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import { messageOf } from '../../util/errors.ts';
import { collect } from '../../util/streams.ts';
import { followLink, isLoopback } from './endpoint.ts';
import { parseJson } from './oci.ts';
import { RetryLater } from './retry.ts';
import type { Chunks } from './source.ts';

const MAX_REDIRECTS = 10;
const REDIRECTS = [301, 302, 303, 307, 308];
const TRANSIENT = [408, 425, 500, 502, 503, 504, 520, 521, 522, 523, 524];
const MAX_ERROR_BYTES = 64 << 10;

const ErrorBody = z.object({ errors: z.array(z.object({ message: z.string() })) });

export interface HttpRequest {
  /** @default GET */
  method?: 'HEAD';
  headers?: Record<string, string>;
  /** Goes only to the origin that was asked first. */
  authorization?: string;
  /** Makes the request a POST, which is not redirected. */
  form?: URLSearchParams;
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

/** For a status that the caller has no better words for. It uses up the body. */
export async function statusError(response: HttpResponse): Promise<AenvError> {
  const { status, url } = response;
  const body = await collect(response.body, MAX_ERROR_BYTES).catch(() => undefined);
  const said = ErrorBody.safeParse(parseJson(body ?? '')).data?.errors[0]?.message;
  const answer = `${url.host} answered ${status}${said ? ` ${quoted(said)}` : ''}`;
  const retryAfter = response.header('retry-after');
  if (status === 429) {
    return new RetryLater(`${answer}; wait for its rate limit, give credentials or use a mirror.`, retryAfter);
  }
  if (TRANSIENT.includes(status)) return new RetryLater(`${answer}; try again later.`, retryAfter);
  return new AenvError('failed', `${answer}; check that it is a container registry and holds the image.`);
}

export class Http {
  readonly #local: Dispatcher;
  readonly #remote: Dispatcher;

  constructor(env: NodeJS.ProcessEnv, stallMs: number) {
    const options = { headersTimeout: stallMs, bodyTimeout: stallMs, keepAliveTimeout: 30_000, allowH2: false };
    // Plain HTTP is allowed on loopback, so a certificate there has nothing to prove.
    this.#local = new Agent({ ...options, connect: { timeout: stallMs, rejectUnauthorized: false } });
    this.#remote = new EnvHttpProxyAgent({
      ...options,
      httpProxy: '',
      httpsProxy: env.https_proxy ?? env.HTTPS_PROXY ?? '',
      noProxy: env.no_proxy ?? env.NO_PROXY ?? '',
    });
  }

  async send(first: URL, options: HttpRequest): Promise<HttpResponse> {
    let { authorization } = options;
    for (let url = first, redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
      if (url.origin !== first.origin) authorization = undefined;
      const response = await this.#exchange(url, { ...options, authorization });
      const location = response.header('location');
      if (!REDIRECTS.includes(response.status) || location === undefined || options.form) return response;
      await response.discard();
      url = followLink(url, location);
    }
    throw new AenvError('failed', `${first.host} redirects more than ${MAX_REDIRECTS} times; check the registry.`);
  }

  async close(): Promise<void> {
    await Promise.all([this.#local.destroy(), this.#remote.destroy()]);
  }

  async #exchange(url: URL, { method, headers, authorization, form, signal }: HttpRequest): Promise<HttpResponse> {
    const fail = (error: unknown): never => {
      signal?.throwIfAborted();
      throw networkError(url, error);
    };
    const response = await request(url, {
      dispatcher: isLoopback(url) ? this.#local : this.#remote,
      method: form ? 'POST' : (method ?? 'GET'),
      body: form?.toString(),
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
