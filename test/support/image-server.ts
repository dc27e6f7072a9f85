// Small servers on loopback, for what a real registry cannot be made to do. Each closes with its test.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { onTestFinished } from 'vitest';
import { parseImageReference } from '../../domain/images/reference.ts';
import { DEFAULT_TEAM } from '../../domain/teams.ts';
import { RegistryClient } from '../../host/images/index.ts';
import { blobsOf } from './images.ts';

/** An environment that keeps a client from the Docker config of whoever runs the tests. */
export const NO_LOGINS = { HOME: '/nonexistent' };

/** Returns the host, and the requests so far. */
export async function listen(handle, server = createServer()) {
  const requests = [];
  server.on('request', (req, res) => {
    requests.push(req);
    handle(req, res);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  return { host: `127.0.0.1:${server.address().port}`, requests };
}

/** Answers as a registry that holds `root` under every name. */
export function serveImage(root, req, res) {
  const name = req.url.replace(/\?.*/, '').split('/').at(-1);
  const { bytes } = blobsOf(root).find(({ digest }) => digest === name) ?? root;
  const [, first, last] = /^bytes=(\d+)-(\d+)$/.exec(req.headers.range ?? '') ?? [];
  if (first === undefined) return void res.end(bytes);
  res.writeHead(206, { 'content-range': `bytes ${first}-${last}/${bytes.length}` });
  res.end(bytes.subarray(Number(first), Number(last) + 1));
}

/** Gives sources by name, from one client whose retries are quick. */
export function sources(options = {}) {
  const env = { ...NO_LOGINS, ...options.env };
  const client = new RegistryClient({ retry: { firstDelayMs: 1 }, ...options, env });
  onTestFinished(() => client.close());
  return (name, credentials, team = DEFAULT_TEAM) => client.for(team).source(parseImageReference(name), credentials);
}
