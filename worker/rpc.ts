import { PassThrough, type Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import express, { type ErrorRequestHandler, type Express, type Request, type Response } from 'express';
import type { Logger } from 'pino';
import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import {
  HOST_RPC,
  MAX_REQUEST_BYTES,
  REQUEST_HEADER,
  RPC_PATH,
  type RpcFailure,
  type RpcMethod,
  type RpcRequest,
  type RpcResponse,
} from '../fleet/rpc.ts';
import { messageOf } from '../util/errors.ts';

export interface RpcCall {
  /** A signal that aborts when the call ends, as when the caller hangs up. */
  whileOpen(): AbortSignal;
  /** For a method that `staysOpen`: the response goes out at once, and the call ends when `work` has. */
  keepOpen(work: Promise<unknown>): void;
  /** The bytes of a `Channel.upload`. They end in an error if the caller hangs up. */
  receive(): Readable;
  /** Responds to a `Channel.download`. If `content` fails, the response breaks off short of `size`. */
  send(size: number, content: Readable): Promise<void>;
}

export type RpcHandlers = {
  [M in RpcMethod]: (request: RpcRequest<M>, call: RpcCall) => RpcResponse<M> | Promise<RpcResponse<M>>;
};

const isMethod = (name: string): name is RpcMethod => Object.hasOwn(HOST_RPC, name);

function parseRequest<M extends RpcMethod>(method: M, body: unknown): RpcRequest<M> {
  const { data, error } = HOST_RPC[method].request.safeParse(body);
  if (error) throw new AenvError('invalid', `The request to ${method} is malformed: ${z.prettifyError(error)}`);
  return data as RpcRequest<M>;
}

function whileOpen(res: Response): AbortSignal {
  if (res.closed) return AbortSignal.abort();
  const closed = new AbortController();
  res.once('close', () => closed.abort());
  return closed.signal;
}

function requestOf(req: Request): unknown {
  const encoded = req.get(REQUEST_HEADER);
  return encoded === undefined ? req.body : JSON.parse(Buffer.from(encoded, 'base64').toString());
}

/** Not the request itself, since a handler that destroyed that could no longer say why. */
function receive(req: Request, res: Response): Readable {
  const content = new PassThrough().on('error', () => undefined);
  const end = (): void => {
    req.unpipe(content).resume();
    content.destroy(new AenvError('invalid', 'The upload broke off.'));
  };
  if (res.closed) end();
  else req.pipe(content);
  res.once('close', end);
  return content;
}

/** Serves the contract of `fleet/rpc.ts`. */
export function rpcServer(handlers: RpcHandlers, logger: Logger): Express {
  const handle = async <M extends RpcMethod>(method: M, body: unknown, call: RpcCall): Promise<RpcResponse<M>> =>
    handlers[method](parseRequest(method, body), call);

  const onError: ErrorRequestHandler = (error, req, res, _next) => {
    const isUsers =
      error instanceof AenvError && ['not-found', 'invalid', 'conflict', 'exhausted'].includes(error.kind);
    logger[isUsers ? 'debug' : 'warn']({ err: error, path: req.path }, 'an RPC failed');
    if (res.headersSent) return void res.end();
    const failure: RpcFailure = {
      message: messageOf(error),
      kind: error instanceof AenvError ? error.kind : undefined,
    };
    res.status(500).json(failure);
  };

  return express()
    .disable('etag')
    .post(`${RPC_PATH}:method`, express.json({ limit: MAX_REQUEST_BYTES }), async (req, res) => {
      const { method } = req.params;
      if (!isMethod(method)) throw new AenvError('unsupported', `This host has no method ${method}; upgrade it.`);
      let held: Promise<unknown> | undefined;
      const call: RpcCall = {
        whileOpen: () => whileOpen(res),
        keepOpen: (work) => void (held = work),
        receive: () => receive(req, res),
        send: (size, content) =>
          pipeline(content, res.writeHead(200, { 'content-length': size })).catch(() => undefined),
      };
      const line = `${JSON.stringify(await handle(method, requestOf(req), call))}\n`;
      if (res.headersSent) return;
      if (!held) return void res.end(line);
      res.write(line);
      await held;
      res.end();
    })
    .use(onError);
}
