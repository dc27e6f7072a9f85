import { addAbortListener } from 'node:events';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { PassThrough, type Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import type { z } from 'zod';
import { collect } from '../../util/streams.ts';
import type { AgentClient } from '../agent/client.ts';
import { abortReason } from '../agent/errors.ts';
import type { StepCalls } from '../timeline/steps.ts';
import { EnvdError } from './errors.ts';

export interface EnvdSandbox {
  id: string;
  agent: AgentClient;
  accessToken: string;
  /** The image's and the sandbox's variables, merged. */
  env: Record<string, string>;
  /** For requests that name none. */
  user: string;
  /** For commands that name none. @default the user's home */
  workdir?: string;
  /** Aborts when the sandbox pauses or dies, once `/health` answers 502. */
  gone: AbortSignal;
  /** Absent if its steps are not recorded. */
  steps?: StepCalls;
  checkpoints?: boolean;
  recordOutput?: boolean;
}

/** One request to one sandbox. */
export interface Exchange {
  req: IncomingMessage;
  res: ServerResponse;
  url: URL;
  sandbox: EnvdSandbox;
  /** Aborts when the client or the sandbox has gone. */
  signal: AbortSignal;
  /** What to tell the client of an error. A fault of our own is logged. */
  explain: (error: unknown) => EnvdError;
}

export interface Route {
  /** Checks the request's token before anything else. */
  serve(exchange: Exchange): Promise<void>;
  /** Answers a failure, at whatever point it came. */
  fail(exchange: Exchange, error: EnvdError): void;
  /** Its answer is a command's output. */
  relaysOutput?: boolean;
}

/** A message is held in memory. Input for a process is the only large one. */
export const MAX_MESSAGE_BYTES = 32 << 20;

export const messageTooLarge = (): EnvdError =>
  new EnvdError('invalid_argument', `A message may have at most ${MAX_MESSAGE_BYTES >> 20} MiB; send it in parts.`);

/** The decoded body. Abandoning it leaves the connection fit to carry the answer. */
export async function* bodyOf({ req, signal }: Exchange): AsyncGenerator<Buffer> {
  const encoding = req.headers['content-encoding']?.toLowerCase() ?? 'identity';
  if (encoding !== 'identity' && encoding !== 'gzip') {
    throw new EnvdError('invalid_argument', `Content-Encoding '${encoding}' is not supported; use gzip or none.`);
  }
  const body: Readable = req.pipe(encoding === 'gzip' ? createGunzip({ chunkSize: 64 << 10 }) : new PassThrough());
  const listener = addAbortListener(signal, () => body.destroy());
  try {
    for await (const chunk of body) yield chunk as Buffer;
  } catch (cause) {
    signal.throwIfAborted();
    throw new EnvdError('invalid_argument', 'The body is not valid gzip.', { cause });
  } finally {
    listener[Symbol.dispose]();
  }
}

export function parse<T>(schema: z.ZodType<T>, value: unknown): T {
  const parsed = schema.safeParse(value);
  if (parsed.success) return parsed.data;
  const [issue] = parsed.error.issues;
  const field = issue?.path.length ? `'${issue.path.join('.')}'` : 'request';
  throw new EnvdError('invalid_argument', `Invalid ${field}: ${issue?.message ?? 'unreadable'}.`);
}

function parseJson<T>(schema: z.ZodType<T>, bytes: Buffer): T {
  let value: unknown;
  try {
    value = JSON.parse(bytes.toString() || '{}');
  } catch (cause) {
    throw new EnvdError('invalid_argument', 'The request is not valid JSON.', { cause });
  }
  return parse(schema, value);
}

export async function readJson<T>(exchange: Exchange, schema: z.ZodType<T>): Promise<T> {
  const bytes = await collect(bodyOf(exchange), MAX_MESSAGE_BYTES);
  if (!bytes) throw messageTooLarge();
  return parseJson(schema, bytes);
}

/** Resolves once the kernel has taken the bytes, so a client that does not read holds up its own stream only. */
export function write({ res, signal }: Exchange, bytes: Uint8Array): Promise<void> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const listener = addAbortListener(signal, () => {
      reject(abortReason(signal));
    });
    res.write(bytes, (error) => {
      listener[Symbol.dispose]();
      if (error) reject(new EnvdError('canceled', 'The client has gone.', { cause: error }));
      else resolve();
    });
  });
}
