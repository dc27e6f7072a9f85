import { z } from 'zod';
import { BulkAction, BulkResult, MatchCount } from '../../domain/bulk.ts';
import { AenvError } from '../../domain/errors.ts';
import { ClientState, DEFAULT_TIMEOUT_SECONDS, TimeoutSeconds } from '../../domain/sandbox.ts';
import { type Team, teamIdOf } from '../../domain/teams.ts';
import { inParallel } from '../../util/streams.ts';
import { errorBody } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import { ttlFor } from '../sandboxes/quotas.ts';
import type { Services } from '../services.ts';
import { filterOf, FilterQuery, tokenOf } from './list-filter.ts';
import { CommaList, paged, Time } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';

const BulkQuery = ListQuery.omit({ order: true, endReason: true, endedAfter: true, endedBefore: true }).extend({
  state: CommaList.pipe(z.array(ClientState)).optional().describe('Of running and paused, with commas between'),
  // Required, so that no call acts on everything by accident, and so that its pages come to an end.
  startedBefore: Time.describe('From GET /v2/sandboxes/count'),
});
const ResumeBody = z.object({ timeout: TimeoutSeconds.optional().describe('Seconds from now until each expires') });

interface Target {
  id: string;
  team: Team;
  key: string;
  timeout?: number;
}

interface Action {
  /** The states that it applies to. */
  from: ClientState[];
  body?: typeof ResumeBody;
  /** False if there was nothing to do. */
  apply: (target: Target) => Promise<boolean>;
}

/** The routes that count the sandboxes that match a filter, and change them a page at a time. */
export function bulkRoutes(services: Services): Route[] {
  const { index, keyring, sandboxes, storage, logger } = services;
  const actions: Record<BulkAction, Action> = {
    pause: {
      from: ['running'],
      async apply({ id, team, key }) {
        await storage.requireRoom(team);
        return (await sandboxes.pause(id, { key })).changed;
      },
    },
    resume: {
      from: ['paused'],
      body: ResumeBody,
      async apply({ id, team, key, timeout }) {
        const timeoutSeconds = ttlFor(team, timeout, DEFAULT_TIMEOUT_SECONDS);
        return (await sandboxes.resume(id, { timeoutSeconds, key })).changed;
      },
    },
    kill: { from: ['running', 'paused'], apply: ({ id, key }) => sandboxes.kill(id, key).then(() => true) },
  };

  const routeOf = (name: BulkAction, { from, body, apply }: Action): Route[] =>
    route(
      `POST /v2/sandboxes/${name}`,
      {
        summary: `Apply a ${name} to a page of the sandboxes that match`,
        query: BulkQuery,
        body,
        answer: BulkResult,
        paged: true,
      },
      async ({ query, body: { timeout }, caller, res }) => {
        const filter = await filterOf(services, caller, query);
        const states = filter.states.filter((state) => from.includes(state));
        if (states.length === 0) throw new AenvError('invalid', `state: must include ${from.join(' or ')}`);
        const page = await index.list({ ...filter, states, order: 'asc', limit: query.limit, after: query.nextToken });
        const result: BulkResult = { doneCount: 0, skippedCount: 0, failures: [] };
        await inParallel(page.sandboxes, async ({ facts }) => {
          try {
            const team = (await keyring.findTeam(teamIdOf(facts))) ?? caller.team;
            const isDone = await apply({ id: facts.id, team, key: caller.key, timeout });
            result[isDone ? 'doneCount' : 'skippedCount']++;
          } catch (error) {
            const { code, message } = errorBody(error, logger);
            if (code === 404) result.skippedCount++;
            else result.failures.push({ sandboxID: facts.id, code, message });
          }
        });
        return paged(res, result, tokenOf(page.next));
      },
    );

  return [
    route(
      'GET /v2/sandboxes/count',
      { summary: 'Count the sandboxes that match', query: FilterQuery, answer: MatchCount },
      async ({ query, caller }) => {
        const startedBefore = Math.max(0, Math.min(query.startedBefore ?? Infinity, Date.now()));
        const count = await index.count(await filterOf(services, caller, { ...query, startedBefore }));
        return { count, startedBefore: new Date(startedBefore).toISOString() };
      },
    ),
    ...BulkAction.options.map((name) => routeOf(name, actions[name])),
  ].flat();
}
