import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { z } from 'zod';
import { AenvError, ERROR_KINDS } from '../../domain/errors.ts';

const Reply = z.union([
  z.object({ id: z.int(), error: z.object({ kind: z.enum(ERROR_KINDS), message: z.string() }) }),
  z.object({ id: z.int(), result: z.unknown() }),
]);

export interface ControlRequest {
  op: string;
  [field: string]: unknown;
}

/** The connection ended first, so the request may or may not have been carried out. */
export class ConnectionLost extends Error {
  override readonly name = 'ConnectionLost';
}

/** One connection to the block daemon's serving process. It keeps this process alive only while a request is open. */
export class ControlConnection {
  readonly #socket: Socket;
  readonly #waiting = new Map<number, PromiseWithResolvers<unknown>>();
  #lastId = 0;

  constructor(socket: Socket) {
    this.#socket = socket.unref();
    createInterface({ input: socket })
      .on('line', (line) => this.#receive(line))
      .on('error', () => this.close());
    socket.on('error', () => this.close()).on('close', () => this.close());
  }

  get isOpen(): boolean {
    return !this.#socket.destroyed;
  }

  request(request: ControlRequest): Promise<unknown> {
    if (!this.isOpen) return Promise.reject(new ConnectionLost());
    const id = ++this.#lastId;
    const reply = Promise.withResolvers<unknown>();
    this.#waiting.set(id, reply);
    this.#socket.ref().write(`${JSON.stringify({ id, ...request })}\n`);
    return reply.promise;
  }

  close(): void {
    this.#socket.destroy();
    for (const reply of this.#waiting.values()) reply.reject(new ConnectionLost());
    this.#waiting.clear();
  }

  #receive(line: string): void {
    let reply: z.infer<typeof Reply>;
    try {
      reply = Reply.parse(JSON.parse(line));
    } catch {
      // The daemon died in the middle of a line.
      return this.close();
    }
    const waiting = this.#waiting.get(reply.id);
    this.#waiting.delete(reply.id);
    if (this.#waiting.size === 0) this.#socket.unref();
    if ('error' in reply) waiting?.reject(new AenvError(reply.error.kind, asSentence(reply.error.message)));
    else waiting?.resolve(reply.result);
  }
}

const asSentence = (message: string): string => `${message.replace(/^[a-z]+ /, (word) => capitalise(word))}.`;

const capitalise = (word: string): string => word.charAt(0).toUpperCase() + word.slice(1);
