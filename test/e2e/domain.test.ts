// A wildcard certificate and DNS, on port 443. The clients have E2B_DOMAIN, a key and the certificate's authority.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { Certificates } from '../support/certificates.ts';
import { eventually } from '../support/server.ts';
import { cli } from './clients/cli.ts';
import { clientsOf, expectTeamsApart } from './clients/domain.ts';
import { PYTHON_FLAVOURS, World } from './clients/world.ts';

const DOMAIN = 'sandboxes.example.test';
const PATIENT = { timeout: 300_000 };

const world = new World();
const certificates = new Certificates();
let clients;

beforeAll(async () => {
  const authority = certificates.make('authority');
  const { cert, key } = certificates.make('server', {
    issuer: authority,
    names: `DNS:*.${DOMAIN},IP:127.0.0.1`,
    leaf: true,
  });
  const tls = { AENV_TLS_CERT: cert, AENV_TLS_KEY: key, AENV_TLS_CA: authority.cert };
  await world.start({ ...tls, AENV_DOMAIN: DOMAIN, AENV_PORT: 443 });
  await world.useResolver({ wildcard: true });
  const trust = { NODE_EXTRA_CA_CERTS: authority.cert, SSL_CERT_FILE: authority.cert };
  world.env = { E2B_DOMAIN: DOMAIN, E2B_API_KEY: world.server.env.E2B_API_KEY, ...trust };
  clients = clientsOf(world);
});
afterAll(async () => {
  await world.stop();
  certificates.remove();
});

test("two teams share a server, and neither can list, connect to or kill the other's sandbox", PATIENT, () =>
  expectTeamsApart(world, world.server),
);

test('signed URLs, and the aenv command', PATIENT, async () => {
  const id = await clients.js('create');
  expect(await clients.js('transfer', id)).toBe('done');
  await clients.aenv('download', id, 'signed', 'copy');
  await clients.aenv('upload', id, 'copy', 'again');
  expect(await clients.aenv('exec', id, '--', 'cat', 'again')).toBe('uploaded');
  await clients.aenv('delete', id);
  expect((await world.server.api('GET', `/sandboxes/${id}`)).status).toBe(404);
});

const storedBytes = async () => (await world.server.api('GET', '/admin/teams')).body[0].use.storedBytes;

for (const [client, tags] of [['js', []], ...PYTHON_FLAVOURS.map(([flavour]) => [flavour, ['full']])]) {
  test(
    `${client} builds a template with an upload, which counts as stored, and reaches its port`,
    { ...PATIENT, tags },
    async () => {
      writeFileSync(join(world.home, 'index.html'), `built by ${client}`);
      const before = await storedBytes();
      expect(await clients[client]('build', client.toLowerCase())).toBe(`built by ${client}`);
      await eventually(async () => (await storedBytes()) > before);
    },
  );
}

for (const [flavour] of PYTHON_FLAVOURS) {
  test(`the tour of the Python SDK's ${flavour}`, { ...PATIENT, tags: ['full'] }, async () => {
    expect((await world.python([join(import.meta.dirname, 'clients/tour.py'), flavour])).stdout).toBe('done');
  });
}

describe("E2B's CLI:", { ...PATIENT, tags: ['full'] }, () => cli(world));
