import { once } from 'node:events';
import type { ClientRequest, IncomingMessage, OutgoingHttpHeaders } from 'node:http';
import { Agent, type AgentOptions, request, type ServerOptions } from 'node:https';
import { text } from 'node:stream/consumers';
import type { ConnectionOptions } from 'node:tls';
import type { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import type { HostRecord } from '../domain/host.ts';
import type { ClusterSecret } from '../domain/secrets.ts';

const ANSWER_TIMEOUT_MS = 5_000;
const CONNECT_TIMEOUT_MS = 10_000;
const PROBE_AFTER_MS = 10_000;

/**
 * TLS with a pre-shared key: each end proves that it knows the cluster secret, and no certificates are needed. Version
 * 1.3 would also accept a certificate in place of the key.
 */
const PRE_SHARED_TLS = {
  minVersion: 'TLSv1.2',
  maxVersion: 'TLSv1.2',
  ciphers: 'ECDHE-PSK-CHACHA20-POLY1305',
} as const;

/** Each host has its own, so one that has taken over another's address is not taken for it. */
const keyOf = (secret: ClusterSecret, host: string): Buffer => Buffer.from(secret.token('channel', host), 'hex');

export const hostTlsOptions = (secret: ClusterSecret, host: string): ServerOptions => ({
  ...PRE_SHARED_TLS,
  pskCallback: () => keyOf(secret, host),
});

export const hostUnreachable = (host: string, cause?: unknown): AenvError =>
  new AenvError('unavailable', `Host ${host} cannot be reached; try again shortly.`, { cause });

export interface HostRequest {
  method?: string;
  path?: string;
  headers?: OutgoingHttpHeaders;
  signal?: AbortSignal;
}

/** The connections to hosts. */
export class Channel {
  readonly #secret: ClusterSecret;
  readonly #agents = new Map<string, Agent>();

  constructor(secret: ClusterSecret) {
    this.#secret = secret;
  }

  request(host: HostRecord, options: HostRequest): ClientRequest {
    const outgoing = request(host.url, { ...options, agent: this.#agentOf(host.name) });
    outgoing.once('socket', (socket) => {
      if (outgoing.reusedSocket) return;
      const timer = setTimeout(() => outgoing.destroy(hostUnreachable(host.name)), CONNECT_TIMEOUT_MS);
      // A stream may be silent for hours, so only the kernel's probes notice a host that has vanished.
      socket.setKeepAlive(true, PROBE_AFTER_MS);
      for (const event of ['secureConnect', 'close']) socket.once(event, () => clearTimeout(timer));
    });
    return outgoing;
  }

  /** A question with a JSON answer. With a body it is a POST. */
  async ask<T>(
    host: HostRecord,
    path: string,
    schema: z.ZodType<T>,
    { body, signal, timeoutMs = ANSWER_TIMEOUT_MS }: { body?: unknown; signal?: AbortSignal; timeoutMs?: number } = {},
  ): Promise<T> {
    try {
      const method = body === undefined ? 'GET' : 'POST';
      const headers = { 'content-type': 'application/json' };
      const limits = [AbortSignal.timeout(timeoutMs), ...(signal ? [signal] : [])];
      const outgoing = this.request(host, { method, path, headers, signal: AbortSignal.any(limits) });
      const [answer] = (await once(outgoing.end(JSON.stringify(body)), 'response')) as [IncomingMessage];
      outgoing.on('error', () => undefined);
      const content = await text(answer);
      if (answer.statusCode !== 200) throw new Error(`${answer.statusCode}: ${content}`);
      return schema.parse(JSON.parse(content));
    } catch (cause) {
      throw hostUnreachable(host.name, cause);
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

  #agentOf(host: string): Agent {
    let agent = this.#agents.get(host);
    if (!agent) {
      const options: AgentOptions & ConnectionOptions = {
        ...PRE_SHARED_TLS,
        keepAlive: true,
        keepAliveMsecs: PROBE_AFTER_MS,
        noDelay: true,
        maxCachedSessions: 0,
        // Otherwise each `Host` that a client sends would get connections of its own.
        servername: '',
        pskCallback: () => ({ psk: keyOf(this.#secret, host), identity: 'aenv' }),
        checkServerIdentity: () => undefined,
      };
      this.#agents.set(host, (agent = new Agent(options)));
    }
    return agent;
  }
}
