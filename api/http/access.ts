import type { Request, RequestHandler } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { type Caller, DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Services } from '../services.ts';
import { RateLimiter } from './rate-limiter.ts';
import type { Route } from './route.ts';

/** With it the root key acts as a key of that team. */
const TEAM_HEADER = 'x-team-id';

const OF_ONE_SANDBOX = /\/sandboxes\/\{id\}/;

export const reachesAllTeams = ({ isRoot }: Caller, req: Request): boolean => isRoot && !req.get(TEAM_HEADER);

/** Lets in a call with a valid key, and leaves its `Caller` in `res.locals.caller`. */
export function requireKey({ keyring }: Services): RequestHandler {
  const limiter = new RateLimiter();
  return async (req, res, next) => {
    const caller = await keyring.callerOf(req.get('x-api-key') ?? '');
    if (!caller) {
      throw new AenvError('unauthenticated', 'The X-API-Key header is missing or wrong; `aenv env` prints the key.');
    }
    const named = req.get(TEAM_HEADER);
    if (named && caller.isRoot) caller.team = await keyring.team(named);
    res.locals.caller = caller;
    // The operator must always be able to lift a limit.
    if (!caller.isRoot) limiter.admit(caller.team, res);
    if (named && named !== caller.team.id && named !== caller.team.name) {
      throw new AenvError('forbidden', `This key is of team ${caller.team.name}; only the root key acts for others.`);
    }
    next();
  };
}

/** What a key may not do, whatever the request says. */
export function requirePermission({ keyring }: Services, { method, admin }: Route, caller: Caller): void {
  if (caller.isRoot) return;
  // A fleet without teams has one owner, whose keys all manage its hosts.
  if (admin === 'fleet' ? keyring.hasTeams : admin) {
    throw new AenvError('forbidden', 'That needs the root key; `aenv env` on the server prints it.');
  }
  if (caller.readOnly && method !== 'get') throw new AenvError('forbidden', `The key ${caller.key} is read-only.`);
}

/**
 * No handler of `/sandboxes/{id}…` sees another team's sandbox. For the root key, unless it names a team, the call
 * becomes one for the sandbox's team.
 */
export async function scopedCaller(
  services: Services,
  { method, path }: Route,
  caller: Caller,
  req: Request,
): Promise<Caller> {
  const { keyring, sandboxes } = services;
  if (!OF_ONE_SANDBOX.test(path)) return caller;
  const reachesAll = reachesAllTeams(caller, req);
  // The first team may have been added a moment ago, which matters only to a call that makes something.
  if (reachesAll && !keyring.hasTeams && method !== 'post') return caller;
  const id = String(req.params.id);
  const teamId = await sandboxes.teamIdOf(id);
  if (teamId === caller.team.id) return caller;
  if (!reachesAll) throw sandboxNotFound(id);
  // What a removed team has left behind is the operator's.
  return { ...caller, team: (await keyring.findTeam(teamId ?? DEFAULT_TEAM_ID)) ?? caller.team };
}
