import type { X509Certificate } from 'node:crypto';
import type { Socket } from 'node:net';
import { createSecureContext, createServer, getCACertificates, type SecureContext, type TLSSocket } from 'node:tls';
import type { Logger } from 'pino';
import type { RuleHeaders } from '../../domain/header-rules.ts';
import type { TeamSecrets } from '../../store/team-secrets.ts';
import { messageOf } from '../../util/errors.ts';
import type { Authority } from './authority.ts';
import { secure } from './dialer.ts';
import { relayHttp1 } from './ruled-http1.ts';
import { relayHttp2, type StreamCount } from './ruled-http2.ts';
import { changesOf, checkRequest, Refusal, type Rule } from './ruled-requests.ts';

const [HTTP_2, HTTP_1] = ['h2', 'http/1.1'];

export interface InterceptorOptions {
  authority: Authority;
  secrets: Pick<TeamSecrets, 'values'>;
  /** These may vouch for a server, beside the public authorities. */
  extraAuthorities: X509Certificate[];
  logger: Logger;
}

/** A guest's connection to a name with a rule. */
export interface Interception {
  /** With its ClientHello still to be read. */
  guest: Socket;
  name: string;
  /** Those that the ClientHello offers. */
  protocols: string[];
  teamId: string;
  streams: StreamCount;
  /** The rule's, as they are now. */
  headers: () => RuleHeaders;
  /** Connects to that name's port 443. */
  dial: () => Promise<Socket>;
  /** Aborts when the guest's connection closes. */
  signal: AbortSignal;
}

/** Ends a guest's TLS, adds its rule's headers to each request, and sends that to the verified server. */
export class Interceptor {
  readonly #options: InterceptorOptions;
  readonly #streams: StreamCount = { open: 0 };
  #trusted: SecureContext | undefined;

  constructor(options: InterceptorOptions) {
    this.#options = options;
  }

  /** The server is asked first, and the guest then gets the protocol that it chose. So nothing needs translating. */
  async serve(interception: Interception): Promise<void> {
    const { protocols, streams, signal } = interception;
    const offered = [HTTP_2, HTTP_1].filter((protocol) => protocols.includes(protocol));
    const first = this.#connect(interception, offered);
    const upstream = await first.catch(() => undefined);
    // Until a relay has taken it over.
    const abandon = (): void => void upstream?.destroy();
    if (signal.aborted) return abandon();
    signal.addEventListener('abort', abandon);

    const isHttp2 = upstream?.alpnProtocol === HTTP_2;
    const guest = await this.#accept(interception, isHttp2 ? HTTP_2 : HTTP_1);
    const rule = this.#ruleOf(interception);
    // A session on a connection that has already broken would never hear of that.
    if (isHttp2)
      return upstream.destroyed
        ? void guest.destroy()
        : relayHttp2(guest, rule, upstream, { guest: streams, host: this.#streams });
    let isFirst = true;
    relayHttp1(guest, rule, () => {
      // A failure is the first request's answer. The server may have closed a connection that lay idle.
      const connection = isFirst && upstream?.writable !== false ? first : this.#connect(interception, [HTTP_1]);
      isFirst = false;
      signal.removeEventListener('abort', abandon);
      return connection;
    });
  }

  async #connect({ name, dial, signal }: Interception, ALPNProtocols: string[]): Promise<TLSSocket> {
    const socket = await dial().catch((cause: unknown) => {
      throw new Refusal(502, messageOf(cause), { cause });
    });
    // Made at its first use, since it reads every public authority.
    this.#trusted ??= createSecureContext({
      ca: [...getCACertificates(), ...this.#options.extraAuthorities.map(String)],
    });
    const options = { host: name, ALPNProtocols, secureContext: this.#trusted };
    const secured = await secure(socket, options, signal).catch((cause: unknown) => {
      throw new Refusal(502, `The server did not prove to be ${name}: ${messageOf(cause)}.`, { cause });
    });
    return Object.assign(secured, { allowHalfOpen: false });
  }

  #accept({ guest, name }: Interception, protocol: string): Promise<TLSSocket> {
    return new Promise((resolve, reject) => {
      const server = createServer({ ...this.#options.authority.identityFor(name), ALPNProtocols: [protocol] });
      server.on('tlsClientError', reject).once('secureConnection', (secured) => {
        secured.on('error', () => secured.destroy());
        resolve(Object.assign(secured, { allowHalfOpen: false }));
      });
      server.emit('connection', guest);
    });
  }

  #ruleOf({ name, teamId, headers }: Interception): Rule {
    const { secrets, logger } = this.#options;
    return {
      name,
      async changesTo(request) {
        checkRequest(name, request);
        return changesOf(headers(), request.headers, () => secrets.values(teamId)).catch((error: unknown) => {
          if (error instanceof Refusal) throw error;
          logger.debug({ err: error, team: teamId }, 'could not read the secrets of a header rule');
          throw new Refusal(503, 'The secrets of its header rule cannot be read; try again.');
        });
      },
    };
  }
}
