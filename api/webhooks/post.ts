// One request to a receiver that nobody has vouched for.
import type { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { request as http, type IncomingMessage } from 'node:http';
import { request as https } from 'node:https';
import { isIP, type LookupFunction } from 'node:net';
import type { Attempt } from '../../domain/webhooks.ts';
import { type AddressPolicy, hostOf } from './addresses.ts';

/** Of the body, and of the headers. Each attempt's go into the database, which all teams share. */
const MAX_RESPONSE_BYTES = 1 << 10;

export const CLOSED_ADDRESS =
  "is a private address or one of the platform's own; the operator can allow it with AENV_WEBHOOK_ALLOWED_RANGES";

export type Outcome = Pick<
  Attempt,
  'responseHttpStatusCode' | 'responseHeaders' | 'responseBody' | 'errorClass' | 'errorMessage'
>;

export interface PostOptions {
  headers: Record<string, string>;
  body: string;
  /** For all of it, from the look-up to the answer's body. */
  timeoutMs: number;
  /** So that no receiver holds up the server's stop. */
  signal?: AbortSignal;
  policy: AddressPolicy;
  /** Unlike the system's, it takes none of the threads that the server's own look-ups and files wait for. */
  resolver: Resolver;
}

async function addressesOf(host: string, resolver: Resolver): Promise<string[]> {
  if (isIP(host)) return [host];
  if (/(^|\.)localhost\.?$/.test(host)) return ['127.0.0.1', '::1'];
  const answers = await Promise.allSettled([resolver.resolve4(host), resolver.resolve6(host)]);
  return answers.flatMap((answer) => (answer.status === 'fulfilled' ? answer.value : []));
}

/** The status has settled the outcome, so a body that breaks off or never ends is only cut. */
async function beginningOf(response: IncomingMessage): Promise<string> {
  let bytes = Buffer.alloc(0);
  const read = async (): Promise<void> => {
    for await (const chunk of response as AsyncIterable<Buffer>) {
      bytes = Buffer.concat([bytes, chunk]);
      if (bytes.length >= MAX_RESPONSE_BYTES) return;
    }
  };
  await read().catch(() => undefined);
  return bytes.toString('utf8', 0, MAX_RESPONSE_BYTES);
}

function firstHeadersOf({ headers }: IncomingMessage): string {
  let length = 0;
  const fitting = Object.entries(headers).filter(
    (pair) => (length += JSON.stringify(pair).length) <= MAX_RESPONSE_BYTES,
  );
  return JSON.stringify(Object.fromEntries(fitting));
}

/** It follows no redirect. What the receiver or the network does wrong is an outcome, whose message has no URL. */
export async function post(url: URL, options: PostOptions): Promise<Outcome> {
  const { headers, body, timeoutMs, policy, resolver } = options;
  const deadline = AbortSignal.timeout(timeoutMs);
  const signal = AbortSignal.any([deadline, ...(options.signal ? [options.signal] : [])]);
  const interruption = (): Outcome =>
    deadline.aborted
      ? { errorClass: 'timeout', errorMessage: `No answer came in ${timeoutMs / 1000} s.` }
      : { errorClass: 'canceled', errorMessage: 'The attempt was interrupted, as when the server stops.' };
  const found = await new Promise<string[]>((resolve) => {
    signal.addEventListener('abort', () => resolve([]));
    void addressesOf(hostOf(url), resolver).then(resolve);
  });
  if (signal.aborted) return interruption();
  if (found.length === 0) return { errorClass: 'dns_error', errorMessage: "DNS has no address for the URL's host." };
  const permitted = (await policy.permitted(found)).map((address) => ({ address, family: isIP(address) }));
  if (permitted.length === 0) return { errorClass: 'request_error', errorMessage: `The URL's host ${CLOSED_ADDRESS}.` };

  // The socket gets the addresses that were checked, since DNS could give others a second time.
  const lookup: LookupFunction = (_host, _options, callback) => setImmediate(callback, null, permitted);
  const settings = { method: 'POST', headers, signal, lookup, autoSelectFamily: true, agent: false };
  const request = (url.protocol === 'https:' ? https : http)(url, settings).on('error', () => undefined);
  try {
    // A receiver that switches protocols gets its connection closed, with no other event.
    const closed = once(request, 'close').then(() => Promise.reject(new Error('closed')));
    const [response] = (await Promise.race([once(request.end(body), 'response'), closed])) as [IncomingMessage];
    const status = response.statusCode ?? 0;
    const answer = {
      responseHttpStatusCode: status,
      responseHeaders: firstHeadersOf(response),
      responseBody: await beginningOf(response),
    };
    if (status >= 200 && status < 300) return answer;
    return { ...answer, errorClass: 'http_error', errorMessage: `The receiver answered ${status}.` };
  } catch (error) {
    if (signal.aborted) return interruption();
    const { code = 'no answer' } = error as NodeJS.ErrnoException;
    return { errorClass: 'transport_error', errorMessage: `The connection failed (${code}).` };
  } finally {
    request.destroy();
  }
}
