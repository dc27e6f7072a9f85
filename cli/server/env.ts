import { domainOf, isLocalDomain } from '../../config/domain-names.ts';
import { ownOrigin } from '../../config/own-origin.ts';
import type { LoadedSettings } from '../../config/settings/load.ts';
import type { Settings } from '../../config/settings/schema.ts';
import { AenvError } from '../../domain/errors.ts';
import { defaultCacheDir } from '../../host/setup/step.ts';
import { type LastStart, readLastStart, readSecret, secretPath } from '../../store/home.ts';
import { hasCode, messageOf } from '../../util/errors.ts';
import { localhostScript, trustVariables } from './client-files.ts';

export interface EnvOptions {
  domainOnly?: boolean;
}

const quoted = (text: string): string => (/^[\w:/.-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`);

async function keyOf(settings: Settings, last: LastStart | undefined): Promise<string> {
  if (last?.keyWasGiven && !settings.apiKey) {
    throw new AenvError('invalid', 'The server was started with AENV_API_KEY; set it for this command too.');
  }
  const apiKey = settings.apiKey ?? (await readSecret(settings.home, 'api-key'));
  if (apiKey) return apiKey;
  const path = secretPath(settings.home, 'api-key');
  throw new AenvError('not-found', `There is no key in ${path} yet; start the server first, or set AENV_HOME.`);
}

/** Without a cache that can be written, as in some containers, only Node is told. */
function trustIn(authority: string, home: string, cacheDir: string): Promise<Record<string, string>> {
  return trustVariables(authority, { cacheDir, isShared: !authority.startsWith(`${home}/`) }).catch(
    (error: unknown) => {
      if (!hasCode(error, 'EACCES', 'EROFS')) throw error;
      console.error(`aenv: Python and curl will not trust the server (${messageOf(error)}); set AENV_CACHE_DIR.`);
      return { NODE_EXTRA_CA_CERTS: authority };
    },
  );
}

async function lines({ settings, given }: LoadedSettings, { domainOnly }: EnvOptions): Promise<string[]> {
  const last = await readLastStart(settings.home).catch((error: unknown) => {
    // Whoever brings the key need not be root.
    if (settings.apiKey && hasCode(error, 'EACCES')) return undefined;
    throw error;
  });
  const apiKey = await keyOf(settings, last);
  // The server's own flags and variables may have overridden the file.
  const isChosen = (variable: string): boolean => (given.get(variable)?.source ?? 'file') !== 'file';
  const port = isChosen('AENV_PORT') ? settings.port : (last ?? settings).port;
  const temporalPort = isChosen('AENV_TEMPORAL_PORT') ? settings.temporalPort : (last ?? settings).temporalPort;
  const chosenDomain = isChosen('AENV_DOMAIN') ? settings.domain : (last?.domain ?? settings.domain);
  const domain = domainOf({ domain: chosenDomain, port });
  const { origin, authority } = await ownOrigin(last ?? settings);
  // Behind a proxy the server has no certificate, but a name under .localhost leads to no proxy.
  if (domainOnly && (chosenDomain === undefined || (isLocalDomain(domain) && !origin.startsWith('https:')))) {
    const remedy = 'start it with AENV_DOMAIN and a certificate, or with --local-tls';
    throw new AenvError('invalid', `--domain-only: the server has no domain with TLS; ${remedy}.`);
  }
  const cacheDir = given.has('AENV_CACHE_DIR') ? settings.cacheDir : defaultCacheDir();
  const url = domainOnly ? `https://api.${domain}` : `${origin}:${port}`;
  const exports = Object.entries({
    ...(!domainOnly && { E2B_API_URL: url, E2B_SANDBOX_URL: url }),
    // Without these two, whatever ignores the URLs above would call hosted E2B.
    E2B_DOMAIN: domain,
    E2B_VOLUME_API_URL: url,
    E2B_API_KEY: apiKey,
    TEMPORAL_ADDRESS: `127.0.0.1:${temporalPort}`,
    // TEMPORAL_API_KEY would turn on TLS in Temporal's tools.
    TEMPORAL_GRPC_META_X_API_KEY: apiKey,
    ...(authority !== undefined && (await trustIn(authority, settings.home, cacheDir))),
  }).map(([name, value]) => `export ${name}=${quoted(value)}`);
  if (!domainOnly) return exports;
  if (isLocalDomain(domain)) {
    const option = `--require=${JSON.stringify(await localhostScript(cacheDir))}`;
    // The shell adds its own, which sudo hides from this command.
    exports.push(`export NODE_OPTIONS=${quoted(option)}"\${NODE_OPTIONS:+ $NODE_OPTIONS}"`);
  }
  return ['unset E2B_API_URL E2B_SANDBOX_URL', ...exports];
}

/** Prints the lines that point a shell's E2B SDK and Temporal CLI at this machine's server. */
export async function printEnv(loaded: LoadedSettings, options: EnvOptions): Promise<void> {
  const printed = await lines(loaded, options).catch((error: unknown) => {
    throw hasCode(error, 'EACCES') ? new AenvError('invalid', 'Only root can read the key; use sudo.') : error;
  });
  console.log(printed.join('\n'));
}
