import express, { type ErrorRequestHandler, type Express, type RequestHandler } from 'express';
import { VERSION, VERSION_HEADER } from '../../config/version.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Caller } from '../../domain/teams.ts';
import { serveConsole } from '../console/index.ts';
import { allRoutes } from '../routes/index.ts';
import { isLackOfRoom } from '../sandboxes/lack-of-room.ts';
import type { Services } from '../services.ts';
import { requireVolumeToken } from '../volumes/tokens.ts';
import { requireKey, requirePermission, scopedCaller } from './access.ts';
import { readBody } from './body.ts';
import { sendError, sendVolumeError } from './errors.ts';
import { observeCalls } from './metrics.ts';
import { type Handlers, type Route, routerOf } from './route.ts';

const tellVersion: RequestHandler = (_req, res, next) => {
  res.set(VERSION_HEADER, VERSION);
  next();
};

/** The control plane. */
export function createApp(services: Services): Express {
  const { audit, logger } = services;
  const routes = allRoutes(services);
  const onError: ErrorRequestHandler = (error, _req, res, _next) => {
    if (res.locals.unsafeToRetry && !isLackOfRoom(error) && !res.headersSent) res.set('Should-Retry', 'false');
    sendError(res, error, logger);
  };
  const handlerOf =
    (declared: Route): RequestHandler =>
    (req, res) => {
      const caller = res.locals.caller as Caller;
      if (declared.open) return declared.serve(req, res, () => Promise.resolve(caller));
      requirePermission(services, declared, caller);
      const scope = (): Promise<Caller> => scopedCaller(services, declared, caller, req);
      return declared.serve(req, res, scope, (...call) => audit.around(declared, ...call));
    };
  const onVolumeError: ErrorRequestHandler = (error, _req, res, _next) => sendVolumeError(res, error, logger);
  const withVolumeToken = (declared: Route): Handlers => [
    requireVolumeToken(services),
    ...(declared.body ? readBody() : []),
    handlerOf(declared),
  ];
  const plain = (declared: Route): Handlers => [handlerOf(declared)];
  const {
    open = [],
    token = [],
    key = [],
  } = Object.groupBy(routes, (declared) => (declared.open ? 'open' : declared.volumeToken ? 'token' : 'key'));
  return express()
    .disable('x-powered-by')
    .disable('etag')
    .use(observeCalls(services))
    .use(serveConsole(services))
    .use(routerOf(open, plain))
    .use(routerOf(token, withVolumeToken).use(onVolumeError))
    .use(requireKey(services))
    .use(tellVersion)
    .use(readBody())
    .use(routerOf(key, plain))
    .use((req) => {
      throw new AenvError('not-found', `There is no route ${req.method} ${req.path}.`);
    })
    .use(onError);
}
