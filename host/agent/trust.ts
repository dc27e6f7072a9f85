// Makes a guest's programs trust the authority of header rules. It needs no shell, and no program of the image's.
import { rootCertificates } from 'node:tls';
import { collect } from '../../util/streams.ts';
import type { Authority } from '../network/authority.ts';
import type { AgentClient } from './client.ts';
import { AgentError } from './errors.ts';

/** Where E2B keeps its own, and from where `update-ca-certificates` takes it again. */
const CERTIFICATE = '/usr/local/share/ca-certificates/e2b-ca.crt';
const BUNDLE = '/etc/ssl/certs/ca-certificates.crt';
/** Those of Red Hat, SUSE and Alpine. */
const OTHER_BUNDLES = ['/etc/pki/tls/certs/ca-bundle.crt', '/etc/ssl/ca-bundle.pem', '/etc/ssl/cert.pem'];
const LOCAL_LIBRARIES = '/usr/local/lib';

const MAX_BUNDLE_BYTES = 4 << 20;
const MAX_PYTHONS = 4;
const ROOT = '0';

/** For the clients that bring their own authorities, such as Python's requests and httpx, and Node. */
export const TRUST_VARIABLES = {
  SSL_CERT_FILE: BUNDLE,
  REQUESTS_CA_BUNDLE: BUNDLE,
  CURL_CA_BUNDLE: BUNDLE,
  GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: BUNDLE,
  NODE_EXTRA_CA_CERTS: CERTIFICATE,
};

/** What an image without a bundle gets, before the authority. */
export const publicAuthorities = (): string => rootCertificates.join('\n');

/** The bundles that a sandbox's own variables name. */
export const namedBundles = (env: Partial<Record<string, string>>): string[] =>
  Object.keys(TRUST_VARIABLES).flatMap((name) => (env[name]?.startsWith('/') ? env[name] : []));

/** Undefined for what is not there, or is of another kind. */
const unlessAbsent = <T>(call: Promise<T>): Promise<T | undefined> =>
  call.catch((error: unknown) => {
    if (error instanceof AgentError && ['not-found', 'invalid'].includes(error.code)) return undefined;
    throw error;
  });

/** A process that the template started, or that `sudo` did, lacks the variables and reads these. */
async function certifiBundles({ files }: AgentClient, signal: AbortSignal): Promise<string[]> {
  const entries = (await unlessAbsent(files.list({ path: LOCAL_LIBRARIES, user: ROOT }, 1, signal))) ?? [];
  return entries
    .filter(({ path }) => /\/python3\.\d+$/.test(path))
    .slice(0, MAX_PYTHONS)
    .flatMap(({ path }) => ['site', 'dist'].map((kind) => `${path}/${kind}-packages/certifi/cacert.pem`));
}

/** Safe to repeat, and then writes nothing. `env` is the sandbox's, whose own bundles get the authority too. */
export async function installTrust(
  agent: AgentClient,
  authority: Authority,
  env: Partial<Record<string, string>>,
  signal: AbortSignal,
): Promise<void> {
  async function read(path: string): Promise<string | undefined> {
    const file = await unlessAbsent(agent.files.read({ path, user: ROOT }, {}, signal));
    if (!file) return undefined;
    const bytes = await collect(file.content, MAX_BUNDLE_BYTES).finally(() => file.close());
    if (!bytes) throw new Error(`${path} is too large for a bundle of certificates`);
    return bytes.toString('latin1');
  }

  const named = namedBundles(env);
  const paths = [
    ...new Set([CERTIFICATE, BUNDLE, ...OTHER_BUNDLES, ...named, ...(await certifiBundles(agent, signal))]),
  ];
  // All are read before any is written, since several may be links to one file.
  const bundles = new Map(await Promise.all(paths.map(async (path) => [path, await read(path)] as const)));
  // The variables name this bundle, so it must hold the public authorities too.
  const publicOnes = OTHER_BUNDLES.map((path) => bundles.get(path)).find(Boolean) ?? publicAuthorities();

  for (const [path, found] of bundles) {
    const text = path === CERTIFICATE ? '' : (found ?? (path === BUNDLE ? publicOnes : undefined));
    if (text === undefined || (found !== undefined && authority.isIn(found))) continue;
    const content = Buffer.from((text && `${text.trimEnd()}\n`) + authority.certificate, 'latin1');
    await agent.files.write({ path, user: ROOT }, [content], found === undefined ? { mode: 0o644 } : {}, signal);
  }
}
