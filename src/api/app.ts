import express, { type ErrorRequestHandler, type Express, type RequestHandler } from 'express';
import { AenvError } from '../domain/errors.ts';
import { secretsMatch } from '../domain/secrets.ts';
import { sendError } from './errors.ts';
import { createRoutes } from './routes/create.ts';
import { lifecycleRoutes } from './routes/lifecycle.ts';
import { networkRoutes } from './routes/network.ts';
import { nodeRoutes } from './routes/nodes.ts';
import { queryRoutes } from './routes/queries.ts';
import { snapshotRoutes } from './routes/snapshots.ts';
import { unsupportedRoutes } from './routes/unsupported.ts';
import type { Services } from './services.ts';
import { buildRoutes } from './templates/build-routes.ts';
import { templateRoutes } from './templates/routes.ts';
import { uploadRoutes } from './templates/uploads.ts';

const MAX_BODY = '1mb';
const HEALTH_TIMEOUT_MS = 2_000;

const requireKey =
  (apiKey: string): RequestHandler =>
  (req, _res, next) => {
    if (!secretsMatch(req.get('x-api-key') ?? '', apiKey)) {
      throw new AenvError('unauthenticated', 'The X-API-Key header is missing or wrong; `aenv env` prints the key.');
    }
    next();
  };

/** The control plane. */
export function createApp(services: Services, apiKey: string): Express {
  const { client, fleet, logger } = services;
  const onError: ErrorRequestHandler = (error, _req, res, _next) => {
    const refused = error instanceof AenvError && error.kind === 'exhausted';
    if (res.locals.unsafeToRetry && !refused && !res.headersSent) res.set('Should-Retry', 'false');
    sendError(res, error, logger);
  };
  return (
    express()
      .disable('x-powered-by')
      .disable('etag')
      .get('/health', async (_req, res) => {
        if ((await fleet.live()).length === 0) throw new AenvError('unavailable', 'No host has joined the fleet yet.');
        await client.withDeadline(Date.now() + HEALTH_TIMEOUT_MS, () => client.workflowService.getSystemInfo({}));
        res.sendStatus(204);
      })
      .use(uploadRoutes(services))
      .use(requireKey(apiKey))
      // Whatever its type: a body that went unread would be an option that was ignored.
      .use(express.json({ limit: MAX_BODY, type: () => true }))
      .use(unsupportedRoutes())
      .use(buildRoutes(services), templateRoutes(services))
      .use(createRoutes(services), lifecycleRoutes(services), queryRoutes(services), snapshotRoutes(services))
      .use(networkRoutes(services), nodeRoutes(services))
      .use((req) => {
        throw new AenvError('not-found', `There is no route ${req.method} ${req.path}.`);
      })
      .use(onError)
  );
}
