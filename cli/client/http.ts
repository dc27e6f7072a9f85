// Node's own client, because `fetch` loads slowly and ends a call that is silent for five minutes.
import type { ClientRequest, IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { z } from 'zod';
import { AenvError, type ErrorKind } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { hasCode, messageOf } from '../../util/errors.ts';

const CONNECT_TIMEOUT_MS = 15_000;

const KINDS: Partial<Record<number, ErrorKind>> = {
  400: 'invalid',
  401: 'unauthenticated',
  403: 'forbidden',
  404: 'not-found',
  409: 'conflict',
  429: 'exhausted',
  501: 'unsupported',
  502: 'unavailable',
  503: 'unavailable',
  504: 'unavailable',
};

const ErrorBody = z.object({ message: z.string() });

export interface HttpRequest {
  method: string;
  headers?: Record<string, string>;
  body?: Buffer | string | AsyncIterable<Buffer>;
  signal?: AbortSignal;
  /** Hears of a refusal too. */
  onAnswer?: (response: IncomingMessage) => void;
}

export const isBroken = (error: unknown): boolean =>
  hasCode(error, 'ECONNRESET', 'EPIPE', 'ERR_STREAM_PREMATURE_CLOSE');

function remedyFor(reason: string, protocol: string): string {
  if (reason === 'ERR_TLS_CERT_ALTNAME_INVALID') return 'use a name that its certificate has';
  if (reason === 'CERT_HAS_EXPIRED') return 'renew its certificate';
  if (/CERT|SIGNATURE/.test(reason)) return "name its certificate's authority in NODE_EXTRA_CA_CERTS";
  if (reason === 'EPROTO') return 'if it has no TLS, its URL starts with http://';
  const check = 'check that the server is running, or choose another with `aenv auth`';
  return reason === 'ECONNRESET' && protocol === 'http:' ? `if it has TLS, use https://, or else ${check}` : check;
}

function unreachable({ origin, protocol }: URL, cause: Error): AenvError {
  const reason = 'code' in cause ? String(cause.code) : cause.message;
  const remedy = remedyFor(reason, protocol);
  return new AenvError('unavailable', `${origin} does not answer (${reason}); ${remedy}.`, { cause });
}

function limitConnecting(request: ClientRequest): void {
  request.once('socket', (socket) => {
    if (!socket.connecting) return;
    const timer = setTimeout(() => request.destroy(new Error('timed out')), CONNECT_TIMEOUT_MS).unref();
    socket.once('connect', () => clearTimeout(timer));
  });
}

export function parseAnswer<T>(schema: z.ZodType<T>, json: string): T {
  try {
    return schema.parse(JSON.parse(json));
  } catch (error) {
    const fault = error instanceof z.ZodError ? describeIssues(error) : 'not JSON';
    throw new AenvError('failed', `The server's answer is unexpected (${fault}); check its URL and its version.`);
  }
}

async function failureOf(url: URL, response: IncomingMessage): Promise<AenvError> {
  const status = response.statusCode ?? 0;
  const message = await text(response)
    .then((body) => parseAnswer(ErrorBody, body).message)
    .catch(() => `${url.origin} answered ${status}; check that this is the URL of an aenv server.`);
  return new AenvError(KINDS[status] ?? 'failed', message);
}

/** Resolves when a successful answer begins, which may be before the body has been sent. */
export async function send(
  url: URL,
  { method, headers, body, signal, onAnswer }: HttpRequest,
): Promise<IncomingMessage> {
  const { request: open } = await (url.protocol === 'https:' ? import('node:https') : import('node:http'));
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    const request = open(url, { method, headers, signal }, resolve).on('error', (cause) =>
      reject(unreachable(url, cause)),
    );
    request.setNoDelay(true);
    limitConnecting(request);
    if (body === undefined || typeof body === 'string' || Buffer.isBuffer(body)) return void request.end(body);
    async function* reporting(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
      try {
        yield* chunks;
      } catch (error) {
        // First, or the failure would read as the server's.
        reject(error instanceof Error ? error : new Error(messageOf(error)));
        throw error;
      }
    }
    pipeline(reporting(body), request).catch(() => undefined);
  });
  onAnswer?.(response);
  if ((response.statusCode ?? 0) < 300) return response;
  const failure = await failureOf(url, response);
  response.destroy();
  throw failure;
}
