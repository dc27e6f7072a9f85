import { z } from 'zod';
import { isKind } from '../../domain/errors.ts';
import { KillCount, ListedTeam, type Team, TeamChange, TeamName, TeamView } from '../../domain/teams.ts';
import { inParallel } from '../../util/streams.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { removeTeam } from '../team-removal.ts';

const NewTeam = TeamChange.extend({ name: TeamName });

const viewOf = ({ id, ...team }: Team): TeamView => ({ teamID: id, ...team });

/** The routes by which the root key manages teams. `{team}` is a name or an id. */
export function adminTeamRoutes(services: Services): Route[] {
  const { index, keyring, quotas, sandboxes, storage } = services;
  return [
    route(
      'GET /admin/teams',
      { summary: 'List the teams, with what each uses', admin: true, answer: z.array(ListedTeam) },
      async () => {
        const stored = Map.groupBy(await storage.usage(), ({ teamId }) => teamId);
        return inParallel(await keyring.teams(), async (team) => {
          const { memoryMiB, ...load } = await quotas.loadOf(team);
          const storedBytes = (stored.get(team.id) ?? []).reduce((sum, { bytes }) => sum + bytes, 0);
          return { ...viewOf(team), use: { ...load, memoryMB: memoryMiB, storedBytes } };
        });
      },
    ),

    route(
      'POST /admin/teams',
      { summary: 'Add a team', admin: true, body: NewTeam, status: 201, answer: TeamView },
      async ({ body: { name, ...change } }) => viewOf(await keyring.addTeam(name, change)),
    ),

    route(
      'PATCH /admin/teams/{team}',
      { summary: "Change a team's quotas, or what its pulls may use", admin: true, body: TeamChange, answer: TeamView },
      async ({ params, body }) => viewOf(await keyring.changeTeam(params.team, body)),
    ),

    route(
      'POST /admin/teams/{team}/sandboxes/kill',
      { summary: "Kill all of a team's sandboxes, paused ones too", admin: true, answer: KillCount },
      async ({ params, caller }) => {
        const { id: teamId } = await keyring.team(params.team);
        const { sandboxes: open } = await index.list({
          teamId,
          states: ['running', 'paused'],
          metadata: {},
          order: 'asc',
        });
        const outcomes = await inParallel(open, ({ facts }) =>
          sandboxes.kill(facts.id, caller.key).then(
            () => 'killed',
            (error: unknown) => (isKind(error, 'not-found') ? 'gone' : 'failed'),
          ),
        );
        const count = (wanted: string): number => outcomes.filter((outcome) => outcome === wanted).length;
        return { killedCount: count('killed'), failedCount: count('failed') };
      },
    ),

    route(
      'DELETE /admin/teams/{team}',
      { summary: 'Remove a team that has no sandbox, template, snapshot or volume', admin: true },
      async ({ params }) => removeTeam(services, await keyring.team(params.team)),
    ),
  ].flat();
}
