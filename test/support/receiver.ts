import { once } from 'node:events';
import { createServer } from 'node:http';
import { createServer as createTlsServer } from 'node:https';
import { text } from 'node:stream/consumers';

/** A webhook's receiver. It keeps each request, and then answers as `respond` does, which a test may replace. */
export async function startReceiver({ address = '127.0.0.1', port = 0, tls } = {}) {
  const receiver = { requests: [], connections: 0, respond: (res) => res.end('thanks') };
  const server = tls ? createTlsServer(tls) : createServer();
  server.on('connection', () => receiver.connections++);
  server.on('request', async (req, res) => {
    const body = await text(req);
    const request = { path: req.url, headers: req.headers, body, event: JSON.parse(body) };
    receiver.requests.push(request);
    receiver.respond(res, request);
  });
  await once(server.listen(port, address), 'listening');
  receiver.port = server.address().port;
  receiver.url = `${tls ? 'https' : 'http'}://${address.includes(':') ? `[${address}]` : address}:${receiver.port}`;
  receiver.stop = () => server.close().closeAllConnections();
  return receiver;
}
