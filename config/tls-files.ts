// Reads the certificate, its key and the authority, and says what is wrong with them.
import { createPrivateKey, type KeyObject, X509Certificate } from 'node:crypto';
import { createSecureContext } from 'node:tls';
import { AenvError } from '../domain/errors.ts';
import { hasCode, messageOf } from '../util/errors.ts';
import { readTextFile } from './text-file.ts';
import type { TlsIdentity } from './tls.ts';

const BEGIN = /-----BEGIN /g;
const END = /-----END [A-Z0-9 ]+-----/g;
const CERTIFICATE = /-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g;

const wrong = (variable: string, path: string, fault: string): AenvError =>
  new AenvError('invalid', `${variable}: ${path} ${fault}.`);

async function readPem(variable: string, path: string): Promise<string> {
  const text = await readTextFile(path).catch((error: unknown) => {
    if (error instanceof AenvError) throw wrong(variable, path, 'is not PEM text; convert it with `openssl`');
    throw wrong(variable, path, hasCode(error, 'ENOENT') ? 'does not exist' : `cannot be read (${messageOf(error)})`);
  });
  if (text.match(BEGIN)?.length !== text.match(END)?.length) throw wrong(variable, path, 'is cut short');
  return text;
}

export const pemBlocksIn = (text: string): string[] => text.match(CERTIFICATE) ?? [];

/** The first is the server's own. */
export async function readCertificates(
  variable: string,
  path: string,
): Promise<[X509Certificate, ...X509Certificate[]]> {
  const blocks = pemBlocksIn(await readPem(variable, path));
  const [first, ...others] = blocks.map((block) => {
    try {
      return new X509Certificate(block);
    } catch {
      throw wrong(variable, path, 'holds a damaged certificate');
    }
  });
  if (!first) throw wrong(variable, path, 'holds no PEM certificate');
  return [first, ...others];
}

async function readKey(path: string): Promise<KeyObject> {
  const text = await readPem('AENV_TLS_KEY', path);
  if (/BEGIN ENCRYPTED|4,ENCRYPTED/.test(text)) {
    throw wrong('AENV_TLS_KEY', path, 'has a passphrase; take it off with `openssl pkey`');
  }
  try {
    return createPrivateKey(text);
  } catch {
    throw wrong('AENV_TLS_KEY', path, 'holds no PEM private key');
  }
}

export async function readIdentity(certPath: string, keyPath: string): Promise<TlsIdentity> {
  const chain = await readCertificates('AENV_TLS_CERT', certPath);
  const key = await readKey(keyPath);
  if (!chain[0].checkPrivateKey(key))
    throw wrong('AENV_TLS_KEY', keyPath, `is not the key of the first certificate in ${certPath}`);
  const identity = { cert: chain.join(''), key: key.export({ type: 'pkcs8', format: 'pem' }).toString() };
  try {
    createSecureContext(identity);
  } catch (error) {
    throw wrong('AENV_TLS_CERT', certPath, `cannot be used (${messageOf(error)})`);
  }
  return identity;
}

export const readAuthority = async (path: string): Promise<string> =>
  (await readCertificates('AENV_TLS_CA', path)).join('');

export const expiryOf = ({ cert }: TlsIdentity): Date => new X509Certificate(cert).validToDate;
