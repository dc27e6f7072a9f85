// Commands and files of one sandbox, by E2B's in-sandbox protocol.
import type { IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import { ENVD_PORT } from '../../domain/guest.ts';
import { type Api, route } from './api.ts';
import { type HttpRequest, isBroken, parseAnswer, send } from './http.ts';
import { sandboxId } from './ids.ts';

const HEADER_BYTES = 5;
const END_FLAG = 2;

const End = z.object({ error: z.object({ code: z.string(), message: z.string() }).optional() });

export const Connection = z.object({ sandboxID: z.string(), envdAccessToken: z.string().nullish() });
export type Connection = z.infer<typeof Connection>;

function envelope(message: object): Buffer {
  const json = Buffer.from(JSON.stringify(message));
  const header = Buffer.alloc(HEADER_BYTES);
  header.writeUInt32BE(json.length, 1);
  return Buffer.concat([header, json]);
}

export class Guest {
  readonly id: string;
  readonly #url: string;
  readonly #headers: Record<string, string>;
  readonly #user: string | undefined;

  /** Without a `user`, calls are made as the template's. */
  constructor(url: string, { sandboxID, envdAccessToken }: Connection, user?: string) {
    this.id = sandboxID;
    this.#url = url;
    this.#user = user;
    this.#headers = {
      'e2b-sandbox-id': sandboxID,
      'e2b-sandbox-port': String(ENVD_PORT),
      'keepalive-ping-interval': '50',
      ...(envdAccessToken && { 'x-access-token': envdAccessToken }),
      ...(user && { authorization: `Basic ${Buffer.from(`${user}:`).toString('base64')}` }),
    };
  }

  /** Resumes a paused sandbox, and leaves the deadline of a running one alone. */
  static async open(api: Api, prefix: string, user?: string): Promise<Guest> {
    const id = await sandboxId(api, prefix);
    const found = await api.get(route`/sandboxes/${id}`, Connection.extend({ state: z.string() }));
    const running =
      found.state === 'paused' ? await api.post(route`/v2/sandboxes/${id}/connect`, {}, Connection) : found;
    return new Guest(api.url, running, user);
  }

  async call<T>(method: string, request: object, schema: z.ZodType<T>): Promise<T> {
    const response = await this.#send(`/${method}`, 'application/json', {
      method: 'POST',
      body: JSON.stringify(request),
    });
    return parseAnswer(schema, await text(this.#body(response)));
  }

  /** A call whose answer is a stream. */
  async *stream<T>(method: string, request: object, schema: z.ZodType<T>): AsyncGenerator<T> {
    const response = await this.#send(`/${method}`, 'application/connect+json', {
      method: 'POST',
      body: envelope(request),
    });
    let bytes = Buffer.alloc(0);
    for await (const chunk of this.#body(response)) {
      bytes = Buffer.concat([bytes, chunk]);
      while (bytes.length >= HEADER_BYTES && bytes.length >= HEADER_BYTES + bytes.readUInt32BE(1)) {
        const [flags, end] = [bytes.readUInt8(), HEADER_BYTES + bytes.readUInt32BE(1)];
        const json = bytes.toString('utf8', HEADER_BYTES, end);
        bytes = bytes.subarray(end);
        if (flags !== END_FLAG) {
          yield parseAnswer(schema, json);
          continue;
        }
        const { error } = parseAnswer(End, json);
        if (!error) return;
        throw error.code === 'unavailable' ? this.#lost() : new AenvError('failed', error.message);
      }
    }
    throw this.#lost();
  }

  async read(path: string): Promise<AsyncIterable<Buffer>> {
    const file = route`/files?path=${path}&username=${this.#user ?? ''}`;
    return this.#body(await this.#send(file, 'application/octet-stream', { method: 'GET' }));
  }

  /** A tar of a file, under its name, or of a folder, as `.`. */
  async pack(path: string): Promise<AsyncIterable<Buffer>> {
    return this.#body(await this.#send(this.#archiveRoute(path), 'application/x-tar', { method: 'GET' }));
  }

  /** Extracts a tar into a folder, which is made if it is missing. */
  async unpack(folder: string, tar: AsyncIterable<Buffer>): Promise<void> {
    (await this.#send(this.#archiveRoute(folder), 'application/x-tar', { method: 'POST', body: tar })).resume();
  }

  #archiveRoute(path: string): string {
    return route`/files/archive?path=${path}&username=${this.#user ?? ''}`;
  }

  #lost(): AenvError {
    const remedy = `\`aenv history ${this.id}\` says whether it paused or ended`;
    return new AenvError('unavailable', `The connection to sandbox ${this.id} is lost; ${remedy}.`);
  }

  async *#body(response: IncomingMessage): AsyncGenerator<Buffer> {
    try {
      yield* response as AsyncIterable<Buffer>;
    } catch (error) {
      throw isBroken(error) ? this.#lost() : error;
    }
  }

  async #send(path: string, type: string, request: HttpRequest): Promise<IncomingMessage> {
    try {
      return await send(new URL(this.#url + path), { ...request, headers: { ...this.#headers, 'content-type': type } });
    } catch (error) {
      throw isKind(error, 'unavailable') ? this.#lost() : error;
    }
  }
}
