import { z } from 'zod';

export const DEFAULT_TEAM_NAME = 'default';
export const DEFAULT_TEAM_ID = 'fd17bb67-5808-8ea0-82f0-03a9508bbe39';

/** A team that is removed and added again has a new id, so it inherits nothing. */
export const TeamId = z.uuid();

/** It is also the namespace of the team's templates. */
export const TeamName = z
  .string()
  .regex(
    /^[a-z0-9][a-z0-9_-]{0,31}$/,
    'must be up to 32 lower-case letters, digits, "-" and "_", from a letter or digit',
  );

/** Anything that a team owns. What `default` owns names no team, like all that is older than teams. */
export interface Owned {
  teamId?: string;
}

export const teamIdOf = ({ teamId }: Owned): string => teamId ?? DEFAULT_TEAM_ID;

/** The `teamId` to store in what this team makes. */
export const ownerOf = ({ id }: Pick<Team, 'id'>): string | undefined => (id === DEFAULT_TEAM_ID ? undefined : id);

export const owns = ({ id }: Pick<Team, 'id'>, owned: Owned): boolean => teamIdOf(owned) === id;

/** What to add to the parts of an id or a key, so that each team has its own. `default` adds nothing. */
export const scopeOf = ({ teamId }: Owned): string[] => (teamId === undefined ? [] : [teamId]);

const Limit = z.int().min(0);

/** One that is absent is no limit. */
export const Quotas = z.object({
  maxSandboxes: Limit.optional().describe('Sandboxes that run at once'),
  maxCpus: Limit.optional().describe('CPUs of all its running sandboxes'),
  maxMemoryMB: Limit.optional().describe('MiB of all its running sandboxes'),
  maxBuilds: Limit.optional().describe('Builds that run at once'),
  maxStoredBytes: Limit.optional().describe('Of its templates, snapshots, checkpoints, paused sandboxes and volumes'),
  maxTtlSeconds: Limit.min(1).optional().describe('The longest timeout that a call may ask for'),
  maxRequestsPerSecond: Limit.min(1).optional().describe('To each API server, without commands, files and ports'),
});
export type Quotas = z.infer<typeof Quotas>;

/** What a team's pulls may use, beyond public registries and its own logins. */
const RegistryAccess = z.object({
  hostLogins: z.boolean().describe("The hosts' own registry logins"),
  privateRegistries: z.boolean().describe('Registries in private address ranges'),
});
type RegistryAccess = z.infer<typeof RegistryAccess>;

export const Team = RegistryAccess.extend({ id: TeamId, name: TeamName, quotas: Quotas });
export type Team = z.infer<typeof Team>;

/** A team, as far as a pull needs to know it. */
export type Puller = Pick<Team, 'name' | keyof RegistryAccess>;

/** As it is until the operator changes it. */
export const DEFAULT_TEAM: Team = {
  id: DEFAULT_TEAM_ID,
  name: DEFAULT_TEAM_NAME,
  quotas: {},
  hostLogins: true,
  privateRegistries: true,
};

export const TeamView = Team.omit({ id: true }).extend({ teamID: TeamId }).meta({ id: 'Team' });
export type TeamView = z.infer<typeof TeamView>;

/** An item of `GET /admin/teams`. */
export const ListedTeam = TeamView.extend({
  use: z.object({ sandboxes: z.int(), cpus: z.int(), memoryMB: z.int(), storedBytes: z.int() }),
});
export type ListedTeam = z.infer<typeof ListedTeam>;

export const KillCount = z.object({ killedCount: z.int(), failedCount: z.int() });

/** The body of `PATCH /admin/teams/{team}`. What is left out stays, and a quota of null is lifted. */
export const TeamChange = RegistryAccess.partial().extend({
  quotas: z
    .strictObject(Object.fromEntries(Object.entries(Quotas.shape).map(([name, limit]) => [name, limit.nullable()])))
    .optional(),
});
export type TeamChange = z.infer<typeof TeamChange>;

/** Who makes a call. */
export interface Caller {
  /** The key's name. */
  key: string;
  /** The team that the call acts for. The root key's is `default`, or the one that its call names. */
  team: Team;
  readOnly: boolean;
  isRoot: boolean;
}
