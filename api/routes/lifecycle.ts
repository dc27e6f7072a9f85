import { AenvError, isKind } from '../../domain/errors.ts';
import { CLIENT_STATE, DEFAULT_TIMEOUT_SECONDS } from '../../domain/sandbox.ts';
import type { Caller } from '../../domain/teams.ts';
import { failureOf } from '../../temporal/failures.ts';
import {
  extendTimeoutUpdate,
  type Reply,
  setRetentionUpdate,
  setTimeoutUpdate,
} from '../../workflows/sandbox/messages.ts';
import { CodedError, unsupported } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import { ttlFor } from '../sandboxes/quotas.ts';
import type { Services } from '../services.ts';
import {
  ConnectBody,
  LEGACY_TIMEOUT_SECONDS,
  PauseBody,
  RefreshBody,
  ResumeBody,
  RetentionBody,
  TimeoutBody,
  wantedSize,
} from './sandbox-schemas.ts';
import { Connection } from './sandbox-views.ts';

/** The routes that change one sandbox. */
export function lifecycleRoutes({ sandboxes, storage, views }: Services): Route[] {
  async function resume(
    { key, team }: Caller,
    id: string,
    { timeout, memory, ...wanted }: ConnectBody,
  ): Promise<Reply> {
    const timeoutSeconds = ttlFor(team, timeout, DEFAULT_TIMEOUT_SECONDS);
    const isSized = (wanted.cpuCount ?? wanted.memoryMB ?? undefined) !== undefined;
    const size = isSized ? wantedSize(wanted) : undefined;
    try {
      return await sandboxes.resume(id, { timeoutSeconds, memory: memory ?? undefined, size, key });
    } catch (error) {
      const failure = failureOf(error);
      if (isKind(failure, 'conflict') && (await sandboxes.find(id))?.status.unresponsive) {
        throw new CodedError('conflict', 'sandbox_snapshot_guest_agent_unresponsive', failure.message);
      }
      throw error;
    }
  }

  return [
    route(
      ['POST /v2/sandboxes/{id}/connect', 'POST /sandboxes/{id}/connect'],
      {
        summary: 'Extend the TTL of a running sandbox (200), or resume a paused one (201)',
        body: ConnectBody,
        status: [200, 201],
        answer: Connection,
      },
      async ({ params, body, caller, res }) => {
        const reply = await resume(caller, params.id, body);
        if (reply.changed) res.status(201);
        return views.connection(reply);
      },
    ),

    route(
      'POST /sandboxes/{id}/resume',
      { summary: 'Resume a paused sandbox; a running one is a 409', body: ResumeBody, status: 201, answer: Connection },
      async ({ params: { id }, body, caller }) => {
        const sandbox = await sandboxes.get(id);
        if (CLIENT_STATE[sandbox.status.state] !== 'paused')
          throw new AenvError('conflict', `Sandbox ${id} is already running.`);
        const pauses = sandbox.facts.onTimeout !== 'kill';
        if ((body.autoPause ?? pauses) !== pauses) throw unsupported('Changing autoPause at a resume');
        return views.connection(await resume(caller, id, body));
      },
    ),

    route(
      'POST /sandboxes/{id}/pause',
      { summary: 'End the machine and keep its state; a paused sandbox is a 409', body: PauseBody },
      async ({ params: { id }, body: { memory, requireHealthyGuest }, caller: { key, team } }) => {
        await storage.requireRoom(team).catch(async (error: unknown) => {
          // Its own pause may have filled the quota, and a repeat must hear that it is paused.
          if ((await sandboxes.get(id)).status.state !== 'paused') throw error;
        });
        const strict = requireHealthyGuest === true || undefined;
        const { changed } = await sandboxes.pause(id, { memory: memory ?? undefined, strict, key });
        if (!changed) throw new AenvError('conflict', `Sandbox ${id} is already paused.`);
      },
    ),

    route(
      'PUT /sandboxes/{id}/paused-retention',
      { summary: 'Set how long it is kept once paused', body: RetentionBody },
      async ({ params, body, caller: { key } }) => {
        await sandboxes.send(params.id, setRetentionUpdate, { seconds: body.pausedRetentionSeconds ?? undefined, key });
      },
    ),

    route(
      'POST /sandboxes/{id}/timeout',
      { summary: 'Set the TTL', body: TimeoutBody },
      async ({ params, body, caller: { key, team } }) => {
        await sandboxes.send(params.id, setTimeoutUpdate, { timeoutSeconds: ttlFor(team, body.timeout), key });
      },
    ),

    route(
      'POST /sandboxes/{id}/refreshes',
      { summary: 'Extend the TTL', body: RefreshBody },
      async ({ params, body, caller: { key, team } }) => {
        const timeoutSeconds = ttlFor(team, body.duration, LEGACY_TIMEOUT_SECONDS);
        await sandboxes.send(params.id, extendTimeoutUpdate, { timeoutSeconds, key });
      },
    ),

    route('DELETE /sandboxes/{id}', { summary: 'Kill a sandbox' }, ({ params, caller }) =>
      sandboxes.kill(params.id, caller.key),
    ),
  ].flat();
}
