import { once } from 'node:events';
import type { ClientRequest, IncomingMessage, OutgoingHttpHeaders } from 'node:http';
import { request } from 'node:https';
import type { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { AenvError } from '../../domain/errors.ts';
import type { HostRecord } from '../../domain/hosts/host.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import {
  HOST_RPC,
  type MethodSpec,
  REQUEST_HEADER,
  RPC_PATH,
  RpcFailure,
  type RpcMethod,
  type RpcRequest,
  type RpcResponse,
} from '../rpc.ts';
import { ConnectionPool, type Trust } from './connection-pool.ts';
import { channelKey } from './tls.ts';

const CALL_TIMEOUT_MS = 5_000;

export const hostUnreachable = (host: string, cause?: unknown): AenvError =>
  new AenvError('unavailable', `Host ${host} cannot be reached; try again shortly.`, { cause });

export interface HostRequest {
  method?: string;
  path?: string;
  headers?: OutgoingHttpHeaders;
  signal?: AbortSignal;
}

/** Both also end a call that has stayed open after its response. */
export interface CallOptions {
  signal?: AbortSignal;
  /** Infinity is no limit. @default 5000 */
  timeoutMs?: number;
}

/** Resolves at the headers of a response that is no failure. */
async function responseTo(outgoing: ClientRequest, signal: AbortSignal): Promise<IncomingMessage> {
  // Without the signal, a request that has no connection yet would not fail until it gets one.
  const [incoming] = (await once(outgoing, 'response', { signal })) as [IncomingMessage];
  if (incoming.statusCode === 200) return incoming;
  const { kind, message } = RpcFailure.parse(JSON.parse(await text(incoming)));
  throw kind ? new AenvError(kind, message) : new Error(`${String(incoming.statusCode)}: ${message}`);
}

const failureOf = (host: HostRecord, error: unknown): AenvError =>
  error instanceof AenvError ? error : hostUnreachable(host.name, error);

/** It reads on after that line, so that the connection returns to its pool when the call ends. */
function firstLine(incoming: IncomingMessage): Promise<string> {
  return new Promise((resolve, reject) => {
    let received = '';
    incoming.setEncoding('utf8').on('data', (chunk: string) => {
      received += chunk;
      if (received.endsWith('\n')) resolve(received);
    });
    incoming.on('end', () => resolve(received)).on('error', reject);
  });
}

/** The connections to hosts. */
export class Channel {
  readonly #secret: ClusterSecret;
  readonly #agents = new Map<string, ConnectionPool>();
  readonly #trust: Trust | undefined;

  constructor(secret: ClusterSecret, trust?: Trust) {
    this.#secret = secret;
    this.#trust = trust;
  }

  request(host: HostRecord, options: HostRequest): ClientRequest {
    return request(host.url, { ...options, agent: this.#agentOf(host.name) });
  }

  /** Throws the host's own `AenvError`. Any other failure counts as an unreachable host. */
  async call<M extends RpcMethod>(
    host: HostRecord,
    method: M,
    request: RpcRequest<M>,
    options: CallOptions = {},
  ): Promise<RpcResponse<M>> {
    const { response, staysOpen }: MethodSpec = HOST_RPC[method];
    try {
      const incoming = await this.#post(host, method, request, options);
      return response.parse(JSON.parse(await (staysOpen ? firstLine(incoming) : text(incoming)))) as RpcResponse<M>;
    } catch (error) {
      throw failureOf(host, error);
    }
  }

  /** A call whose response is bytes, which may take any time. It fails as `call` does. */
  async download<M extends RpcMethod>(
    host: HostRecord,
    method: M,
    request: RpcRequest<M>,
    signal: AbortSignal,
  ): Promise<{ size: number; content: Readable }> {
    try {
      const incoming = await this.#post(host, method, request, { signal, timeoutMs: Infinity });
      return { size: Number(incoming.headers['content-length']), content: incoming };
    } catch (error) {
      throw failureOf(host, error);
    }
  }

  /**
   * A call that also sends bytes, which may take any time. It fails as `call` does, and then leaves the rest of
   * `content` unread. If `content` breaks, `signal` must abort.
   */
  async upload<M extends RpcMethod>(
    host: HostRecord,
    method: M,
    request: RpcRequest<M>,
    content: Readable,
    signal: AbortSignal,
  ): Promise<RpcResponse<M>> {
    const { response }: MethodSpec = HOST_RPC[method];
    const headers = {
      [REQUEST_HEADER]: Buffer.from(JSON.stringify(request)).toString('base64'),
      'transfer-encoding': 'chunked',
    };
    const outgoing = this.request(host, { method: 'POST', path: RPC_PATH + method, headers, signal });
    // The host waits only so long for headers, and the first byte may be late.
    outgoing.on('error', () => undefined).flushHeaders();
    content.pipe(outgoing);
    try {
      const incoming = await responseTo(outgoing, signal);
      return response.parse(JSON.parse(await text(incoming))) as RpcResponse<M>;
    } catch (error) {
      content.unpipe(outgoing);
      if (!outgoing.writableFinished) outgoing.destroy();
      throw failureOf(host, error);
    }
  }

  /** Breaks every request to that host. */
  disconnect(host: string): void {
    this.#agents.get(host)?.destroy();
    this.#agents.delete(host);
  }

  close(): void {
    for (const host of this.#agents.keys()) this.disconnect(host);
  }

  #post(
    host: HostRecord,
    method: RpcMethod,
    body: unknown,
    { signal, timeoutMs = CALL_TIMEOUT_MS }: CallOptions,
  ): Promise<IncomingMessage> {
    const headers = { 'content-type': 'application/json' };
    const deadline = timeoutMs < Infinity ? AbortSignal.timeout(timeoutMs) : undefined;
    const limit = AbortSignal.any([deadline, signal].filter((each) => each !== undefined));
    const outgoing = this.request(host, { method: 'POST', path: RPC_PATH + method, headers, signal: limit });
    outgoing.on('error', () => undefined).end(JSON.stringify(body));
    return responseTo(outgoing, limit);
  }

  #agentOf(host: string): ConnectionPool {
    const agent = this.#agents.get(host) ?? new ConnectionPool(host, channelKey(this.#secret, host), this.#trust);
    this.#agents.set(host, agent);
    return agent;
  }
}
