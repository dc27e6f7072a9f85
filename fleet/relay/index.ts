// What the API server and a host both do when they pass a request on.
import type { ClientRequest, IncomingMessage, OutgoingMessage, ServerResponse } from 'node:http';
import type { Duplex, Transform } from 'node:stream';
import { HOST_HEADERS } from '../../domain/hosts/host.ts';

const NOT_RELAYED = new Set([
  ...['connection', 'keep-alive', 'proxy-authorization', 'te', 'trailer', 'upgrade', 'expect', 'http2-settings'],
  ...Object.values(HOST_HEADERS),
]);

/** Node would send these without a body unless told otherwise, and any other with a chunked one. */
const BODILESS_METHODS = ['GET', 'HEAD', 'DELETE', 'OPTIONS', 'TRACE'];

export type Headers = Record<string, string | string[]>;

/** Is given a header's name in lower case. */
export type HeaderFilter = (name: string, value: string) => boolean;

/** Keeps the sender's spelling, which some servers depend on, and repeated headers. */
function headersOf({ rawHeaders }: IncomingMessage, withhold: HeaderFilter): Headers {
  const headers = new Map<string, [string, string | string[]]>();
  for (let at = 0; at < rawHeaders.length; at += 2) {
    const [spelling = '', value = ''] = rawHeaders.slice(at, at + 2);
    const name = spelling.toLowerCase();
    if (NOT_RELAYED.has(name) || withhold(name, value)) continue;
    const earlier = headers.get(name);
    if (!earlier) headers.set(name, [spelling, value]);
    else if (name !== 'host') earlier[1] = [earlier[1], value].flat();
  }
  return Object.fromEntries(headers.values());
}

export const hasBody = ({ headers }: IncomingMessage): boolean =>
  headers['transfer-encoding'] !== undefined || Number(headers['content-length'] ?? 0) > 0;

/** A client that wants to leave HTTP: `socket` is its connection, with what it has sent since still to be read. */
export interface Relayed {
  req: IncomingMessage;
  res: ServerResponse;
  socket?: Duplex;
}

export function requestHeaders({ req, socket }: Relayed, withhold: HeaderFilter): Headers {
  const headers = headersOf(req, withhold);
  if (socket) return { ...headers, Connection: 'Upgrade', Upgrade: req.headers.upgrade ?? '' };
  const framed = hasBody(req) || 'content-length' in req.headers || BODILESS_METHODS.includes(req.method ?? '');
  return framed ? headers : { ...headers, 'Content-Length': '0' };
}

/** Joins two connections. Each direction ends by itself, and a break on either side ends the other. */
export function splice(one: Duplex, other: Duplex): void {
  for (const [from, to] of [
    [one, other],
    [other, one],
  ] as const) {
    const closed = (): void => {
      // After a clean end, what `from` sent last may still be on its way out.
      if (from.readableEnded && !to.writableFinished) to.once('finish', () => to.destroy());
      else to.destroy();
    };
    from.allowHalfOpen = true;
    from.on('error', () => from.destroy());
    if (from.destroyed) to.destroy();
    else from.once('close', closed).pipe(to);
  }
}

/** Node's own method encodes each byte above 127 a second time. */
export const flushHeaders = (message: OutgoingMessage): void => void message.write(Buffer.alloc(0));

export interface RelayOptions {
  through?: Transform;
  /** For an answer that breaks halfway. @default breaks the client's connection */
  onBreak?: () => void;
  /** Gives the headers to send in place of the answer's own. */
  amend?: (headers: Headers) => Headers;
}

/** Streams an answer to the client. */
export function relayAnswer(answer: IncomingMessage, res: ServerResponse, options: RelayOptions = {}): void {
  const { through, amend, onBreak = (): void => void res.destroy() } = options;
  answer.on('error', onBreak);
  try {
    // Node frames the body to suit the client, which may speak HTTP/1.0.
    const headers = headersOf(answer, (name) => name === 'transfer-encoding');
    res.writeHead(answer.statusCode ?? 502, amend?.(headers) ?? headers);
  } catch {
    // A guest can send a status that Node reads and will not write.
    return void res.destroy();
  }
  if (answer.headers['content-length'] === undefined) flushHeaders(res);
  (through ? answer.pipe(through) : answer).pipe(res);
}

/** Passes on a 101, and from then on bytes. */
export function relayUpgrade(answer: IncomingMessage, upstream: Duplex, head: Buffer, client: Duplex): void {
  const fields = Object.entries(headersOf(answer, () => false));
  const lines = fields.flatMap(([name, values]) => [values].flat().map((value) => `${name}: ${value}`));
  const start = ['HTTP/1.1 101 Switching Protocols', 'Connection: Upgrade', `Upgrade: ${answer.headers.upgrade ?? ''}`];
  client.write(`${[...start, ...lines].join('\r\n')}\r\n\r\n`, 'latin1');
  if (head.length > 0) client.write(head);
  splice(client, upstream);
}

/** Ends `upstream` if the client leaves or is answered early. Returns what calls that off. */
export function tieToClient({ req, res }: Relayed, upstream: ClientRequest): () => void {
  const abandon = (): void => {
    if (res.writableFinished && upstream.writableEnded) return;
    // After an early answer the client may still be sending, and will not read that answer until it has finished.
    req.unpipe(upstream).resume();
    upstream.destroy();
  };
  res.once('close', abandon);
  return () => res.off('close', abandon);
}
