import { Agent, type IncomingHttpHeaders, type IncomingMessage, request, type ServerResponse } from 'node:http';
import { pipeline } from 'node:stream';
import { AenvError } from '../domain/errors.ts';
import { ENVD_PORT } from '../domain/guest.ts';
import { HOST_HEADERS, notRunningBody } from '../domain/host.ts';
import { sendJson } from '../domain/http.ts';
import { isId } from '../domain/names.ts';
import { type Hosts, hostUnreachable, type Located } from './hosts.ts';

const SANDBOX_HOST = /^(\d{1,5})-([a-z0-9]{20})\./;
const SIGNED_FILE_URL = /^\/files\?(.*&)?signature=/;

const NOT_FORWARDED = new Set([
  ...['connection', 'keep-alive', 'proxy-authorization', 'te', 'trailer', 'upgrade', 'expect'],
  ...['x-api-key', ...Object.values(HOST_HEADERS)],
]);

/** Which sandbox a request is for. A signed file URL does not say. */
export interface Target {
  id?: string;
  port: string;
}

/** The sandbox that a request is for, or undefined if it is for the API. */
export function targetOf({ headers, url = '' }: IncomingMessage): Target | undefined {
  const [, port, id] = SANDBOX_HOST.exec(headers.host?.toLowerCase() ?? '') ?? [];
  if (port !== undefined) return { id, port };
  const named = headers['e2b-sandbox-id'];
  if (named !== undefined) return { id: String(named), port: String(headers['e2b-sandbox-port'] ?? ENVD_PORT) };
  return SIGNED_FILE_URL.test(url) ? { port: String(ENVD_PORT) } : undefined;
}

const forwarded = (headers: IncomingHttpHeaders): IncomingHttpHeaders =>
  Object.fromEntries(Object.entries(headers).filter(([name]) => !NOT_FORWARDED.has(name)));

/** Passes sandbox traffic to the host that runs the sandbox, without buffering in either direction. */
export class SandboxProxy {
  readonly #hosts: Hosts;
  readonly #agent = new Agent({ keepAlive: true, noDelay: true });

  constructor(hosts: Hosts) {
    this.#hosts = hosts;
  }

  async handle(req: IncomingMessage, res: ServerResponse, { id, port }: Target): Promise<void> {
    if (!/^\d{1,5}$/.test(port) || Number(port) < 1 || Number(port) > 65_535) {
      throw new AenvError('invalid', 'E2b-Sandbox-Port: must be a port from 1 to 65535');
    }
    if (id === undefined) {
      const signer = await this.#hosts.locateSigner(req.url ?? '', req.method ?? '');
      if (!signer) throw new AenvError('unauthenticated', 'invalid signature, or its sandbox is not running');
      return this.#forward(req, res, signer, port);
    }
    const located = isId(id) ? await this.#hosts.locate(id) : undefined;
    if (!located) return sendJson(res, 502, notRunningBody(id));
    return this.#forward(req, res, located, port);
  }

  close(): void {
    this.#agent.destroy();
  }

  /** Resolves once the answer has begun. After that, a break on either side destroys the other. */
  #forward(req: IncomingMessage, res: ServerResponse, { id, host }: Located, port: string): Promise<void> {
    if (res.destroyed) return Promise.resolve();
    const routing = { [HOST_HEADERS.token]: this.#hosts.token, [HOST_HEADERS.sandbox]: id, [HOST_HEADERS.port]: port };
    const headers = { ...forwarded(req.headers), ...routing };
    return new Promise((resolve, reject) => {
      const upstream = request(host.url, { agent: this.#agent, method: req.method, path: req.url, headers });
      upstream.on('response', (answer) => {
        if (answer.headers[HOST_HEADERS.absent]) this.#hosts.forget(id);
        res.writeHead(answer.statusCode ?? 502, forwarded(answer.headers));
        if (answer.headers['content-length'] === undefined) res.flushHeaders();
        pipeline(answer, res, () => undefined);
        resolve();
      });
      upstream.on('error', (cause) => {
        // The host destroys the connection when the sandbox ends, and the client must see just that.
        if ('code' in cause && cause.code === 'ECONNRESET' && !res.headersSent) res.destroy();
        else reject(hostUnreachable(host, cause));
        resolve();
      });
      res.on('close', () => {
        if (res.writableFinished && upstream.writableEnded) return;
        // After an early answer the client may still be sending, and will not read that answer until it has finished.
        req.unpipe(upstream).resume();
        upstream.destroy();
      });
      req.pipe(upstream);
    });
  }
}
