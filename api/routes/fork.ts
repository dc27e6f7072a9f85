import { z } from 'zod';
import { derivedId, randomId } from '../../domain/ids.ts';
import { DEFAULT_TIMEOUT_SECONDS, resourcesOf } from '../../domain/sandbox.ts';
import { forkUpdate } from '../../workflows/sandbox/messages.ts';
import { ErrorBody, errorBody } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import { ttlFor } from '../sandboxes/quotas.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Services } from '../services.ts';
import { noteStart } from './create.ts';
import { ForkBody, IdempotencyHeaders } from './sandbox-schemas.ts';
import { Connection } from './sandbox-views.ts';

const ForkResult = z.union([z.object({ sandbox: Connection }), z.object({ error: ErrorBody })]);

/** With an idempotency key the forks' ids follow from it, so a repeat finds the first ones. */
export const forkRoutes = ({
  index,
  load,
  quotas,
  sandboxes,
  secret,
  stats,
  storage,
  views,
  logger,
}: Services): Route[] =>
  route(
    'POST /sandboxes/{id}/fork',
    {
      summary: 'Start copies of this moment',
      headers: IdempotencyHeaders,
      body: ForkBody,
      status: 201,
      answer: z.array(ForkResult),
    },
    async ({ params: { id }, body: { count, timeout }, headers: { 'idempotency-key': key }, caller, res }) => {
      const [{ team }, begunAt] = [caller, performance.now()];
      const timeoutSeconds = ttlFor(team, timeout, DEFAULT_TIMEOUT_SECONDS);
      // This also fails early while the database is down, when a fork would start and then be answered with an error.
      const parent = await index.find(id);
      if (!parent) throw sandboxNotFound(id);
      const requestId =
        key === undefined ? randomId() : derivedId(secret.token('fork', key), id, `${count ?? 1} ${timeout}`);
      const children = Array.from({ length: count ?? 1 }, (_, index) => derivedId(requestId, String(index)));
      const fork = async (): Promise<z.infer<typeof ForkResult>[]> => {
        res.locals.unsafeToRetry = key === undefined;
        await sandboxes.send(id, forkUpdate, { children, timeoutSeconds, key: caller.key }, requestId);
        const results = children.map((child) =>
          sandboxes.started(child).then(
            (reply) => {
              noteStart({ load, stats }, team.id, begunAt);
              return { sandbox: views.connection(reply) };
            },
            (error: unknown) => ({ error: errorBody(error, logger) }),
          ),
        );
        return Promise.all(results);
      };
      // A repeat makes nothing, and must be told the ids whatever the quotas say.
      if (key !== undefined && (await index.endTimes(children)).size > 0) return fork();
      await storage.requireRoom(team);
      const claims = children.map((child) => ({ id: child, ...resourcesOf(parent) }));
      return quotas.reserving(team, claims, fork, (results) => results.every((result) => 'sandbox' in result));
    },
  );
