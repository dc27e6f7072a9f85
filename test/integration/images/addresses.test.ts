// Which addresses a team's pulls and pushes reach. The registries are in a namespace of the test's own, at public and private ones.
import { once } from 'node:events';
import { createServer as createProxy } from 'node:http';
import { createServer } from 'node:https';
import { connect } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { setDefaultCACertificates } from 'node:tls';
import { execa } from 'execa';
import { afterAll, beforeAll, beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { isInPublicRange } from '../../../domain/closed-ranges.ts';
import { parseImageReference } from '../../../domain/images/reference.ts';
import { RegistryClient } from '../../../host/images/index.ts';
import { Certificates } from '../../support/certificates.ts';
import { listen, NO_LOGINS, serveImage, sources } from '../../support/image-server.ts';
import { file, image, layer } from '../../support/images.ts';
import { HOST, PRIVATE, PUBLIC, startOutside } from '../../support/outside.ts';
import { requireNoRouteOut } from '../../support/server.ts';

const PORT = 5000;
const RED = { name: 'red', hostLogins: false, privateRegistries: false };
const TRUSTED = { ...RED, privateRegistries: true };
const REFUSED = { kind: 'forbidden', message: expect.stringContaining('aenv team set red --private-registries') };

/** The answers that a name has in turn. The last one stays. */
const names = vi.hoisted(() => new Map());
vi.mock('node:dns/promises', () => ({
  async lookup(host) {
    const answers = names.get(host);
    if (!answers) throw Object.assign(new Error(host), { code: 'ENOTFOUND' });
    return [answers.length > 1 ? answers.shift() : answers[0]].flat().map((address) => ({ address, family: 4 }));
  },
}));

/** Hands each connection to the test's server for the address that it came to. */
const FORWARD = `
  const net = require('net');
  const forward = (from) => require('stream').pipeline(from, net.connect(process.argv[1] + '/' + from.localAddress), from, () => {});
  net.createServer(forward).listen(${PORT}, '0.0.0.0', () => console.log('ready'))`;

const data = layer([file('a', 'one')]);
const app = image([data]);
const absent = layer([file('b', 'two')]);
const at = (host, repository = 'app') => `${host}:${PORT}/${repository}`;

let outside, forwarder, certificates;
const servers = [];
/** The addresses that have been connected to. */
const reached = new Set();

/** The repository `moved` has its blobs at the private address, and `guarded` its token service. All uploads end up there. */
function serve(req, res) {
  const elsewhere = `https://${PRIVATE}:${PORT}`;
  if (req.url.startsWith('/token')) res.end('{"token":"t"}');
  else if (req.method === 'POST')
    res.writeHead(202, { location: req.url.includes('moved') ? `${elsewhere}/up` : '/up' }).end();
  else if (req.method === 'PUT')
    res.writeHead(req.headers.host.startsWith(PRIVATE) ? 201 : 307, { location: `${elsewhere}/up` }).end();
  else if (req.url.endsWith(absent.digest)) res.writeHead(404).end();
  else if (req.url.startsWith('/v2/moved/blobs/'))
    res.writeHead(307, { location: elsewhere + req.url.replace('moved', 'app') }).end();
  else if (req.url.startsWith('/v2/guarded/') && !req.headers.authorization) {
    res.writeHead(401, { 'www-authenticate': `Bearer realm="${elsewhere}/token"` }).end();
  } else serveImage(app, req, res);
}

beforeAll(async () => {
  requireNoRouteOut();
  outside = await startOutside();
  certificates = new Certificates();
  const { pem } = certificates.make('registry', { names: `DNS:*.registry.test,IP:${PUBLIC},IP:${PRIVATE},IP:${HOST}` });
  setDefaultCACertificates([pem.cert]);
  for (const address of [PUBLIC, PRIVATE, HOST]) {
    const server = createServer(pem, serve).on('connection', () => reached.add(address));
    servers.push(server.listen(address === HOST ? { host: HOST, port: PORT } : join(certificates.folder, address)));
    await once(server, 'listening');
  }
  const program = [process.execPath, '-e', FORWARD, certificates.folder];
  forwarder = execa('nsenter', [`--net=/proc/${outside.pid}/ns/net`, ...program], { reject: false });
  await once(forwarder.stdout, 'data');
});
beforeEach(() => {
  reached.clear();
  const addresses = { public: PUBLIC, private: PRIVATE, own: HOST, mixed: [PUBLIC, PRIVATE] };
  for (const [name, address] of Object.entries(addresses)) names.set(`${name}.registry.test`, [address]);
});
afterAll(async () => {
  forwarder?.kill();
  for (const server of servers) server.close().closeAllConnections();
  await outside?.stop();
  certificates?.remove();
});

test.each([PUBLIC, 'public.registry.test'])('any team pulls from %s', async (host) => {
  const source = sources()(at(host), undefined, RED);
  expect((await source.resolve()).digest).toBe(app.digest);
  expect(await buffer(source.streamBlob(data))).toEqual(data.bytes);
});

test.each([PRIVATE, HOST, 'private.registry.test', 'own.registry.test', 'mixed.registry.test'])(
  'a team that may not never connects to %s',
  async (host) => {
    await expect(sources()(at(host), undefined, RED).resolve()).rejects.toMatchObject(REFUSED);
    expect([...reached]).toEqual([]);
  },
);

test.each([
  ['a registry', at(PRIVATE)],
  ["the host's own registry", at(HOST)],
  ['a redirect', at(PUBLIC, 'moved')],
  ['a token service', at(PUBLIC, 'guarded')],
])('%s at a private address serves only a team that may, also once that has used it', async (_, name) => {
  const sourceOf = sources();
  const read = (team) => sourceOf(name, undefined, team).readRange(data, 2, 3);
  await expect(read(RED)).rejects.toMatchObject(REFUSED);
  expect([...reached].filter((address) => address !== PUBLIC)).toEqual([]);
  expect(await read(TRUSTED)).toEqual(data.bytes.subarray(2, 5));
  await expect(read(RED)).rejects.toMatchObject(REFUSED);
});

test('a name is connected to at the address that was checked, whatever it answers next', async () => {
  names.set('moving.registry.test', [PUBLIC, PRIVATE]);
  const read = () => sources()(at('moving.registry.test'), undefined, RED).readRange(data, 0, 1);
  expect(await read()).toHaveLength(1);
  await expect(read()).rejects.toMatchObject(REFUSED);
  expect([...reached]).toEqual([PUBLIC]);
});

test("the operator's mirror serves every team, wherever it is and redirects to, but only as Docker Hub", async () => {
  const sourceOf = sources({ mirror: `${HOST}:${PORT}` });
  expect((await sourceOf('ubuntu', undefined, RED).resolve()).digest).toBe(app.digest);
  await expect(sourceOf(at(HOST, 'library/ubuntu'), undefined, RED).resolve()).rejects.toMatchObject(REFUSED);
  expect(await sourceOf('moved/blobs', undefined, RED).readRange(data, 0, 1)).toHaveLength(1);
  expect(reached).toContain(PRIVATE);
});

test('a proxy is asked only for a name that the host knows to be public', async () => {
  const tunnels = [];
  const proxy = createProxy().on('connect', (req, socket) => {
    tunnels.push(req.url);
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    pipeline(socket, connect(PORT, PUBLIC), socket, () => undefined);
  });
  const sourceOf = sources({ env: { HTTPS_PROXY: `http://${(await listen(() => undefined, proxy)).host}` } });
  for (const host of [PRIVATE, 'private.registry.test', 'unknown.registry.test']) {
    await expect(sourceOf(at(host), undefined, RED).resolve()).rejects.toMatchObject(REFUSED);
  }
  expect((await sourceOf(at('public.registry.test'), undefined, RED).resolve()).digest).toBe(app.digest);
  expect(new Set(tunnels)).toEqual(new Set([`public.registry.test:${PORT}`]));
});

test('an IPv6 address is public only if it is global, or stands for a public IPv4 address', () => {
  const closed = ['::', '::1', 'fe80::1', 'fd00::1', 'ff02::1', '2002:a00:1::', `::${PRIVATE}`];
  const carried = (address) => [`::ffff:${address}`, `64:ff9b::${address}`];
  expect([...closed, ...carried(PRIVATE)].filter(isInPublicRange)).toEqual([]);
  expect(['2a00::1', ...carried(PUBLIC)].every(isInPublicRange)).toBe(true);
});

test.for([
  ['to a private registry', at(PRIVATE)],
  ['whose upload location is private', at(PUBLIC, 'moved')],
  ['that is redirected to a private address', at(PUBLIC)],
])('a push %s needs the same right as a pull', async ([, name]) => {
  const client = new RegistryClient({ env: NO_LOGINS });
  onTestFinished(() => client.close());
  const blob = { ...absent, read: () => absent.bytes };
  const push = (team) => client.for(team).target(parseImageReference(name)).putBlob(blob, new AbortController().signal);
  await expect(push(RED)).rejects.toMatchObject(REFUSED);
  expect(reached).not.toContain(PRIVATE);
  await push(TRUSTED);
  expect(reached).toContain(PRIVATE);
});
