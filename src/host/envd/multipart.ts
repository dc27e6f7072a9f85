import type { IncomingHttpHeaders } from 'node:http';
import { finished } from 'node:stream/promises';
import busboy from 'busboy';
import { messageOf } from '../../domain/errors.ts';
import type { ByteSource } from '../agent/call.ts';
import { EnvdError } from './errors.ts';

export type StorePart = (filename: string | undefined, content: ByteSource) => Promise<void>;

/** The parser holds a part in memory if it has neither a filename nor a binary type. */
const MAX_TEXT_PART_BYTES = 16 << 20;

const malformed = (cause: unknown): EnvdError =>
  new EnvdError('invalid_argument', `The multipart body is malformed: ${messageOf(cause)}.`, { cause });

/** Forms escape these three in a filename, and nothing else. */
const decodeFilename = (filename: string | undefined): string | undefined =>
  filename?.replace(/%(22|0D|0A)/g, (escape) => decodeURIComponent(escape));

function createParser(headers: IncomingHttpHeaders): busboy.Busboy {
  try {
    return busboy({ headers, preservePath: true, defParamCharset: 'utf8', limits: { fieldSize: MAX_TEXT_PART_BYTES } });
  } catch (cause) {
    throw malformed(cause);
  }
}

/** Stores each part named `file`, one after the other, and reads no further ahead than one chunk of the body. */
export async function readParts(headers: IncomingHttpHeaders, body: ByteSource, store: StorePart): Promise<void> {
  const parser = createParser(headers);
  const failure = Promise.withResolvers<never>();
  const fail = (error: unknown): void => {
    failure.reject(malformed(error));
  };
  let [allButLast, all] = [Promise.resolve(), Promise.resolve()];
  const enqueue = (work: () => Promise<void>): void => {
    [allButLast, all] = [all, all.then(work)];
    all.catch(failure.reject);
  };

  parser.on('error', fail);
  parser.on('file', (name, content, { filename }) => {
    content.on('error', fail);
    if (name === 'file') enqueue(() => store(decodeFilename(filename), content));
    else content.resume();
  });
  parser.on('field', (name, text, { valueTruncated }) => {
    if (name !== 'file') return;
    if (valueTruncated || text.includes('\uFFFD')) {
      fail('a part without a filename must be UTF-8 text of at most 16 MiB');
      return;
    }
    enqueue(() => store(undefined, [Buffer.from(text)]));
  });

  const feed = async (): Promise<void> => {
    for await (const chunk of body) {
      await new Promise((resolve) => parser.write(chunk, resolve));
      // The parser does not wait for a part that is small enough to buffer.
      await allButLast;
    }
    await finished(parser.end());
    await all;
  };
  try {
    await Promise.race([failure.promise, feed()]);
  } finally {
    parser.destroy();
  }
}
