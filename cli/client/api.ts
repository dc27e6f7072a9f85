import type { IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { VERSION, VERSION_HEADER } from '../../config/version.ts';
import { AenvError, isKind } from '../../domain/errors.ts';
import { FALLBACK_HEADER } from '../../domain/template.ts';
import { type Credentials, findCredentials } from './credentials.ts';
import { isBroken, parseAnswer, send } from './http.ts';
import { note } from './output.ts';

const POLL_MS = 250;
/** Long enough for the server to restart. */
const OUTAGE_MS = 60_000;

/** Builds a path, and escapes each value that is put into it. */
export const route = (parts: TemplateStringsArray, ...values: (string | number)[]): string =>
  String.raw(parts, ...values.map(encodeURIComponent));

export async function unlessNotFound<T>(call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (isKind(error, 'not-found')) return undefined;
    throw error;
  }
}

/** Repeats `check` until it says that the wait is over, and sits out a short outage. */
export async function poll(check: () => Promise<boolean>): Promise<void> {
  for (let answeredAt = Date.now(); ; await sleep(POLL_MS)) {
    try {
      if (await check()) return;
      answeredAt = Date.now();
    } catch (error) {
      if (!isKind(error, 'unavailable') || Date.now() - answeredAt > OUTAGE_MS) throw error;
    }
  }
}

/** The server's control plane. */
export class Api {
  readonly url: string;
  readonly #headers: Record<string, string>;
  #hasWarned = false;

  /** With `team`, the root key acts for that team. */
  constructor({ url, apiKey }: Credentials, team?: string) {
    this.url = url;
    this.#headers = {
      'x-api-key': apiKey,
      'content-type': 'application/json',
      ...(team && { 'x-team-id': encodeURIComponent(team) }),
    };
  }

  /** With the server, the key and the team that the environment or `aenv auth` has chosen. */
  static async of(env: NodeJS.ProcessEnv): Promise<Api> {
    return new Api(await findCredentials(env), env.AENV_TEAM);
  }

  async get<T>(path: string, schema: z.ZodType<T>): Promise<T> {
    return parseAnswer(schema, (await this.#call('GET', path)).body);
  }

  async post<T>(path: string, body: object, schema: z.ZodType<T>): Promise<T> {
    return parseAnswer(schema, (await this.#call('POST', path, body)).body);
  }

  /** For calls whose answer says nothing. */
  async send(method: 'POST' | 'PATCH' | 'DELETE', path: string, body?: object): Promise<void> {
    await this.#call(method, path, body);
  }

  /** An answer that is read as a stream. */
  open(path: string, headers: Record<string, string>): Promise<IncomingMessage> {
    return send(new URL(this.url + path), { method: 'GET', headers: { ...this.#headers, ...headers } });
  }

  /** Every page. */
  list<T>(path: string, item: z.ZodType<T>, filters: Record<string, string | undefined> = {}): Promise<T[]> {
    return this.pages(path, z.array(item), filters);
  }

  /** Joins the items that `schema` finds in each page. */
  async pages<T>(path: string, schema: z.ZodType<T[]>, filters: Record<string, string | undefined> = {}): Promise<T[]> {
    const pages: T[][] = [];
    let nextToken: string | undefined;
    do {
      const query = new URLSearchParams();
      for (const [name, value] of Object.entries({ ...filters, nextToken })) if (value) query.set(name, value);
      const page = await this.#call('GET', `${path}?${query.toString()}`);
      pages.push(parseAnswer(schema, page.body));
      nextToken = page.nextToken;
    } while (nextToken);
    return pages.flat();
  }

  readonly #warnOfOtherVersion = ({ headers }: IncomingMessage): void => {
    const version = headers[VERSION_HEADER]?.toString() ?? VERSION;
    if (version === VERSION || this.#hasWarned) return;
    this.#hasWarned = true;
    note(`aenv: warning: this is aenv ${VERSION} and the server is ${version}; install the server's version.`);
  };

  async #call(method: string, path: string, body?: object): Promise<{ body: string; nextToken?: string }> {
    try {
      const response = await send(new URL(this.url + path), {
        method,
        headers: this.#headers,
        body: body && JSON.stringify(body),
        onAnswer: this.#warnOfOtherVersion,
      });
      const fallback = response.headers[FALLBACK_HEADER]?.toString();
      if (fallback) note(`aenv: warning: ${fallback}`);
      return { body: await text(response), nextToken: response.headers['x-next-token']?.toString() };
    } catch (error) {
      if (isBroken(error)) throw new AenvError('unavailable', `The connection to ${this.url} broke; try again.`);
      if (!isKind(error, 'unauthenticated')) throw error;
      const remedy = 'run `aenv auth` with the key that `aenv env` prints on the server';
      throw new AenvError('unauthenticated', `${this.url} refused the API key; ${remedy}.`);
    }
  }
}
