import { randomBytes } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { createServer as createTlsServer } from 'node:https';
import { connect } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { execa } from 'execa';
import { describe, expect, test } from 'vitest';
import { listen, serveImage, sources } from '../../support/image-server.ts';
import { file, image, index, layer } from '../../support/images.ts';
import { REGISTRY_LOGIN } from '../../support/registry.ts';
import { folderWith } from '../../support/setup.ts';

const data = layer([file('a', randomBytes(100_000))], 'none');
const app = image([data]);
const all = index([app]);
const serve = (req, res) => serveImage(all, req, res);
const failure = (kind, text) => ({ kind, message: expect.stringContaining(text) });

async function registryThat(handle, options) {
  const { host, requests } = await listen(handle);
  return { source: sources(options)(`${host}/app`, REGISTRY_LOGIN), host, requests };
}

describe('a digest is verified', () => {
  const changed = (bytes) => Buffer.concat([bytes.subarray(0, -1), Buffer.from('!')]);
  const tampering = (blob, change = changed) =>
    registryThat((req, res) => (req.url.endsWith(blob.digest) ? res.end(change(blob.bytes)) : serve(req, res)));

  test.each([
    ['an index', all],
    ['a manifest', app],
    ['a config', app.config],
  ])('for %s', async (_, blob) => {
    const { host } = await tampering(blob);
    await expect(sources()(`${host}/app@${all.digest}`).resolve()).rejects.toThrow('does not match its digest');
  });

  test('for a tag, against what the registry states', async () => {
    const { source } = await registryThat((req, res) => serve(req, res.setHeader('docker-content-digest', app.digest)));
    await expect(source.resolve()).rejects.toThrow('does not match its digest');
  });

  test.each([
    ['changed', changed],
    ['too long', (bytes) => Buffer.concat([bytes, bytes])],
  ])('for a layer that is %s', async (_, change) => {
    const { source } = await tampering(data, change);
    await expect(buffer(source.streamBlob(data))).rejects.toMatchObject(failure('invalid', 'does not match'));
  });
});

describe('a redirect', () => {
  const guarded = (locationOf) => (req, res) => {
    if (!req.headers.authorization) res.writeHead(401, { 'www-authenticate': 'Basic realm="x"' }).end();
    else if (req.url.startsWith('/moved')) serve(req, res);
    else res.writeHead(307, { location: locationOf(req) }).end();
  };

  test('within the registry keeps the credentials', async () => {
    const { source } = await registryThat(guarded((req) => `/moved${req.url}`));
    expect((await source.resolve()).digest).toBe(app.digest);
  });

  test('to storage drops them', async () => {
    const storage = await listen(serve);
    const { source } = await registryThat(guarded((req) => `http://${storage.host}${req.url}`));
    expect(await buffer(source.streamBlob(data))).toEqual(data.bytes);
    expect(storage.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);
  });

  test('to storage that asks for them does not get them, and the error hides its signature', async () => {
    const storage = await listen((_, res) => res.writeHead(401, { 'www-authenticate': 'Bearer realm="/t"' }).end());
    const { source } = await registryThat(guarded(() => `http://${storage.host}/?signature=hidden`));
    await expect(source.resolve()).rejects.toThrow(/^[\d.:]+ answered 401; [^?]*$/);
    expect(storage.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);
  });

  test('is remembered for range reads until it expires', async () => {
    let epoch = 0;
    const storage = await listen((req, res) =>
      req.url.endsWith(`?${epoch}`) ? serve(req, res) : res.writeHead(403).end(),
    );
    const { source, requests } = await registryThat((req, res) =>
      res.writeHead(307, { location: `http://${storage.host}${req.url}?${epoch}` }).end(),
    );
    for (epoch of [0, 0, 0, 1, 1]) expect(await source.readRange(data, 600, 9)).toEqual(data.bytes.subarray(600, 609));
    expect(requests).toHaveLength(2);
  });

  test('that loops is an error', async () => {
    const { source } = await registryThat(guarded((req) => req.url));
    await expect(source.resolve()).rejects.toThrow('redirects more than 10 times');
  });
});

describe('a retry', () => {
  test('comes no sooner than a 429 asks', async () => {
    let opensAt;
    const { source, requests } = await registryThat((req, res) => {
      opensAt ??= Date.now() + 990;
      if (Date.now() < opensAt) res.writeHead(429, { 'retry-after': '1' }).end();
      else serve(req, res);
    });
    expect(await buffer(source.streamBlob(data))).toEqual(data.bytes);
    expect(requests).toHaveLength(2);
  });

  test.each(['3600', new Date(Date.now() + 3_600_000).toUTCString()])('is not awaited for long (%#)', async (wait) => {
    const body = JSON.stringify({ errors: [{ message: 'pull limit reached' }] });
    const { source, requests } = await registryThat((_, res) => res.writeHead(429, { 'retry-after': wait }).end(body));
    await expect(source.resolve()).rejects.toMatchObject(failure('unavailable', '429 "pull limit reached"'));
    expect(requests).toHaveLength(1);
  });

  test.each([
    ['a 503', (res) => res.writeHead(503).end(), 'unavailable', 5],
    ['a closed connection', (res) => res.destroy(), 'unavailable', 5],
    ['a 404', (res) => res.writeHead(404).end(), 'not-found', 1],
    ['a 400', (res) => res.writeHead(400).end(), 'failed', 1],
  ])('after %s is made only if it can help, and not for ever', async (_, answer, kind, attempts) => {
    const { source, requests } = await registryThat((_, res) => answer(res));
    await expect(source.resolve()).rejects.toMatchObject({ kind });
    expect(requests).toHaveLength(attempts);
  });

  test('follows silence', async () => {
    const { source, requests } = await registryThat((req, res) => requests.length > 1 && serve(req, res), {
      stallMs: 200,
    });
    expect(await buffer(source.streamBlob(data))).toEqual(data.bytes);
  });

  test.each([true, false])('goes on where a download broke off (ranges: %s)', async (hasRanges) => {
    const { source, requests } = await registryThat((req, res) => {
      if (requests.length === 1) res.end(data.bytes.subarray(0, 1000));
      else if (hasRanges) serve(req, res);
      else res.end(data.bytes);
    });
    expect(await buffer(source.streamBlob(data))).toEqual(data.bytes);
    expect(requests.map(({ headers }) => headers.range)).toEqual([undefined, `bytes=1000-${data.size - 1}`]);
  });

  test('ends when the pull is cancelled', async () => {
    const cancel = new AbortController();
    const { source } = await registryThat(() => cancel.abort('cancelled'));
    await expect(source.resolve(cancel.signal)).rejects.toBe('cancelled');
  });
});

test.each([0, 10])('a registry without ranges cannot serve one from byte %i', async (offset) => {
  const { source } = await registryThat((_, res) => res.end(data.bytes));
  await expect(source.readRange(data, offset, 10)).rejects.toMatchObject(failure('unsupported', 'byte ranges'));
});

test('a manifest past the limit is refused', async () => {
  const { source } = await registryThat((_, res) => res.end(Buffer.alloc(5 << 20, ' ')));
  await expect(source.resolve()).rejects.toThrow('limit of 4 MiB');
});

test('an unknown certificate is accepted on loopback, and refused behind HTTPS_PROXY', async () => {
  const pem = join(await folderWith(), 'key-and-certificate');
  const flags = [
    '-x509',
    '-newkey',
    'ec',
    '-pkeyopt',
    'ec_paramgen_curve:P-256',
    '-nodes',
    '-subj',
    '/CN=registry.test',
  ];
  await execa('openssl', ['req', ...flags, '-keyout', `${pem}.key`, '-out', pem]);
  const { host } = await listen(
    serve,
    createTlsServer({ key: await readFile(`${pem}.key`), cert: await readFile(pem) }),
  );
  const tunnels = [];
  const proxy = createServer().on('connect', (req, socket) => {
    tunnels.push(req.url);
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    pipeline(socket, connect(Number(host.split(':')[1]), '127.0.0.1'), socket, () => undefined);
  });
  const sourceOf = sources({ env: { HTTPS_PROXY: `http://${(await listen(serve, proxy)).host}` } });

  expect((await sourceOf(`${host}/app`).resolve()).digest).toBe(app.digest);
  await expect(sourceOf('registry.test/app').resolve()).rejects.toThrow('NODE_EXTRA_CA_CERTS');
  expect(tunnels).toEqual(['registry.test:443']);
});
