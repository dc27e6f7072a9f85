// Which server the client commands talk to, and with which key.
import { realpath } from 'node:fs/promises';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { readTextFile } from '../../config/text-file.ts';
import { AenvError } from '../../domain/errors.ts';
import { privateFolder, replaceFile } from '../../store/files.ts';
import { unlessMissing } from '../../util/errors.ts';

export const DEFAULT_URL = 'http://localhost:8000';

/** Hosted E2B's, and what `aenv env` prints for a server that has none. */
const NO_DOMAIN_OF_OURS = /(^|\.)e2b(-\w+)?\.(app|dev|pro)$|^localhost(:\d+)?$/i;

/** A line of the flat TOML that the file holds. */
const SETTING = /^\s*["']?(\w+)["']?\s*=\s*("(?:\\["\\]|[^"\\])*"|'[^']*')\s*(?:#.*)?$/;

export interface Credentials {
  url: string;
  apiKey: string;
}

export const credentialsPath = (env: NodeJS.ProcessEnv): string =>
  join(env.XDG_CONFIG_HOME || join(env.HOME || homedir(), '.config'), 'aenv', 'credentials');

/** Without a trailing slash. `source` names where the text came from. */
export function parseServerUrl(text: string, source: string): string {
  const url = URL.parse(text.includes('://') ? text.trim() : `http://${text.trim()}`);
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    throw new AenvError('invalid', `${source} is not a server's URL; write it like ${DEFAULT_URL}.`);
  }
  return url.origin + url.pathname.replace(/\/+$/, '');
}

export function parseApiKey(text: string, source: string): string {
  if (/^[!-~]+$/.test(text.trim())) return text.trim();
  throw new AenvError(
    'invalid',
    `${source} is empty or has odd characters; \`aenv env\` on the server prints the key.`,
  );
}

export async function readCredentials(path: string): Promise<Credentials | undefined> {
  const text = await unlessMissing(readTextFile(path));
  if (text === undefined) return undefined;
  const settings = new Map<string, string>();
  for (const [index, line] of text.split('\n').entries()) {
    if (/^\s*(#|$)/.test(line)) continue;
    const [, name, value] = SETTING.exec(line) ?? [];
    if (!name || !value || settings.has(name)) {
      throw new AenvError('invalid', `${path}:${index + 1} is not a new name = "value"; run \`aenv auth\` again.`);
    }
    settings.set(name, value.startsWith('"') ? value.slice(1, -1).replace(/\\(.)/g, '$1') : value.slice(1, -1));
  }
  const [url, apiKey] = [settings.get('url'), settings.get('api_key')];
  if (!url || !apiKey) {
    throw new AenvError('invalid', `${path} has no ${url ? 'api_key' : 'url'}; run \`aenv auth\` again.`);
  }
  return { url: parseServerUrl(url, `The url in ${path}`), apiKey: parseApiKey(apiKey, `The api_key in ${path}`) };
}

export async function storeCredentials(path: string, { url, apiKey }: Credentials): Promise<void> {
  await privateFolder(dirname(path));
  const text = `url = ${JSON.stringify(url)}\napi_key = ${JSON.stringify(apiKey)}\n`;
  await replaceFile((await unlessMissing(realpath(path))) ?? path, text, { durable: true });
}

/** Where E2B's SDKs find the API. A domain counts only with a key. */
function sdkUrlOf({
  E2B_API_URL: url,
  E2B_DOMAIN: domain,
  E2B_API_KEY: apiKey,
}: NodeJS.ProcessEnv): string | undefined {
  if (url) return parseServerUrl(url, 'E2B_API_URL');
  if (!domain || !apiKey || NO_DOMAIN_OF_OURS.test(domain)) return undefined;
  if (/^[\w.-]+(:\d+)?$/.test(domain)) return parseServerUrl(`https://api.${domain}`, 'E2B_DOMAIN');
  throw new AenvError(
    'invalid',
    'E2B_DOMAIN is not a host name; write it like sandboxes.example.com, with no https://.',
  );
}

/** What the environment says, for the server at `chosenUrl` if there is one. E2B's key counts only for E2B's URL. */
export function givenCredentials(env: NodeJS.ProcessEnv, chosenUrl?: string): Partial<Credentials> {
  // A key of aenv's own that differs from the SDK's shows that the SDK's domain is another server.
  const isOtherServer = env.AENV_API_KEY && env.AENV_API_KEY !== env.E2B_API_KEY;
  const sdkUrl = sdkUrlOf(isOtherServer ? { E2B_API_URL: env.E2B_API_URL } : env);
  const url = chosenUrl ?? (env.AENV_URL ? parseServerUrl(env.AENV_URL, 'AENV_URL') : sdkUrl);
  if (env.AENV_API_KEY) return { url, apiKey: parseApiKey(env.AENV_API_KEY, 'AENV_API_KEY') };
  return {
    url,
    apiKey: url && url === sdkUrl && env.E2B_API_KEY ? parseApiKey(env.E2B_API_KEY, 'E2B_API_KEY') : undefined,
  };
}

/** The environment wins over the file, whose key is never sent to another server than its own. */
export async function findCredentials(env: NodeJS.ProcessEnv): Promise<Credentials> {
  const given = givenCredentials(env);
  const stored = given.url && given.apiKey ? undefined : await readCredentials(credentialsPath(env));
  const url = given.url ?? stored?.url ?? DEFAULT_URL;
  const apiKey = given.apiKey ?? (stored?.url === url ? stored.apiKey : undefined);
  if (!apiKey)
    throw new AenvError('unauthenticated', `There is no key for ${url}; run \`aenv auth\`, or set AENV_API_KEY.`);
  return { url, apiKey };
}
