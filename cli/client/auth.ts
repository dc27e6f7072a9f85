import { createInterface } from 'node:readline';
import { Writable } from 'node:stream';
import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import { Api } from './api.ts';
import {
  type Credentials,
  credentialsPath,
  DEFAULT_URL,
  givenCredentials,
  parseApiKey,
  parseServerUrl,
  storeCredentials,
} from './credentials.ts';
import { note } from './output.ts';
import { statusOf } from './scratch.ts';

/** Asks for what is missing. From a pipe, the answers are its lines. */
async function ask({ url, apiKey }: Partial<Credentials>): Promise<Credentials> {
  const { stdin, stderr } = process;
  if (apiKey && (url || !stdin.isTTY)) return { url: url ?? DEFAULT_URL, apiKey };
  let hidden = false;
  const output = new Writable({
    write(chunk: Buffer, _encoding, done) {
      if (!hidden) stderr.write(chunk);
      done();
    },
  });
  const reader = createInterface({ input: stdin, output, terminal: stdin.isTTY, historySize: 0 }).on('SIGINT', () => {
    stderr.write('\n');
    process.exit(statusOf('SIGINT'));
  });
  const lines = reader[Symbol.asyncIterator]();
  async function answer(prompt: string, isSecret = false): Promise<string> {
    reader.setPrompt(prompt);
    if (stdin.isTTY) reader.prompt();
    hidden = isSecret;
    const line = await lines.next();
    if (stdin.isTTY && (isSecret || line.done)) stderr.write('\n');
    if (line.done) throw new AenvError('invalid', 'The input ended early; give --url and --api-key instead.');
    return line.value.trim();
  }
  try {
    return {
      url: url ?? parseServerUrl((await answer(`Server URL [${DEFAULT_URL}]: `)) || DEFAULT_URL, 'That'),
      apiKey: apiKey ?? parseApiKey(await answer('API key: ', true), 'The key'),
    };
  } finally {
    reader.close();
  }
}

/** A key that the server refuses is not stored. A server that is not up yet is no reason to fail. */
export async function auth(options: Partial<Credentials>): Promise<void> {
  const { env } = process;
  const given = givenCredentials(env, options.url === undefined ? undefined : parseServerUrl(options.url, '--url'));
  const apiKey = options.apiKey === undefined ? given.apiKey : parseApiKey(options.apiKey, '--api-key');
  const credentials = await ask({ url: given.url, apiKey });
  try {
    await new Api(credentials).get('/v2/sandboxes?limit=1', z.array(z.unknown()));
  } catch (error) {
    if (!isKind(error, 'unavailable')) throw error;
    note(`Warning: the key could not be checked. ${error.message}`);
  }
  const path = credentialsPath(env);
  await storeCredentials(path, credentials);
  note(`Stored the key for ${credentials.url} in ${path}.`);
  const { url = credentials.url } = givenCredentials(env);
  if (url !== credentials.url)
    note(`Warning: commands go to ${url} until you unset AENV_URL, E2B_API_URL and E2B_DOMAIN.`);
}
