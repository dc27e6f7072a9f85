// The public API, as a key sees it. Nothing else in the console holds the key.
import { z } from 'zod';
import { describeIssues } from '../../domain/record.ts';

const Failure = z.object({ message: z.string() });

export class ApiError extends Error {
  /** 0 if no answer came. */
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export const hasStatus = (error: unknown, status: number): boolean =>
  error instanceof ApiError && error.status === status;

/** What is undefined is left out. */
export type Query = Record<string, string | number | boolean | undefined>;

export interface Call {
  method?: 'GET' | 'POST' | 'PATCH' | 'DELETE';
  query?: Query;
  body?: object;
  /** The team that the root key acts for. */
  team?: string;
  signal?: AbortSignal;
}

export interface Page<T> {
  body: T;
  next?: string;
}

/** A path in which each value stays one part. */
export const route = (parts: TemplateStringsArray, ...values: (string | number)[]): string =>
  String.raw(parts, ...values.map((value) => encodeURIComponent(value)));

export function searchOf(query: Query = {}): string {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value === undefined ? [] : [[name, String(value)]]));
  return pairs.length > 0 ? `?${new URLSearchParams(pairs).toString()}` : '';
}

/** Guests answer on this origin too, so no answer may come from a cache, or send the request on to another place. */
export async function send(url: string, init: RequestInit): Promise<Response> {
  const response = await fetch(url, { ...init, cache: 'no-store', redirect: 'error' }).catch((error: unknown) => {
    throw init.signal?.aborted ? error : new ApiError(0, 'The server did not answer. Is it running?');
  });
  if (response.ok) return response;
  const { message = `The server answered with the status ${response.status}.` } =
    Failure.safeParse(await response.json().catch(() => undefined)).data ?? {};
  throw new ApiError(response.status, message);
}

export class Api {
  readonly #key: string;
  readonly #onRefused: () => void;

  constructor(key: string, onRefused: () => void) {
    this.#key = key;
    this.#onRefused = onRefused;
  }

  async fetch(path: string, { method, query, body, team, signal }: Call = {}): Promise<Response> {
    const headers = {
      'x-api-key': this.#key,
      ...(team !== undefined && { 'x-team-id': team }),
      ...(body && { 'content-type': 'application/json' }),
    };
    try {
      return await send(path + searchOf(query), { method, headers, signal, body: body && JSON.stringify(body) });
    } catch (error) {
      if (hasStatus(error, 401)) this.#onRefused();
      throw error;
    }
  }

  async page<T>(path: string, schema: z.ZodType<T>, call?: Call): Promise<Page<T>> {
    const response = await this.fetch(path, call);
    const parsed = schema.safeParse(await response.json().catch(() => undefined));
    if (!parsed.success) {
      const why = describeIssues(parsed.error);
      throw new ApiError(response.status, `The answer is not what this console expects (${why}). Reload the page.`);
    }
    return { body: parsed.data, next: response.headers.get('x-next-token') ?? undefined };
  }

  async json<T>(path: string, schema: z.ZodType<T>, call?: Call): Promise<T> {
    return (await this.page(path, schema, call)).body;
  }
}
