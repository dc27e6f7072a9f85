// Stands before an S3 server, and misbehaves as a test tells it to.
import { once } from 'node:events';
import { createServer, request } from 'node:http';
import { pipeline } from 'node:stream';
import { onTestFinished } from 'vitest';

/**
 * Returns the proxy's endpoint; it closes with the test. `handle` gets each exchange, and may `forward()` it,
 * `refuse(status, code)` it, `forward(answer => …)` to keep the answer from the client, or do nothing.
 */
export async function startS3Proxy(target, handle, address = '127.0.0.1') {
  const server = createServer((req, res) => {
    const relay = (answer) => pipeline(answer, res.writeHead(answer.statusCode, answer.headers), () => undefined);
    const forward = (onAnswer = relay) => {
      const upstream = request(new URL(req.url, target), { method: req.method, headers: req.headers }, onAnswer);
      req.pipe(upstream.on('error', () => res.destroy()));
    };
    const refuse = (status, code) =>
      req.resume().once('end', () => res.writeHead(status).end(`<Error><Code>${code}</Code></Error>`));
    handle({ req, res, forward, refuse });
  });
  await once(server.listen(0, address), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://${address}:${server.address().port}`;
}
