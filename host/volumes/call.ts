import type { Socket } from 'node:net';
import { Readable, Transform } from 'node:stream';
import { finished } from 'node:stream/promises';
import { z } from 'zod';
import { AenvError, ERROR_KINDS } from '../../domain/errors.ts';

const Reply = z.union([
  z.object({ error: z.object({ kind: z.enum(ERROR_KINDS), message: z.string() }) }),
  z.object({ result: z.unknown() }),
]);

const NEWLINE = 0x0a;

export const interrupted = (cause?: unknown): AenvError =>
  new AenvError('unavailable', "This host's volume server was interrupted; try again.", { cause });

function lengthOf(chunk: Buffer): Buffer {
  const header = Buffer.alloc(4);
  header.writeUInt32BE(chunk.length);
  return header;
}

/** Each chunk after its length. Only an empty one ends the file, so that a cut stream never passes for a whole one. */
const framer = (): Transform =>
  new Transform({
    transform(chunk: Buffer, _encoding, done) {
      if (chunk.length > 0) for (const part of [lengthOf(chunk), chunk]) this.push(part);
      done();
    },
    flush: (done) => done(null, lengthOf(Buffer.alloc(0))),
  });

/** One call to `aenv-volumed`, on a connection of its own (`control/mod.rs`). */
export class Call {
  readonly #socket: Socket;
  readonly #chunks: AsyncIterator<Buffer>;
  #unread: Buffer | undefined;

  constructor(socket: Socket, request: object) {
    // A failure shows at the next read.
    this.#socket = socket.on('error', () => undefined);
    this.#chunks = socket[Symbol.asyncIterator]() as AsyncIterator<Buffer>;
    socket.write(`${JSON.stringify(request)}\n`);
  }

  async answer<T>(schema: z.ZodType<T>): Promise<T> {
    const parts: Buffer[] = [];
    for (let end = -1; end < 0;) {
      const chunk = await this.#next();
      end = chunk.indexOf(NEWLINE);
      parts.push(end < 0 ? chunk : chunk.subarray(0, end));
      if (end >= 0 && end + 1 < chunk.length) this.#unread = chunk.subarray(end + 1);
    }
    const reply = Reply.parse(JSON.parse(Buffer.concat(parts).toString()));
    if ('error' in reply) throw new AenvError(reply.error.kind, reply.error.message);
    return schema.parse(reply.result);
  }

  /** Sends `content` until the answer comes. It is not destroyed, since it may be a request that needs an answer. */
  async upload<T>(content: Readable, schema: z.ZodType<T>): Promise<T> {
    const framed = framer();
    content.pipe(framed).pipe(this.#socket, { end: false });
    const answer = this.answer(schema);
    try {
      return await Promise.race([answer, finished(content, { writable: false }).then(() => answer)]);
    } finally {
      content.unpipe(framed);
    }
  }

  /** The bytes that follow the answer. The call ends with that stream. */
  download(size: number): Readable {
    const next = (): Promise<Buffer> =>
      this.#next().catch((cause: unknown) => {
        throw new AenvError('unavailable', 'The file shrank or could not be read to its end; try again.', { cause });
      });
    async function* chunks(): AsyncGenerator<Buffer> {
      for (let left = size; left > 0;) {
        const chunk = await next();
        left -= chunk.length;
        yield chunk;
      }
    }
    return Readable.from(chunks(), { objectMode: false }).once('close', () => this.close());
  }

  close(): void {
    this.#socket.destroy();
  }

  async #next(): Promise<Buffer> {
    const unread = this.#unread;
    this.#unread = undefined;
    if (unread) return unread;
    const next = await this.#chunks.next().catch((cause: unknown) => Promise.reject(interrupted(cause)));
    if (next.done) throw interrupted();
    return next.value;
  }
}
