import { once } from 'node:events';
import { createServer, request } from 'node:http';
import { pipeline } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';

const DELAY_MS = 20;

/** Stands before an S3 server as if that were far away, and counts the bytes that are read and written. */
export async function startDistantStore({ ip, endpoint: target }) {
  const relay = { bytes: 0, written: 0 };
  relay.server = createServer(async (req, res) => {
    await sleep(DELAY_MS);
    const upstream = request(new URL(req.url, target), { method: req.method, headers: req.headers }, (answer) => {
      answer.on('data', ({ length }) => (relay.bytes += length));
      pipeline(answer, res.writeHead(answer.statusCode, answer.headers), () => undefined);
    });
    relay.written += Number(req.headers['content-length'] ?? req.headers['x-amz-decoded-content-length'] ?? 0);
    req.pipe(upstream.on('error', () => res.destroy()));
  });
  await once(relay.server.listen(0, ip), 'listening');
  return Object.assign(relay, { url: `http://${ip}:${relay.server.address().port}` });
}
