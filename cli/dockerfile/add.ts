// What ADD does beyond COPY: it unpacks archives and fetches URLs.
import { createHash } from 'node:crypto';
import { createReadStream, createWriteStream } from 'node:fs';
import { chmod, stat, utimes } from 'node:fs/promises';
import { posix } from 'node:path';
import { unescape } from 'node:querystring';
import { pipeline as pipe, type Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { createGunzip, createZstdDecompress } from 'node:zlib';
import { execa } from 'execa';
import { AenvError, isKind } from '../../domain/errors.ts';
import { hasCode, messageOf } from '../../util/errors.ts';
import type { Match } from './context.ts';
import { invalid } from './parse.ts';

const TAR_BLOCK = 512;

type Chunks = AsyncIterable<Buffer>;

const through = (path: string, decoder: NodeJS.ReadWriteStream & Readable): Chunks =>
  pipe(createReadStream(path), decoder, () => undefined);

/** Node has no decoder for these formats. */
async function* byProgram(path: string, program: string): AsyncGenerator<Buffer> {
  const child = execa(program, ['-dc'], { inputFile: path, buffer: false, encoding: 'buffer' });
  try {
    for await (const chunk of child) yield Buffer.from(chunk);
  } catch (error) {
    if (!hasCode(error, 'ENOENT')) throw invalid(`${path} is damaged: ${program} cannot read it.`);
    throw new AenvError('unsupported', `ADD needs ${program} to read ${path}; install it on this machine.`);
  } finally {
    child.kill();
  }
}

const DECODERS: [magic: string, decode: (path: string) => Chunks][] = [
  ['1f8b08', (path) => through(path, createGunzip())],
  ['28b52ffd', (path) => through(path, createZstdDecompress())],
  ['425a68', (path) => byProgram(path, 'bzip2')],
  ['fd377a585a00', (path) => byProgram(path, 'xz')],
];

async function startsAsTar(chunks: Chunks): Promise<boolean> {
  let head = Buffer.alloc(0);
  try {
    for await (const chunk of chunks) if ((head = Buffer.concat([head, chunk])).length >= TAR_BLOCK) break;
  } catch (error) {
    if (isKind(error, 'unsupported')) throw error;
  }
  return head.toString('latin1', 257, 262) === 'ustar';
}

/** The plain tar in a file, if it holds one. As under Docker, its content decides and not its name. */
export async function archiveIn({ path, stats }: Match): Promise<Chunks | undefined> {
  if (!stats.isFile()) return undefined;
  const head = (await buffer(createReadStream(path, { end: 7 }))).toString('hex');
  const decode = DECODERS.find(([magic]) => head.startsWith(magic))?.[1] ?? createReadStream;
  return (await startsAsTar(decode(path))) ? decode(path) : undefined;
}

export const isRemote = (source: string): boolean => /^([a-z]+:\/\/|git@)/.test(source);

/** `fetch` refuses a URL with a login, and would show it in the error. */
function loginOf({ username, password }: URL): Record<string, string> {
  if (!username && !password) return {};
  return { authorization: `Basic ${Buffer.from(unescape(`${username}:${password}`)).toString('base64')}` };
}

/** Saves a URL at `path`, with the mode and the time that Docker gives it. */
export async function fetchSource(source: string, path: string, checksum?: string): Promise<Match> {
  const url = URL.parse(source);
  if (!url || !/^https?:$/.test(url.protocol) || url.pathname.endsWith('.git')) {
    throw new AenvError('unsupported', 'ADD takes only files and HTTP URLs; for a repository, use RUN git clone.');
  }
  const shown = url.origin + url.pathname;
  const hash = createHash('sha256');
  try {
    const response = await fetch(shown + url.search, { headers: { 'accept-encoding': 'identity', ...loginOf(url) } });
    if (!response.ok) throw new Error(`status ${response.status}`);
    await pipeline(async function* () {
      for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
        hash.update(chunk);
        yield chunk;
      }
    }, createWriteStream(path));
    const modified = new Date(Date.parse(response.headers.get('last-modified') ?? '') || 0);
    await utimes(path, modified, modified);
  } catch (error) {
    const cause = messageOf(error instanceof Error && error.cause ? error.cause : error);
    throw new AenvError('failed', `${shown} could not be fetched (${cause}); check the URL.`);
  }
  const digest = `sha256:${hash.digest('hex')}`;
  if (checksum !== undefined && checksum !== digest) throw invalid(`${shown} has ${digest}; check --checksum.`);
  await chmod(path, 0o600);
  return { name: posix.basename(url.pathname) || '__unnamed__', path, stats: await stat(path), content: [] };
}
