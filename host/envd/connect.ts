// Serves a service with Connect's library, in JSON or binary protobuf. Its adapter for Node is not used: that holds back
// an error until the request has ended, and takes output for delivered while it is still in this process.
import type { DescMethod, DescService } from '@bufbuild/protobuf';
import {
  Code,
  ConnectError,
  type ContextValues,
  createConnectRouter,
  createContextKey,
  createContextValues,
  type HandlerContext,
  type Interceptor,
  type ServiceImpl,
} from '@connectrpc/connect';
import type { UniversalHandler } from '@connectrpc/connect/protocol';
import { codeFromString, endStreamFlag } from '@connectrpc/connect/protocol-connect';
import { compressionGzip } from '@connectrpc/connect-node';
import { z } from 'zod';
import { sendJson } from '../../util/http.ts';
import { authenticate, rpcUser } from './auth.ts';
import { deadlineExceeded, EnvdError, STOPPED } from './errors.ts';
import {
  bodyOf,
  type EnvdSandbox,
  type Exchange,
  MAX_MESSAGE_BYTES,
  messageTooLarge,
  parse,
  type Route,
  write,
} from './exchange.ts';

const LONGEST_TIMER_MS = 2 ** 31 - 1;
const DEFAULT_KEEPALIVE_SECONDS = 90;

const Digits = z
  .string()
  .regex(/^\d{1,15}$/, 'expected a whole number')
  .transform(Number);
const Timing = z.object({ 'connect-timeout-ms': Digits.optional(), 'keepalive-ping-interval': Digits.optional() });

/** What a method knows of its call. */
export interface Rpc {
  sandbox: EnvdSandbox;
  user: string;
  /** Aborts when the client or the sandbox has gone, and when the call ends or fails, with that as its reason. */
  signal: AbortSignal;
  /** The client's deadline, at which `signal` aborts too. */
  timeoutMs: number | undefined;
  keepaliveMs: number;
}

interface Call {
  exchange: Exchange;
  signal?: AbortSignal;
  /** Only once the request has been let in. */
  rpc?: Rpc;
}
const CALL = createContextKey<Call | undefined>(undefined);

function callOf(values: ContextValues): Call {
  const call = values.get(CALL);
  if (!call) throw new Error('an RPC came without its exchange');
  return call;
}

export function rpcOf({ values }: HandlerContext): Rpc {
  const { rpc } = callOf(values);
  if (!rpc) throw new Error('an RPC began before it was let in');
  return rpc;
}

/**
 * Our code throws no ConnectError, so one is the library's refusal of a request. It calls a malformed message
 * `internal`, and a long one `resource_exhausted`, which clients report as a rate limit.
 */
function failureOf(error: unknown, { req, explain }: Exchange): EnvdError {
  if (!(error instanceof ConnectError)) return explain(error);
  if (error.cause instanceof EnvdError) return error.cause;
  if (error.code === Code.DeadlineExceeded) return deadlineExceeded();
  if (error.code === Code.ResourceExhausted) return messageTooLarge();
  const format = /json/i.test(req.headers['content-type'] ?? '') ? 'JSON' : 'protobuf';
  return new EnvdError('invalid_argument', `The request is not valid ${format} for this method: ${error.rawMessage}.`);
}

function toConnectError(error: unknown, exchange: Exchange): ConnectError {
  const failure = failureOf(error, exchange);
  return new ConnectError(failure.message, codeFromString(failure.code), undefined, undefined, failure);
}

/** Runs before any of the body is read. */
function admit({ values, signal }: HandlerContext): void {
  const call = callOf(values);
  const { exchange } = call;
  call.signal = signal;
  try {
    authenticate(exchange);
    const timing = parse(Timing, exchange.req.headers);
    const keepaliveMs = (timing['keepalive-ping-interval'] || DEFAULT_KEEPALIVE_SECONDS) * 1000;
    call.rpc = {
      sandbox: exchange.sandbox,
      user: rpcUser(exchange),
      signal,
      timeoutMs: timing['connect-timeout-ms'] || undefined,
      keepaliveMs: Math.min(keepaliveMs, LONGEST_TIMER_MS),
    };
  } catch (error) {
    throw toConnectError(error, exchange);
  }
}

/** Puts a stream's failure in its last frame. Left alone, the library would say only "internal error". */
const streamFailures: Interceptor = (next) => async (request) => {
  if (!request.stream) return next(request);
  const fail = (error: unknown): never => {
    throw toConnectError(error, callOf(request.contextValues).exchange);
  };
  async function* explained<T>(messages: AsyncIterable<T>): AsyncGenerator<T> {
    try {
      yield* messages;
    } catch (error) {
      fail(error);
    }
  }
  const response = await next(request).catch(fail);
  return response.stream ? { ...response, message: explained(response.message) } : response;
};

/** Passes `messages` on, with a `keepalive` in each silence. None comes before the first message. */
export async function* withKeepalives<T>(messages: AsyncGenerator<T>, keepalive: T, rpc: Rpc): AsyncGenerator<T> {
  let wake: ((silence: undefined) => void) | undefined;
  const timer = setInterval(() => wake?.(undefined), rpc.keepaliveMs);
  try {
    let result: IteratorResult<T> | undefined = await messages.next();
    while (!result.done) {
      yield result.value;
      timer.refresh();
      const next = messages.next();
      const nextOrSilence = (): Promise<IteratorResult<T> | undefined> =>
        new Promise((resolve, reject) => {
          wake = resolve;
          next.then(resolve, reject);
        });
      while (!(result = await nextOrSilence())) yield keepalive;
    }
  } finally {
    clearInterval(timer);
    await messages.return(undefined);
  }
}

/** The library gets only these, because `bodyOf` has undone any Content-Encoding. */
function headersOf({ req: { headers } }: Exchange): Headers {
  const chosen = new Headers({ 'content-type': headers['content-type'] ?? '' });
  const encoding = headers['connect-content-encoding'];
  if (encoding) chosen.set('connect-content-encoding', String(encoding));
  // To E2B's clients 0 means no deadline.
  const timeoutMs = Number(headers['connect-timeout-ms']);
  if (timeoutMs > 0 && timeoutMs <= LONGEST_TIMER_MS) chosen.set('connect-timeout-ms', String(timeoutMs));
  return chosen;
}

/** A frame is asked for only once the kernel has the one before, which tells the agent that it was delivered. */
async function sendFrames(exchange: Exchange, frames: AsyncIterable<Uint8Array>): Promise<void> {
  const { res, signal } = exchange;
  for await (const frame of frames) {
    if (frame[0] === endStreamFlag) res.end(frame);
    // After a pause, what is left queues behind a slow reader.
    else if (signal.reason === STOPPED) res.write(frame);
    else {
      await write(exchange, frame).catch((error: unknown) => {
        if (error !== STOPPED) throw error;
      });
    }
  }
}

async function serve(handler: UniversalHandler, exchange: Exchange): Promise<void> {
  const { req, res, url, signal } = exchange;
  const isUnary = handler.method.methodKind === 'unary';
  if (!handler.supportedContentType(req.headers['content-type'] ?? '')) {
    authenticate(exchange);
    const types = isUnary
      ? 'application/json or application/proto'
      : 'application/connect+json or application/connect+proto';
    throw new EnvdError('unimplemented', `This method takes only Content-Type ${types}.`, { status: 415 });
  }

  const call: Call = { exchange };
  const { status, header, body } = await handler({
    httpVersion: req.httpVersion,
    method: 'POST',
    url: url.href,
    header: headersOf(exchange),
    body: bodyOf(exchange),
    signal,
    contextValues: createContextValues().set(CALL, call),
  });
  if (status !== 200 || !header || !body) throw failureOf(call.signal?.reason, exchange);
  res.setHeaders(header);
  if (isUnary) for await (const message of body) res.end(message);
  else await sendFrames(exchange, body);
}

function fail({ res }: Exchange, { status, code, message }: EnvdError): void {
  if (res.headersSent) res.destroy();
  else sendJson(res, status, { code, message });
}

/** The answers of the methods in `outputs` are a command's output. */
export function serviceRoutes<T extends DescService>(
  service: T,
  methods: ServiceImpl<T>,
  outputs: DescMethod[] = [],
): [string, Route][] {
  const router = createConnectRouter({
    grpc: false,
    grpcWeb: false,
    requestGate: admit,
    interceptors: [streamFailures],
    readMaxBytes: MAX_MESSAGE_BYTES,
    acceptCompression: [compressionGzip],
    // Compressing would put a thread's turn between the agent's frame and the socket.
    compressMinBytes: Infinity,
    // Plain HTTP clients find `exitCode: 0` and `events: []`.
    jsonOptions: { alwaysEmitImplicit: true },
  });
  return router
    .service(service, methods)
    .handlers.map((handler) => [
      `POST ${handler.requestPath}`,
      { serve: (exchange) => serve(handler, exchange), fail, relaysOutput: outputs.includes(handler.method) },
    ]);
}
