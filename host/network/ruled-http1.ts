import { Agent, createServer, request } from 'node:http';
import type { TLSSocket } from 'node:tls';
import {
  flushHeaders,
  hasBody,
  relayAnswer,
  type Relayed,
  relayUpgrade,
  requestHeaders,
  tieToClient,
} from '../../fleet/relay/index.ts';
import { asRelayed } from '../../fleet/relay/upgrades.ts';
import { MAX_HEADER_BYTES, sendJson } from '../../util/http.ts';
import { Refusal, type Rule } from './ruled-requests.ts';

/** Node would read any number of pipelined requests into memory. */
const MAX_WAITING = 32;

async function forward(relayed: Relayed, rule: Rule, agent: Agent): Promise<void> {
  const { req, res, socket } = relayed;
  const { method = '', url: target = '' } = req;
  if ((req.headers['transfer-encoding']?.toLowerCase() ?? 'chunked') !== 'chunked' || (socket && hasBody(req))) {
    throw new Refusal(400, 'Its body must have a length or be chunked, and an upgrade must have none.');
  }
  const { added, isWithheld } = await rule.changesTo({ method, target, headers: req.headers });
  if (req.socket.destroyed) return;
  const headers = { Host: rule.name, ...requestHeaders(relayed, isWithheld), ...added };
  const upstream = request({ agent, method, path: target, headers, maxHeaderSize: MAX_HEADER_BYTES });
  if (hasBody(req)) {
    // A server that ignores a body takes it for the start of the next request, whose headers the guest could so capture.
    upstream.once('response', () => (upstream.shouldKeepAlive = false));
    flushHeaders(upstream);
  }
  const untie = tieToClient(relayed, upstream);
  await new Promise<void>((resolve, reject) => {
    upstream.on('error', reject).once('close', () => reject(new Error('the server gave no answer')));
    upstream.once('response', (answer) => resolve(relayAnswer(answer, res)));
    if (!socket) return void req.pipe(upstream);
    upstream.end().once('upgrade', (answer, tunnel, head) => {
      untie();
      resolve(relayUpgrade(answer, tunnel, head, socket));
    });
  });
}

/**
 * Passes the requests of one connection on, one at a time and with no deadline. `connect` gives a connection to the
 * server, or throws a `Refusal`.
 */
export function relayHttp1(guest: TLSSocket, rule: Rule, connect: () => Promise<TLSSocket>): void {
  const agent = new Agent({ keepAlive: true });
  agent.createConnection = (_options, done) =>
    void connect().then(
      (socket) => done?.(null, socket),
      // Node ignores the socket that its types want here.
      (error: unknown) => done?.(error as Refusal, guest),
    );
  guest.once('close', () => agent.destroy());

  function serve(relayed: Relayed): void {
    forward(relayed, rule, agent).catch((error: unknown) => {
      // Where the server broke its connection, the client knows best whether to try again.
      if (error instanceof Refusal) sendJson(relayed.res, error.status, error.body, { connection: 'close' });
      else guest.destroy();
    });
  }

  let waiting = 0;
  const server = createServer({ keepAliveTimeout: 0, requestTimeout: 0, maxHeaderSize: MAX_HEADER_BYTES });
  server.on('request', (req, res) => {
    if (res.socket) return serve({ req, res });
    if (++waiting > MAX_WAITING) guest.destroy();
    res.once('socket', () => {
      waiting--;
      serve({ req, res });
    });
  });
  server.on('upgrade', (req, _socket, head) => {
    try {
      serve(asRelayed(req, head));
    } catch {
      // An earlier request is still being answered.
      guest.destroy();
    }
  });
  server.emit('connection', guest);
}
