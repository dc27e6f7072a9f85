// A certificate for trying TLS on one machine, from an authority that signs nothing else.
import { mkdtemp, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { execa } from 'execa';
import { AenvError } from '../domain/errors.ts';
import { hasCode } from '../util/errors.ts';
import { coversDomain, hostOf } from './domain-names.ts';
import type { Settings } from './settings/schema.ts';
import { readCertificates } from './tls-files.ts';

/** The longest that Apple's systems accept. */
const VALID_DAYS = 825;
const RENEW_WITHIN_MS = 90 * 86_400_000;

export interface LocalTls extends Required<Pick<Settings, 'domain' | 'tlsCert' | 'tlsKey'>> {
  /** The certificate that clients must trust. */
  authority: string;
}

/** It has two labels, because clients refuse the wildcard `*.localhost`. */
export const localDomain = ({ domain, port }: Pick<Settings, 'domain' | 'port'>): string =>
  domain ?? `aenv.localhost:${port}`;

async function issue(folder: string, name: string, extensions: string[], issuer?: string): Promise<void> {
  const args = [
    ...['req', '-x509', '-config', '/dev/null', '-nodes', '-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256'],
    ...[
      '-subj',
      `/O=aenv/CN=Local ${name}`,
      '-days',
      String(VALID_DAYS),
      '-out',
      `${name}.pem`,
      '-keyout',
      `${name}.key`,
    ],
    ...(issuer ? ['-CA', `${issuer}.pem`, '-CAkey', `${issuer}.key`] : []),
    ...['subjectKeyIdentifier=hash', ...extensions].flatMap((extension) => ['-addext', extension]),
  ];
  await execa('openssl', args, { cwd: folder, stdin: 'ignore' }).catch((cause: unknown) => {
    const fault = hasCode(cause, 'ENOENT') ? 'openssl is not installed' : 'openssl could not make a certificate';
    throw new AenvError('failed', `AENV_LOCAL_TLS: ${fault}; it needs OpenSSL 3.`, { cause });
  });
}

async function stillServes(path: string, domain: string, address: string): Promise<boolean> {
  const [certificate] = await readCertificates('AENV_LOCAL_TLS', path).catch(() => []);
  if (!certificate || certificate.validToDate.getTime() < Date.now() + RENEW_WITHIN_MS) return false;
  return coversDomain(certificate, domain) && certificate.checkIP(address) !== undefined;
}

/** Keeps the certificate in the home, and makes a new one, with a new authority, when that no longer serves. */
export async function ensureLocalTls(settings: Pick<Settings, 'home' | 'domain' | 'port' | 'bind'>): Promise<LocalTls> {
  const { home, bind } = settings;
  const [folder, domain] = [join(home, 'tls'), localDomain(settings)];
  const local = {
    domain,
    tlsCert: join(folder, 'server.pem'),
    tlsKey: join(folder, 'server.key'),
    authority: join(folder, 'CA.pem'),
  };
  if (await stillServes(local.tlsCert, domain, bind)) return local;
  const draft = await mkdtemp(`${folder}.`);
  try {
    await issue(draft, 'CA', ['basicConstraints=critical,CA:TRUE,pathlen:0', 'keyUsage=critical,keyCertSign']);
    const extensions = [
      `subjectAltName=DNS:*.${hostOf(domain)},DNS:localhost,IP:${bind}`,
      'basicConstraints=critical,CA:FALSE',
      'keyUsage=critical,digitalSignature',
      'extendedKeyUsage=serverAuth',
      'authorityKeyIdentifier=keyid',
    ];
    await issue(draft, 'server', extensions, 'CA');
    // Whoever had it could pose as any site to the clients that trust this authority.
    await rm(join(draft, 'CA.key'));
    await rm(folder, { recursive: true, force: true });
    await rename(draft, folder);
  } finally {
    await rm(draft, { recursive: true, force: true });
  }
  return local;
}
