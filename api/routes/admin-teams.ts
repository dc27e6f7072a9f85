import { z } from 'zod';
import { type Team, TeamChange, TeamName, TeamView } from '../../domain/teams.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

const NewTeam = TeamChange.extend({ name: TeamName });

const viewOf = ({ id, ...team }: Team): TeamView => ({ teamID: id, ...team });

/** The routes by which the root key manages teams. `{team}` is a name or an id. */
export const adminTeamRoutes = ({ keyring }: Services): Route[] =>
  [
    route('GET /admin/teams', { summary: 'List the teams', admin: true, answer: z.array(TeamView) }, async () =>
      (await keyring.teams()).map(viewOf),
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
  ].flat();
