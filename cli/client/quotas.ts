// The options of `aenv team add` and `aenv team set`.
import { type Command, InvalidArgumentError, Option } from 'commander';
import type { Quotas, TeamChange } from '../../domain/teams.ts';

const MIB = 2 ** 20;

/** What each suffix is worth. An empty one allows a bare number. */
type Units = Partial<Record<string, number>>;

const COUNT: Units = { '': 1 };
const MEMORY: Units = { '': 1, mib: 1, gib: 1024, tib: 1024 ** 2 };
const BYTES: Units = { mib: MIB, gib: 1024 * MIB, tib: MIB * MIB };
const TIME: Units = { '': 1, s: 1, m: 60, h: 3_600, d: 86_400 };

const QUOTAS: Record<keyof Quotas, [flags: string, description: string, units: Units, example: string]> = {
  maxSandboxes: ['--max-sandboxes <n>', 'sandboxes that run at once', COUNT, '100'],
  maxCpus: ['--max-cpus <n>', 'CPUs of all its running sandboxes', COUNT, '200'],
  maxMemoryMB: ['--max-memory <MiB>', 'memory of all its running sandboxes', MEMORY, '4096 or 64GiB'],
  maxBuilds: ['--max-builds <n>', 'builds that run at once', COUNT, '4'],
  maxStoredBytes: ['--max-stored <size>', 'templates, snapshots, paused sandboxes and volumes', BYTES, '500GiB'],
  maxTtlSeconds: ['--max-ttl <time>', 'the longest timeout that a call may ask for', TIME, '3600 or 12h'],
  maxRequestsPerSecond: ['--max-requests <n>', 'requests a second to each API server', COUNT, '50'],
};

/** Commander would turn a null into an empty string. */
const NONE = 'none';

const quotaIn =
  (units: Units, example: string) =>
  (text: string): number | typeof NONE => {
    if (text === NONE) return NONE;
    const [, digits, suffix = ''] = /^(\d{1,9}) ?([a-z]{0,3})$/.exec(text.toLowerCase()) ?? [];
    const unit = units[suffix];
    if (digits && unit) return Number(digits) * unit;
    throw new InvalidArgumentError(`Write it like ${example}, or ${NONE} for no limit.`);
  };

export function addTeamOptions(command: Command): Command {
  for (const [flags, description, units, example] of Object.values(QUOTAS)) {
    command.option(flags, `${description}, or ${NONE}`, quotaIn(units, example));
  }
  return command
    .option('--host-logins', "its pulls may use the hosts' own registry logins")
    .option('--no-host-logins')
    .option('--private-registries', 'it may pull from registries in private address ranges')
    .option('--no-private-registries');
}

export type TeamOptions = Omit<TeamChange, 'quotas'> & Partial<Record<string, unknown>>;

export function changeOf(options: TeamOptions): TeamChange {
  const given = Object.entries(QUOTAS).flatMap(([name, [flags]]): [string, number | null][] => {
    const limit = options[new Option(flags).attributeName()];
    return limit === undefined ? [] : [[name, typeof limit === 'number' ? limit : null]];
  });
  return {
    quotas: Object.fromEntries(given),
    hostLogins: options.hostLogins,
    privateRegistries: options.privateRegistries,
  };
}
