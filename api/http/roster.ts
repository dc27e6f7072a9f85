// The keys and their teams as one value, and the changes to it.
import type { KeysRecord, KeyView, StoredKey } from '../../domain/api-keys.ts';
import { AenvError } from '../../domain/errors.ts';
import { FORMAT, type Format, TEAMS_FORMAT } from '../../domain/record.ts';
import { DEFAULT_TEAM, ownerOf, owns, Quotas, type Team, type TeamChange, teamIdOf } from '../../domain/teams.ts';

const MAX_KEYS = 1_000;
const MAX_TEAMS = 1_000;

/** `teams` has `default` first. */
export interface Roster {
  keys: StoredKey[];
  teams: Team[];
}

export const rosterOf = (record: KeysRecord | undefined): Roster => ({
  keys: record?.keys ?? [],
  teams: record?.teams ?? [DEFAULT_TEAM],
});

export const formatOf = ({ keys, teams }: Roster): Format =>
  teams.length > 1 || keys.some(({ readOnly }) => readOnly) ? TEAMS_FORMAT : FORMAT;

export const teamNotFound = (nameOrId: string): AenvError =>
  new AenvError('not-found', `Team ${nameOrId.slice(0, 64)} was not found.`);

export const findTeamIn = (teams: Team[], nameOrId: string): Team | undefined =>
  teams.find(({ id, name }) => id === nameOrId || name === nameOrId);

export function teamIn({ teams }: Roster, nameOrId: string): Team {
  const team = findTeamIn(teams, nameOrId);
  if (!team) throw teamNotFound(nameOrId);
  return team;
}

export function keyViewOf(roster: Roster, key: StoredKey): KeyView {
  const { name, hint, createdAt, readOnly = false } = key;
  return { name, hint, createdAt, team: teamIn(roster, teamIdOf(key)).name, readOnly };
}

export function changed(team: Team, { quotas: wanted, ...access }: TeamChange): Team {
  const limits = Object.entries({ ...team.quotas, ...wanted }).filter(([, limit]) => limit !== null);
  return { ...team, ...access, quotas: Quotas.parse(Object.fromEntries(limits)) };
}

/** Safe to repeat, as when a write's answer was lost. So is `withTeam`. */
export function withKey(roster: Roster, key: Omit<StoredKey, 'teamId'>, team: string): Roster {
  const others = roster.keys.filter((other) => other.sha256 !== key.sha256);
  if (others.some((other) => other.name === key.name)) {
    throw new AenvError('conflict', `There is a key called ${key.name}; choose another name, or revoke that one.`);
  }
  if (others.length >= MAX_KEYS) throw new AenvError('conflict', `There are ${MAX_KEYS} keys; revoke one first.`);
  return { ...roster, keys: [...others, { ...key, teamId: ownerOf(teamIn(roster, team)) }] };
}

export function withoutKey(roster: Roster, name: string): Roster {
  const others = roster.keys.filter((key) => key.name !== name);
  if (others.length < roster.keys.length) return { ...roster, keys: others };
  throw new AenvError('not-found', `There is no key called ${name}; \`aenv key ls\` lists the keys.`);
}

export function withTeam(roster: Roster, team: Team): Roster {
  const others = roster.teams.filter(({ id }) => id !== team.id);
  if (others.some((other) => other.name === team.name)) {
    throw new AenvError('conflict', `There is a team called ${team.name}; \`aenv team set\` changes it.`);
  }
  if (others.length >= MAX_TEAMS) throw new AenvError('conflict', `There are ${MAX_TEAMS} teams; remove one first.`);
  return { ...roster, teams: [...others, team] };
}

export function withTeamChanged(roster: Roster, nameOrId: string, change: TeamChange): Roster {
  const old = teamIn(roster, nameOrId);
  return { ...roster, teams: roster.teams.map((team) => (team === old ? changed(old, change) : team)) };
}

/** Its keys go with it. */
export const withoutTeam = (roster: Roster, team: Team): Roster => ({
  keys: roster.keys.filter((key) => !owns(team, key)),
  teams: roster.teams.filter(({ id }) => id !== team.id),
});
