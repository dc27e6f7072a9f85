import { request } from 'undici';
import { z } from 'zod';
import { AenvError, type ErrorKind, FinalError } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { messageOf } from '../../util/errors.ts';
import { printable } from '../../util/printable.ts';
import { collect } from '../../util/streams.ts';

const TIMEOUT_MS = 5_000;
const MAX_ANSWER_BYTES = 64 * 1024;
const MAX_REASON_LENGTH = 300;

/** The statuses that the hook's caller gets as they are. Any other 4xx is a 400, and any other failure a 500. */
const KINDS: Partial<Record<number, ErrorKind>> = {
  403: 'forbidden',
  409: 'conflict',
  429: 'exhausted',
  503: 'unavailable',
};

const kindOf = (status: number): ErrorKind => KINDS[status] ?? (status >= 400 && status < 500 ? 'invalid' : 'failed');

/** Posts to the operator's extension. A failure is final, since the hook may have acted. */
export class ExtensionClient {
  readonly #url: string;

  constructor(url: string) {
    this.#url = url.replace(/\/+$/, '');
  }

  /** Returns the answer's text. */
  async post(hook: string, body: object): Promise<string> {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    try {
      const answer = await request(`${this.#url}/sandbox-hook/${hook}`, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify(body),
        // A connection that the extension has just closed would fail a start.
        reset: true,
        signal,
      });
      const text = (await collect(answer.body, MAX_ANSWER_BYTES))?.toString();
      if (text === undefined)
        throw new FinalError('failed', `The ${hook} hook answered over ${MAX_ANSWER_BYTES} bytes.`);
      if (answer.statusCode >= 200 && answer.statusCode < 300) return text;
      const reason = printable(text.trim().slice(0, MAX_REASON_LENGTH));
      throw new FinalError(kindOf(answer.statusCode), `The ${hook} hook answered ${answer.statusCode}: ${reason}`);
    } catch (cause) {
      if (cause instanceof AenvError) throw cause;
      const why = signal.aborted
        ? `did not answer within ${TIMEOUT_MS / 1000} s.`
        : `was not reached: ${messageOf(cause)}`;
      throw new FinalError('failed', `The ${hook} hook ${why}`, { cause });
    }
  }

  /** As `post`, for a hook whose answer counts. An empty one is `{}`. */
  async ask<T>(hook: string, body: object, schema: z.ZodType<T>): Promise<T> {
    const text = await this.post(hook, body);
    try {
      return schema.parse(JSON.parse(text.trim() || '{}'));
    } catch (cause) {
      const why = cause instanceof z.ZodError ? describeIssues(cause) : 'it is not JSON';
      throw new FinalError('failed', `The ${hook} hook's answer cannot be used: ${why}.`, { cause });
    }
  }
}
