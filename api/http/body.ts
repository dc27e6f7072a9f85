import express, { type ErrorRequestHandler, type RequestHandler } from 'express';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';

const MAX_BODY_BYTES = 1 << 20;
/** For 10,000 references with digests. */
const MAX_IMPORT_BYTES = 4 << 20;
/** Whatever walks a value by recursion would overflow its stack on a deep one. */
const MAX_DEPTH = 32;

const TooLarge = z.object({ type: z.literal('entity.too.large'), limit: z.int() });

const NotJson = z.object({ type: z.literal('entity.parse.failed') });

const isDeeperThan = (depth: number, value: unknown): boolean =>
  typeof value === 'object' &&
  value !== null &&
  (depth === 0 || Object.values(value).some((inner) => isDeeperThan(depth - 1, inner)));

const refuseDeep: RequestHandler = (req, _res, next) => {
  if (isDeeperThan(MAX_DEPTH, req.body)) throw new AenvError('invalid', `body: must nest at most ${MAX_DEPTH} deep`);
  next();
};

const stateLimit: ErrorRequestHandler = (error, _req, _res, next) => {
  const limit = TooLarge.safeParse(error).data?.limit;
  next(limit === undefined ? error : { status: 413, message: `body: must be at most ${limit} bytes` });
};

/** The parser's own message quotes the body, which may hold a secret. */
const hideBody: ErrorRequestHandler = (error, _req, _res, next) => {
  next(NotJson.safeParse(error).success ? new AenvError('invalid', 'body: is not valid JSON') : error);
};

/** Reads JSON whatever its type: a body that went unread would be an option that was ignored. */
export const readBody = (): (RequestHandler | ErrorRequestHandler)[] => [
  express.json({ limit: MAX_IMPORT_BYTES, type: ({ method, url }) => method === 'POST' && url === '/imports' }),
  express.json({ limit: MAX_BODY_BYTES, type: () => true }),
  stateLimit,
  hideBody,
  refuseDeep,
];
