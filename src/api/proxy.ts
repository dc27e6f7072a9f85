import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http';
import { pipeline } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { AenvError } from '../domain/errors.ts';
import { ENVD_PORT } from '../domain/guest.ts';
import { HOST_HEADERS, notRunningBody } from '../domain/host.ts';
import { sendJson } from '../domain/http.ts';
import { isId } from '../domain/names.ts';
import { type Channel, hostUnreachable } from '../fleet/channel.ts';
import type { Located, Locator } from './locator.ts';

const SANDBOX_HOST = /^(\d{1,5})-([a-z0-9]{20})\./;
const SIGNED_FILE_URL = /^\/files\?(.*&)?signature=/;

/** A request waits this long for a worker that is restarting. */
const HOLD_MS = 20_000;
const RETRY_MS = 250;

const NOT_FORWARDED = new Set([
  ...['connection', 'keep-alive', 'proxy-authorization', 'te', 'trailer', 'upgrade', 'expect'],
  ...['x-api-key', ...Object.values(HOST_HEADERS)],
]);

/** Which sandbox a request is for. A signed file URL does not say. */
export interface Target {
  id?: string;
  port: string;
}

/** After the last two, the host has seen nothing of the body, so the request can be sent again. */
type Outcome = 'taken' | 'absent' | 'unreachable';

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
  readonly #locator: Locator;
  readonly #channel: Channel;

  constructor(locator: Locator, channel: Channel) {
    this.#locator = locator;
    this.#channel = channel;
  }

  async handle(req: IncomingMessage, res: ServerResponse, { id: named, port }: Target): Promise<void> {
    if (!/^\d{1,5}$/.test(port) || Number(port) < 1 || Number(port) > 65_535) {
      throw new AenvError('invalid', 'E2b-Sandbox-Port: must be a port from 1 to 65535');
    }
    const id = named ?? (await this.#locator.signerOf(req.url ?? '', req.method ?? ''));
    if (id === undefined) throw new AenvError('unauthenticated', 'invalid signature, or its sandbox is not running');
    if (!isId(id) || !(await this.#deliver(req, res, id, port))) sendJson(res, 502, notRunningBody(id));
  }

  /** False if the sandbox does not run. */
  async #deliver(req: IncomingMessage, res: ServerResponse, id: string, port: string): Promise<boolean> {
    const guess = await this.#locator.guess(id);
    if (guess && (await this.#forward(req, res, guess, port)) === 'taken') return true;
    const deadline = Date.now() + HOLD_MS;
    for (let absences = 0; ;) {
      const located = await this.#locator.locate(id);
      if (!located) return false;
      const outcome = await this.#forward(req, res, located, port);
      if (outcome === 'taken') return true;
      // Once, it may have begun to move just now. Twice, its machine has died and its workflow has yet to hear.
      if (outcome === 'absent' && ++absences === 2) return false;
      if (Date.now() > deadline) throw hostUnreachable(located.host.name);
      if (outcome === 'unreachable') await sleep(RETRY_MS);
    }
  }

  /** Once the host has taken the request, a break on either side destroys the other. */
  #forward(req: IncomingMessage, res: ServerResponse, { id, host }: Located, port: string): Promise<Outcome> {
    if (res.destroyed) return Promise.resolve('taken');
    const routing = { [HOST_HEADERS.sandbox]: id, [HOST_HEADERS.port]: port, expect: '100-continue' };
    const headers = { ...forwarded(req.headers), ...routing };
    const upstream = this.#channel.request(host, { method: req.method, path: req.url, headers });
    const abandon = (): void => {
      if (res.writableFinished && upstream.writableEnded) return;
      // After an early answer the client may still be sending, and will not read that answer until it has finished.
      req.unpipe(upstream).resume();
      upstream.destroy();
    };
    res.once('close', abandon);

    return new Promise((resolve) => {
      let taken = false;
      const giveBack = (outcome: Outcome): void => {
        res.off('close', abandon);
        upstream.destroy();
        resolve(outcome);
      };
      upstream.once('continue', () => {
        taken = true;
        req.pipe(upstream);
        resolve('taken');
      });
      upstream.once('response', (answer) => {
        if (!taken) return giveBack(answer.headers[HOST_HEADERS.absent] ? 'absent' : 'unreachable');
        res.writeHead(answer.statusCode ?? 502, forwarded(answer.headers));
        if (answer.headers['content-length'] === undefined) res.flushHeaders();
        pipeline(answer, res, () => undefined);
      });
      upstream.on('error', () => {
        // The host destroys the connection when the sandbox ends, and the client must see just that.
        if (!taken) giveBack('unreachable');
        else if (!res.headersSent) res.destroy();
      });
    });
  }
}
