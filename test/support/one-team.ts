// For tests of routes and services that need no server, in a fleet that has only the team `default`.
import { routerOf } from '../../api/http/route.ts';
import { TeamCatalog } from '../../api/templates/team-catalog.ts';
import { DEFAULT_TEAM } from '../../domain/teams.ts';

export const CALLER = { key: 'key', team: DEFAULT_TEAM, readOnly: false, isRoot: false };

export const keyring = { hasTeams: false, team: async () => DEFAULT_TEAM };

/** The services that stand for a catalog. */
export const catalogServices = (catalog) => ({
  keyring,
  catalog,
  catalogOf: (caller) => new TeamCatalog(catalog, keyring, caller),
});

export const openRouter = (routes) =>
  routerOf(routes, (route) => (req, res) => route.serve(req, res, async () => CALLER));
