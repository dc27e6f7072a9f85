// Turns the query of a list of sandboxes into what the index takes.
import type { z } from 'zod';
import type { Cursor, ListFilter } from '../../db/sandbox-lists.ts';
import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { ClientState } from '../../domain/sandbox.ts';
import type { Caller } from '../../domain/teams.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import type { Services } from '../services.ts';
import { ListQuery } from './sandbox-schemas.ts';

export const FilterQuery = ListQuery.omit({ limit: true, nextToken: true, order: true });
export type FilterQuery = z.infer<typeof FilterQuery>;

export const tokenOf = (next: Cursor | undefined): string | undefined => next && `${next.time}-${next.id}`;

/** The id of the team whose things a call lists, or undefined for all. */
export function listedTeam(caller: Caller, { allTeams }: Pick<FilterQuery, 'allTeams'>): string | undefined {
  if (allTeams && !caller.isRoot) throw new AenvError('forbidden', 'allTeams: needs the root key');
  return allTeams ? undefined : caller.team.id;
}

/** A deleted template's sandboxes live on, so a name or id that the catalog lacks is still worth a search. */
async function templateIdsOf(services: Services, caller: Caller, text: string, allTeams = false): Promise<string[]> {
  const [visible, name] = [services.catalogOf(caller), parseTemplateReference(text)?.name ?? text];
  const id = (await visible.find(name))?.id ?? (isId(name) ? name : visible.idOf(name));
  const teams = allTeams ? await services.keyring.teams() : [];
  return [...new Set([id, ...teams.map((team) => services.catalogOf({ ...caller, team }).idOf(name))])];
}

export async function filterOf(services: Services, caller: Caller, query: FilterQuery): Promise<ListFilter> {
  const { state, template, endReason, endedAfter, endedBefore, metadata, startedAfter, startedBefore } = query;
  const teamId = listedTeam(caller, query);
  const states = state?.length ? state : ClientState.options;
  const reasons = endReason?.length ? endReason : undefined;
  if ((reasons ?? endedAfter ?? endedBefore) !== undefined && states.some((name) => name !== 'ended')) {
    throw new AenvError('invalid', 'endReason, endedAfter and endedBefore: need state=ended');
  }
  const from = Math.max(endedAfter ?? 0, Date.now() - services.settings.recordKeepSeconds * 1000);
  return {
    teamId,
    states: states.filter((name) => name !== 'ended'),
    ended: state?.includes('ended') ? { from, to: endedBefore, reasons } : undefined,
    templateIds: template ? await templateIdsOf(services, caller, template, query.allTeams) : undefined,
    metadata,
    startedAfter,
    startedBefore,
  };
}
