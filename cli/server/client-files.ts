// Files that `aenv env` names in its variables. The home is root's alone, so they lie in the cache.
import { hash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, readFile, rename, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { getCACertificates } from 'node:tls';
import { pemBlocksIn, readCertificates } from '../../config/tls-files.ts';
import { draftOf } from '../../store/files.ts';

const SYSTEM_BUNDLES = ['/etc/ssl/certs/ca-certificates.crt', '/etc/pki/tls/certs/ca-bundle.crt', '/etc/ssl/cert.pem'];

/** Node asks the C library, which knows only `localhost` itself unless the system has a resolver for the rest. */
const LOCALHOST_SCRIPT = `// Written by \`aenv env\`. Names under .localhost are this machine's (RFC 6761).
const dns = require('node:dns');
const local = (name) => (/\\.localhost\\.?$/i.test(name) ? 'localhost' : name);
for (const api of [dns, dns.promises]) {
  api.lookup = new Proxy(api.lookup, { apply: (lookup, self, [name, ...rest]) => lookup.call(self, local(name), ...rest) });
}
`;

/** Named by its content, so that it never changes under a program that has been told of it. */
async function publish(cacheDir: string, suffix: string, content: string): Promise<string> {
  const folder = join(cacheDir, 'clients');
  const path = join(folder, `${hash('sha256', content).slice(0, 12)}-${suffix}`);
  if (existsSync(path)) return path;
  const umask = process.umask(0o022);
  try {
    await mkdir(folder, { recursive: true });
    const draft = draftOf(path);
    await writeFile(draft, content, { flush: true });
    await rename(draft, path);
  } finally {
    process.umask(umask);
  }
  return path;
}

const joined = (certificates: string[]): string =>
  `${[...new Set(certificates.map((pem) => pem.trim()))].sort().join('\n')}\n`;

/** What Python and curl trust. Node's idea of the system's authorities depends on who built it. */
async function trustedNow({ SSL_CERT_FILE, SSL_CERT_DIR, CURL_CA_BUNDLE }: NodeJS.ProcessEnv): Promise<string[]> {
  const system = SYSTEM_BUNDLES.find((path) => existsSync(path));
  const read = async (path: string | undefined): Promise<string[]> =>
    path === undefined ? getCACertificates('bundled') : pemBlocksIn(await readFile(path, 'utf8').catch(() => ''));
  const inFiles = await Promise.all([read(SSL_CERT_FILE || system), read(CURL_CA_BUNDLE || system)]);
  return [...inFiles.flat(), ...(SSL_CERT_DIR ? getCACertificates('system') : [])];
}

export interface TrustOptions {
  cacheDir: string;
  /** Every user can read the authority's file, and it may be replaced later. */
  isShared: boolean;
}

/** The variables that add an authority to those that clients trust already. */
export async function trustVariables(
  authority: string,
  { cacheDir, isShared }: TrustOptions,
): Promise<Record<string, string>> {
  const own = (await readCertificates('AENV_TLS_CA', authority)).map(String);
  const extra = joined([...getCACertificates('extra'), ...own]);
  const all = joined([...(await trustedNow(process.env)), ...own]);
  const bundle = await publish(cacheDir, 'bundle.pem', all);
  return {
    NODE_EXTRA_CA_CERTS: isShared && extra === joined(own) ? authority : await publish(cacheDir, 'extra.pem', extra),
    // Each of these replaces a client's authorities. With SSL_CERT_DIR set, curl ignores the first.
    SSL_CERT_FILE: bundle,
    CURL_CA_BUNDLE: bundle,
  };
}

/** A script for Node's `--require`. */
export const localhostScript = (cacheDir: string): Promise<string> =>
  publish(cacheDir, 'localhost.cjs', LOCALHOST_SCRIPT);
