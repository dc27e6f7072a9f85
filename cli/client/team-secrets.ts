// `aenv secret`. No message here shows a value.
import { isUtf8 } from 'node:buffer';
import { createReadStream } from 'node:fs';
import { getBOMEncoding, legacyHookDecode } from '@exodus/bytes/encoding-lite.js';
import { AenvError } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { MAX_VALUE_BYTES, placeholderOf, SecretName, SecretView } from '../../domain/team-secrets.ts';
import { messageOf } from '../../util/errors.ts';
import { collect } from '../../util/streams.ts';
import { type Api, route, unlessNotFound } from './api.ts';
import { formatTime, note, type OutputOptions, print, printList } from './output.ts';

/** The longest value in UTF-16, with a byte-order mark and line ends. */
const MAX_INPUT_BYTES = 2 * MAX_VALUE_BYTES + 64;

const invalid = (message: string): AenvError => new AenvError('invalid', message);

/** Takes off what editors and shells add, which would break a header: a byte-order mark, and white space around the value. */
export async function readValue(input: AsyncIterable<Uint8Array>): Promise<string> {
  const bytes = await collect(input, MAX_INPUT_BYTES).catch((error: unknown) => {
    throw invalid(`The value cannot be read (${messageOf(error).split(',')[0] ?? ''}); check --from-file.`);
  });
  const value = bytes && legacyHookDecode(bytes).trim();
  if (!bytes || value === undefined || Buffer.byteLength(value) > MAX_VALUE_BYTES) {
    throw invalid(`A secret may have at most ${MAX_VALUE_BYTES / 1024} KiB.`);
  }
  if (value.includes('\0') || !(isUtf8(bytes) || getBOMEncoding(bytes)?.startsWith('utf-16'))) {
    throw invalid('The value is not text; save it as UTF-8.');
  }
  if (value === '') throw invalid('The value is empty.');
  if (/[\r\n]/.test(value)) throw invalid('The value has several lines, and no header can hold that.');
  return value;
}

export async function set(
  api: Api,
  given: string,
  options: { fromFile?: string; metadata?: [string, string][] },
): Promise<void> {
  const { data: name, error } = SecretName.safeParse(given);
  if (error) throw invalid(`A secret's name ${describeIssues(error)}.`);
  // A terminal would show what is typed.
  if (options.fromFile === undefined && process.stdin.isTTY) throw invalid('Pipe the value in, or give --from-file.');
  const value = await readValue(options.fromFile === undefined ? process.stdin : createReadStream(options.fromFile));
  const content = { value, metadata: options.metadata && Object.fromEntries(options.metadata) };
  const { currentVersion, randomizedPlaceholder } =
    (await unlessNotFound(api.post(route`/secrets/${name}`, content, SecretView))) ??
    (await api.post('/secrets', { name, ...content }, SecretView));
  const use = randomizedPlaceholder ? 'It keeps its placeholder' : `In a header rule, write ${placeholderOf(name)}`;
  note(`Stored version ${currentVersion}. ${use}.`);
  print(name);
}

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/secrets', SecretView), options, {
    NAME: (secret) => secret.name,
    ID: (secret) => secret.secretID,
    VERSION: (secret) => secret.currentVersion,
    UPDATED: (secret) => formatTime(secret.updatedAt),
  });
}

export async function remove(api: Api, secrets: string[]): Promise<void> {
  // A URL would lose a segment such as `..`, and name another route.
  if (!secrets.every((secret) => /^[\w-]+$/.test(secret))) throw invalid('Give names or ids; see `aenv secret ls`.');
  for (const secret of secrets) {
    await api.send('DELETE', route`/secrets/${secret}`);
    print(secret);
  }
}
