import {
  type ClientHttp2Session,
  connect,
  constants,
  type Http2Stream,
  type IncomingHttpHeaders,
  performServerHandshake,
  sensitiveHeaders,
  type ServerHttp2Stream,
} from 'node:http2';
import type { TLSSocket } from 'node:tls';
import { Refusal, type Rule } from './ruled-requests.ts';
import { isWithinShare, type Share } from './share.ts';

const MAX_STREAMS_PER_CONNECTION = 100;
/** Each may hold a window's worth of the host's memory. */
const STREAMS: Share = { each: 512, crowdedAt: 2_048, eachWhenCrowded: 8 };
/** The default of 64 KiB would slow a download from a distant server. */
const WINDOW_BYTES = 512 << 10;
const SESSION_OPTIONS = { maxSessionMemory: 64 };

/** Shared by all connections of one guest, or of the host. */
export interface StreamCount {
  open: number;
}

const ignore = (): void => undefined;

/** Node also ends a stream that was reset, which must not pass for a whole body. */
function pipeBody(from: Http2Stream, to: Http2Stream): void {
  from.once('end', () => from.rstCode || to.end()).pipe(to, { end: false });
}

async function forward(
  stream: ServerHttp2Stream,
  headers: IncomingHttpHeaders,
  rule: Rule,
  session: ClientHttp2Session,
): Promise<void> {
  const { added, isWithheld } = await rule.changesTo({
    method: headers[':method'] ?? '',
    target: headers[':path'] ?? '',
    headers,
  });
  if (stream.closed || stream.destroyed) return;
  // That code tells a client that it may try again.
  if (session.closed || session.destroyed) return stream.close(constants.NGHTTP2_REFUSED_STREAM);

  const cancel = new AbortController();
  const upstream = session.request(
    {
      ...Object.fromEntries(Object.entries(headers).filter(([name]) => !isWithheld(name))),
      ':scheme': 'https',
      ':authority': rule.name,
      ...added,
      // A value in the table of header compression could be guessed from the lengths of the guest's own requests.
      [sensitiveHeaders]: Object.keys(added).map((name) => name.toLowerCase()),
    },
    { endStream: stream.endAfterHeaders, signal: cancel.signal },
  );
  stream.once('close', () => cancel.abort());
  if (!stream.endAfterHeaders) pipeBody(stream, upstream);

  const abort = (): void => void stream.destroy(new Error('the answer broke off'));
  /** Node throws if the guest has just left, and at headers that it reads and will not write. */
  const orAbort = (send: () => void): void => {
    try {
      send();
    } catch {
      abort();
    }
  };
  let trailers = {};
  upstream.on('headers', (early: IncomingHttpHeaders) => orAbort(() => stream.additionalHeaders(early)));
  upstream.once('trailers', (given: IncomingHttpHeaders) => (trailers = given));
  stream.once('wantTrailers', () => orAbort(() => stream.sendTrailers(trailers)));
  upstream.once('response', (answer, flags) => {
    const endStream = (flags & constants.NGHTTP2_FLAG_END_STREAM) !== 0;
    orAbort(() => stream.respond(answer, { endStream, waitForTrailers: !endStream }));
    pipeBody(upstream, stream);
  });
  upstream.on('error', ignore).once('close', () => {
    // After an early answer the guest may still be sending.
    if (stream.headersSent && stream.writableEnded) stream.resume();
    else if (upstream.rstCode === constants.NGHTTP2_REFUSED_STREAM) stream.close(upstream.rstCode);
    else abort();
  });
}

function refuse(stream: ServerHttp2Stream, error: unknown): void {
  if (!(error instanceof Refusal) || stream.closed || stream.destroyed) return void stream.destroy(new Error('failed'));
  stream.respond({ ':status': error.status, 'content-type': 'application/json' });
  stream.end(JSON.stringify(error.body));
}

/** Passes each stream of the guest's connection on as a stream of `upstream`, with no deadline. */
export function relayHttp2(
  guest: TLSSocket,
  rule: Rule,
  upstream: TLSSocket,
  counts: Record<'guest' | 'host', StreamCount>,
): void {
  const client = connect(`https://${rule.name}`, {
    ...SESSION_OPTIONS,
    createConnection: () => upstream,
    settings: { enablePush: false, initialWindowSize: WINDOW_BYTES },
  });
  const server = performServerHandshake(guest, {
    ...SESSION_OPTIONS,
    settings: { maxConcurrentStreams: MAX_STREAMS_PER_CONNECTION },
  });
  // Answers that are under way may finish.
  const windDown = (): void => server.close();
  client.on('error', ignore).once('goaway', windDown).once('close', windDown);
  client.once('connect', () => client.destroyed || client.setLocalWindowSize(4 * WINDOW_BYTES));
  server.on('error', ignore).once('close', () => client.destroy());

  server.on('stream', (stream, headers) => {
    stream.on('error', ignore);
    if (!isWithinShare(STREAMS, counts.guest.open, counts.host.open)) {
      return refuse(stream, new Refusal(429, `The sandbox has ${counts.guest.open} requests under way.`));
    }
    for (const count of Object.values(counts)) {
      count.open++;
      stream.once('close', () => count.open--);
    }
    forward(stream, headers, rule, client).catch((error: unknown) => refuse(stream, error));
  });
}
