import { z } from 'zod';
import { Identity, KeyName, KeyView, NewKey } from '../../domain/api-keys.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

const Named = z.object({ name: KeyName });
const KeyBody = Named.extend({
  team: z.string().max(64).optional().describe("A team's name or id. By default the caller's"),
  readOnly: z.boolean().optional().describe("It may only GET, and is given no sandbox's tokens"),
});

export const keyRoutes = ({ keyring }: Services): Route[] =>
  [
    route(
      'GET /whoami',
      { summary: 'Say what the key is, and what it may do', answer: Identity },
      async ({ caller }) => {
        const { key, team, isRoot, readOnly } = caller;
        const teams = (isRoot ? await keyring.teams() : [team]).map(({ id, name }) => ({ teamID: id, name }));
        return {
          key,
          team: team.name,
          teamID: team.id,
          isRoot,
          readOnly,
          teams,
          seesHosts: isRoot || !keyring.hasTeams,
        };
      },
    ),

    route('GET /keys', { summary: 'List the added API keys', admin: true, answer: z.array(KeyView) }, () =>
      keyring.list(),
    ),

    route(
      'POST /keys',
      { summary: 'Add an API key', admin: true, body: KeyBody, status: 201, answer: NewKey },
      ({ body: { name, team, readOnly }, caller }) => keyring.add(name, { team: team ?? caller.team.id, readOnly }),
    ),

    route('DELETE /keys/{name}', { summary: 'Revoke an API key', admin: true, params: Named }, ({ params }) =>
      keyring.revoke(params.name),
    ),
  ].flat();
