import { randomUUID } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import { posix } from 'node:path';
import { z } from 'zod';
import { sendJson } from '../../util/http.ts';
import { queryUser } from './auth.ts';
import { METADATA_PREFIX, Path, placeOf } from './entries.ts';
import { EnvdError } from './errors.ts';
import { bodyOf, type Exchange, parse, readJson } from './exchange.ts';
import { readParts, type StorePart } from './multipart.ts';
import { asStep } from './steps.ts';

const METADATA_HEADER = 'x-metadata-';
const MAX_METADATA_BYTES = 4096;
const MAX_FILES = 100_000;

const Destination = z.object({ path: Path.min(1) });
const Compose = z.object({
  source_paths: z.array(Path.min(1)).min(1).max(10_000),
  destination: Path.min(1),
  username: z.string().optional(),
});

const fileInfo = (path: string): object => ({ name: posix.basename(path), type: 'file', path });

function metadataOf(headers: IncomingHttpHeaders): Record<string, string> | undefined {
  const pairs = Object.entries(headers)
    .filter(([name]) => name.startsWith(METADATA_HEADER) && name !== METADATA_HEADER)
    .map(([name, value]) => [name.slice(METADATA_HEADER.length), String(value)] as const);
  const bytes = pairs.reduce((sum, [key, value]) => sum + METADATA_PREFIX.length + key.length + value.length, 0);
  if (bytes > MAX_METADATA_BYTES || pairs.some(([key]) => METADATA_PREFIX.length + key.length > 255)) {
    throw new EnvdError('invalid_argument', `Metadata may have ${MAX_METADATA_BYTES} bytes in all, and 246 in a key.`);
  }
  return pairs.length > 0 ? Object.fromEntries(pairs) : undefined;
}

export async function upload(exchange: Exchange): Promise<void> {
  const { req, res, url, sandbox, signal } = exchange;
  const [user, metadata] = [queryUser(exchange), metadataOf(req.headers)];
  const onlyPath = url.searchParams.get('path');
  const written: object[] = [];
  const paths = onlyPath ? [onlyPath] : [];
  const store: StorePart = async (filename, content) => {
    if (written.length >= MAX_FILES) {
      throw new EnvdError('invalid_argument', `An upload may have at most ${MAX_FILES} files; send them in batches.`);
    }
    if (onlyPath && written.length > 0) {
      throw new EnvdError('invalid_argument', "Several files cannot share one 'path'; name each in its part.");
    }
    const { path } = parse(Destination, { path: onlyPath || filename() });
    paths[written.length] = path;
    const absolute = await sandbox.agent.files.write(placeOf(path, user), content, { attributes: metadata }, signal);
    paths[written.length] = absolute;
    written.push({ ...fileInfo(absolute), metadata });
  };

  const type = req.headers['content-type']?.split(';')[0]?.trim().toLowerCase();
  if (type !== 'multipart/form-data' && type !== 'application/octet-stream') {
    throw new EnvdError('invalid_argument', 'Send files as multipart/form-data or application/octet-stream.');
  }
  await asStep(sandbox, { kind: 'write', paths, user }, () =>
    type === 'multipart/form-data'
      ? readParts(req.headers, bodyOf(exchange), store)
      : store(() => undefined, bodyOf(exchange)),
  );
  if (written.length === 0) throw new EnvdError('invalid_argument', "The form has no part named 'file'.");
  sendJson(res, 200, written);
}

/** Joins files into one, and removes them. A failure leaves them and the destination as they were. */
export async function compose(exchange: Exchange): Promise<void> {
  const { res, sandbox, signal } = exchange;
  const { files } = sandbox.agent;
  const { source_paths: paths, destination, username } = await readJson(exchange, Compose);
  const user = username || sandbox.user;
  const sources: string[] = [];
  for (const path of paths) sources.push((await files.stat({ path, user }, signal)).path);

  async function* joined(): AsyncGenerator<Buffer> {
    for (const path of sources) yield* (await files.read({ path, user }, {}, signal)).content;
  }
  const draft = { path: posix.join(posix.dirname(destination), `.compose-${randomUUID()}`), user };
  const path = await asStep(sandbox, { kind: 'write', paths: [destination], user }, async () => {
    try {
      await files.write(draft, joined(), {}, signal);
      const moved = await files.move(draft, destination, signal);
      for (const source of sources) if (source !== moved.path) await files.remove({ path: source, user }, signal);
      return moved.path;
    } catch (error) {
      await files.remove(draft);
      throw error;
    }
  });
  sendJson(res, 200, fileInfo(path));
}
