import { X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { execa } from 'execa';
import { afterAll, describe, expect, test } from 'vitest';
import { findCredentials } from '../../cli/client/credentials.ts';
import { domainFindings } from '../../cli/doctor/domain.ts';
import { ensureLocalTls } from '../../config/local-tls.ts';
import { parseSettings } from '../../config/settings/schema.ts';
import { Certificates } from '../support/certificates.ts';
import { AENV } from '../support/server.ts';
import { folderWith } from '../support/setup.ts';

const certificates = new Certificates();
afterAll(() => certificates.remove());

describe('the doctor', () => {
  async function warnings(names, domain, { leaf = true, resolves = () => true } = {}) {
    const tlsCert = certificates.make('server', { names, leaf }).cert;
    const lookUp = async (name) => resolves(name) || Promise.reject(new Error('not found'));
    const findings = await domainFindings({ tlsCert, domain, port: 443 }, lookUp);
    return findings.filter(({ status }) => status !== 'ok').map(({ text }) => text);
  }

  test('passes a wildcard for the domain, whatever the port', async () => {
    expect(await warnings('DNS:*.a.test', 'a.test')).toEqual([]);
    expect(await warnings('DNS:*.a.test', 'a.test:8443')).toEqual([]);
    expect(await warnings('DNS:a.test', undefined)).toEqual([]);
  });

  test.for([
    ['DNS:api.a.test', 'a.test', 'does not cover <port>-<id>.a.test; get one for *.a.test'],
    ['DNS:*.a.test', 'b.a.test', 'does not cover api.b.a.test or <port>-<id>.b.a.test'],
    ['DNS:*.localhost', 'localhost:443', 'refuse a wildcard under a single label'],
    ['DNS:a.test,DNS:*.a.test', undefined, 'has *.a.test, but sandboxes get names under localhost; set AENV_DOMAIN'],
  ])('warns of %s for %s', async ([names, domain, text]) => {
    expect(await warnings(names, domain)).toEqual([expect.stringContaining(text)]);
  });

  test("warns of a CA's certificate, and of DNS without a wildcard", async () => {
    expect(
      await warnings('DNS:*.a.test', 'a.test', { leaf: false, resolves: (name) => name === 'api.a.test' }),
    ).toEqual([
      expect.stringContaining("E2B's Python SDK refuses"),
      '<port>-<id>.a.test does not resolve here; add a DNS record for *.a.test.',
    ]);
  });
});

describe('local TLS', () => {
  test('keeps its certificate until the domain changes', async () => {
    const settings = { home: await folderWith(), port: 8000, bind: '127.0.0.1' };
    async function serve(more) {
      const { tlsCert, authority } = await ensureLocalTls({ ...settings, ...more });
      await execa('openssl', ['verify', '-x509_strict', '-purpose', 'sslserver', '-CAfile', authority, tlsCert]);
      return new X509Certificate(readFileSync(tlsCert));
    }
    const first = await serve();
    expect(first.subjectAltName).toBe('DNS:*.aenv.localhost, DNS:localhost, IP Address:127.0.0.1');
    expect((await serve({ port: 9000 })).serialNumber).toBe(first.serialNumber);
    expect((await serve({ domain: 'a.test:8000' })).checkHost('api.a.test')).toBe('*.a.test');
  });

  test.for([
    [{ AENV_BIND: '0.0.0.0' }, 'serves only this machine'],
    [{ AENV_TLS_CERT: '/a', AENV_TLS_KEY: '/b' }, 'unset it, or AENV_TLS_CERT'],
    [{ AENV_DOMAIN: 'localhost:8000' }, 'under a single label'],
  ])('is refused with %j', ([given, reason]) => {
    expect(() => parseSettings({ AENV_LOCAL_TLS: 'true', ...given })).toThrow(reason);
  });
});

test('without TLS, `aenv env` keeps every call on this machine, and refuses --domain-only', async () => {
  const env = { AENV_HOME: await folderWith(), AENV_CONFIG: '/dev/null', AENV_API_KEY: `e2b_${'0'.repeat(40)}` };
  const printed = (...flags) =>
    execa(process.execPath, [AENV, 'env', '--port', '81', ...flags], { env, reject: false });
  const [usual, refused] = await Promise.all([printed(), printed('--domain-only')]);
  expect(usual.stdout).toContain('export E2B_DOMAIN=localhost:81\nexport E2B_VOLUME_API_URL=http://127.0.0.1:81\n');
  expect(refused).toMatchObject({ failed: true, stdout: '', stderr: expect.stringContaining('--local-tls') });
});

test("the aenv command follows E2B_DOMAIN, unless a URL is set or it is hosted E2B's", async () => {
  const given = { HOME: await folderWith(), E2B_API_KEY: 'sdk' };
  const find = (env) => findCredentials({ ...given, ...env });
  expect(await find({ E2B_DOMAIN: 'a.test:8443' })).toEqual({ url: 'https://api.a.test:8443', apiKey: 'sdk' });
  expect((await find({ E2B_DOMAIN: 'a.test', E2B_API_URL: 'http://127.0.0.1:1' })).url).toBe('http://127.0.0.1:1');
  expect(await find({ E2B_DOMAIN: 'e2b.app', AENV_API_KEY: 'own' })).toEqual({
    url: 'http://localhost:8000',
    apiKey: 'own',
  });
  expect((await find({ E2B_DOMAIN: 'a.test', AENV_API_KEY: 'own' })).url).toBe('http://localhost:8000');
  await expect(find({ E2B_DOMAIN: 'https://a.test' })).rejects.toThrow('E2B_DOMAIN is not a host name');
});
