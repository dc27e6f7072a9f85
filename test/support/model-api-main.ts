// The servers of `startModelApi`, in a network namespace of their own. They connect to nothing outside it.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createSecureServer } from 'node:http2';
import { connect, createServer } from 'node:net';
import { pipeline } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { createServer as createTlsServer } from 'node:tls';

const [{ identity, login }] = await once(process, 'message');
const seen = { requests: [], tunnels: [], cancelled: 0 };
const held = [];

function note({ method, url, httpVersion, headers, rawHeaders, socket }) {
  const request = { method, url, httpVersion, headers: { ...headers }, rawHeaders, port: socket.remotePort };
  seen.requests.push(request);
  return request;
}

/** No answer holds a request's headers, as none of a real API does. */
async function serve(req, res) {
  const request = note(req);
  const { pathname, searchParams } = new URL(req.url, 'https://model.test');
  if (pathname === '/redirect') return res.writeHead(302, { location: searchParams.get('to') }).end();
  if (pathname === '/echo') return req.pipe(res.writeHead(200));
  if (pathname === '/large') return res.end(Buffer.alloc(16 << 20, 'x'));
  if (pathname === '/early') return res.writeHead(413).end('too large');
  if (pathname === '/events') {
    res.writeHead(200, { 'content-type': 'text/event-stream' }).write('data: first\n\n');
    res.once('close', () => held.includes(res) && seen.cancelled++);
    return held.push(res);
  }
  const body = await buffer(req).catch(() => undefined);
  if (!body) return;
  request.sha256 = createHash('sha256').update(body).digest('hex');
  if (pathname === '/trailers') res.addTrailers({ 'grpc-status': '0' });
  res.end('a completion');
}

/** It greets, and then echoes. */
function upgrade(req, socket) {
  note(req);
  socket.write('HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello');
  pipeline(socket, socket, () => {});
}

/** Speaks first, and says what it got once its client has finished. */
function greet(socket) {
  let received = '';
  socket.on('error', () => {}).write('greeting;');
  socket.on('data', (chunk) => (received += chunk)).on('end', () => socket.end(`got ${received}`));
}

/** A SOCKS5 proxy that notes what it is asked for, and connects only to the servers here. */
async function socks(client, needsLogin) {
  const next = async () => (await once(client, 'data'))[0];
  const [version, , ...methods] = await next();
  if (version !== 5) return client.end();
  if (needsLogin && !methods.includes(2)) return client.end(Buffer.from([5, 255]));
  client.write(Buffer.from([5, needsLogin ? 2 : 0]));
  if (needsLogin) {
    const given = await next();
    const [username, password] = [given.subarray(2, 2 + given[1]), given.subarray(3 + given[1])].map(String);
    if (username !== login.username || password !== login.password) return client.end(Buffer.from([1, 1]));
    client.write(Buffer.from([1, 0]));
  }
  const request = await next();
  const host = request[3] === 1 ? request.subarray(4, 8).join('.') : String(request.subarray(5, -2));
  const port = request.readUInt16BE(request.length - 2);
  seen.tunnels.push(`${host}:${port}`);
  if (port === 9) return client.end(Buffer.from([5, 5, 0, 1, 0, 0, 0, 0, 0, 0]));
  client.write(Buffer.from([5, 0, 0, 3, 5, ...Buffer.from('proxy'), 0, 0]));
  const server = connect({ host: '127.0.0.1', port: port === 443 ? 443 : 7000, allowHalfOpen: true });
  pipeline(client, server, client, () => {});
}
const proxy = (needsLogin) => (client) =>
  void socks(
    client.on('error', () => {}),
    needsLogin,
  ).catch(() => {});

const api = createSecureServer({ ...identity, allowHTTP1: true }, serve).on('upgrade', upgrade);
const sessions = [];
api.on('session', (session) => sessions.push(session));
const halfOpen = { allowHalfOpen: true };
const servers = {
  443: api,
  7000: createServer(halfOpen, greet),
  1080: createServer(halfOpen, proxy(false)),
  1081: createServer(halfOpen, proxy(true)),
  1082: createTlsServer({ ...identity, ...halfOpen }, proxy(true)),
};
await Promise.all(Object.entries(servers).map(([port, server]) => once(server.listen(+port, '0.0.0.0'), 'listening')));

const CALLS = {
  seen: () => seen,
  forget: () => Object.assign(seen, { requests: [], tunnels: [], cancelled: 0 }),
  release: () => held.splice(0).forEach((res) => res.end('data: second\n\n')),
  break: () => held.splice(0).forEach((res) => (res.stream ?? res).destroy(new Error('broken'))),
  goAway: () => sessions.splice(0).forEach((session) => session.close()),
};
process.on('message', (name) => process.send(CALLS[name]() ?? null)).on('disconnect', () => process.exit());
process.send('ready');
