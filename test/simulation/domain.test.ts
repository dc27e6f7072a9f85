// `aenv serve --local-tls`, for a user whose machine has no name server and no resolver for .localhost.
import { X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { chmodSync, readdirSync, readFileSync } from 'node:fs';
import { createServer } from 'node:https';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { clientsOf, expectTeamsApart, JS_PROGRAM } from '../e2e/clients/domain.ts';
import { User } from '../e2e/clients/user.ts';
import { Certificates } from '../support/certificates.ts';
import { simulatedServer } from './harness/index.ts';

const user = new User();
const certificates = new Certificates();
let server, domain;

beforeAll(async () => {
  server = await simulatedServer({ AENV_LOCAL_TLS: 'true' });
  domain = `aenv.localhost:${server.settings.AENV_PORT}`;
  await user.useResolver({ wildcard: false });
  user.env = await user.evaluate(server, ['--domain-only'], { E2B_API_URL: 'http://127.0.0.1:1' });
});
afterAll(async () => {
  await server?.destroy();
  user.stop();
  certificates.remove();
});

test(
  "two teams share a server, and neither can list, connect to or kill the other's sandbox",
  { timeout: 180_000 },
  () => expectTeamsApart(user, server),
);

test("signed URLs and ports work, for Node and for curl, and for a user who cannot read the server's home", async () => {
  const { js } = clientsOf(user);
  const id = await js('create');
  expect(await js('transfer', id)).toBe('done');
  chmodSync(user.home, 0o755);
  const asNobody = ['--reuid=65534', '--regid=65534', '--clear-groups'];
  const url = `https://8080-${id}.${domain}`;
  const fetching = [process.execPath, '-e', `fetch('${url}').then((answer) => answer.text()).then(console.log)`];
  for (const command of [fetching, ['curl', '--silent', '--show-error', url]]) {
    expect((await user.run('setpriv', [...asNobody, ...command])).stdout).toBe(id);
  }
});

test("a volume's content comes to this server by E2B_DOMAIN alone, or by the domain in the server's answer", async () => {
  const program = join(import.meta.dirname, '../e2e/clients/volumes.py');
  const options = (env) => ({ env: { E2B_VOLUME_API_URL: undefined, ...env } });
  expect((await user.node([JS_PROGRAM, 'volume'], options({}))).stdout).toBe('done');
  expect((await user.python([program, 'AsyncVolume'], options({}))).stdout).toBe('done');
  // Nothing listens at the client's own domain.
  const misled = options({ E2B_API_URL: `https://api.${domain}`, E2B_DOMAIN: 'localhost:1' });
  const script = `import { Volume } from '${import.meta.resolve('e2b')}';
    console.log((await (await Volume.create('misled')).writeFile('/file', 'text')).size)`;
  expect((await user.node(['--input-type=module', '-e', script], misled)).stdout).toBe('4');
});

test('without --domain-only the URLs are there too, and every variable leads to this server', async () => {
  expect(await user.evaluate(server, [])).toEqual({
    E2B_API_URL: server.url,
    E2B_SANDBOX_URL: server.url,
    E2B_VOLUME_API_URL: server.url,
    E2B_DOMAIN: domain,
    E2B_API_KEY: server.env.E2B_API_KEY,
    NODE_EXTRA_CA_CERTS: user.env.NODE_EXTRA_CA_CERTS,
    SSL_CERT_FILE: user.env.SSL_CERT_FILE,
    CURL_CA_BUNDLE: user.env.SSL_CERT_FILE,
  });
  expect(user.env.E2B_VOLUME_API_URL).toBe(`https://api.${domain}`);
});

test('clients still trust what they did, and Node keeps its options', async () => {
  const company = certificates.make('company');
  const site = createServer(certificates.make('site', { issuer: company, leaf: true }).pem, (_req, res) =>
    res.end('site'),
  );
  await once(site.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void site.close());
  const before = { NODE_EXTRA_CA_CERTS: company.cert, SSL_CERT_FILE: company.cert, NODE_OPTIONS: '--title=mine' };
  const env = await user.evaluate(server, ['--domain-only'], before);
  const url = `https://localhost:${site.address().port}`;
  const script = `fetch('${url}').then((answer) => answer.text()).then((text) => console.log(text, process.title))`;
  expect((await user.node(['-e', script], { env })).stdout).toBe('site mine');
  expect((await user.python(['-c', `import httpx; print(httpx.get('${url}').text)`], { env })).stdout).toBe('site');
  expect((await user.run('curl', ['--silent', url], { env })).stdout).toBe('site');

  const certificatesIn = (path) =>
    readFileSync(path, 'utf8')
      .match(/-----BEGIN[^]+?END CERTIFICATE-----/g)
      .map((pem) => new X509Certificate(pem).fingerprint256);
  const system = certificatesIn('/etc/ssl/certs/ca-certificates.crt');
  expect(certificatesIn(user.env.SSL_CERT_FILE)).toEqual(expect.arrayContaining(system));
});

test("the authority's key is not kept", () => {
  expect(readdirSync(join(server.home, 'tls')).sort()).toEqual(['CA.pem', 'server.key', 'server.pem']);
});
