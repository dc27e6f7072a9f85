import { AenvError } from '../../domain/errors.ts';
import { KillCount, ListedTeam } from '../../domain/teams.ts';
import { formatBytes, formatDuration } from '../../util/format.ts';
import { type Api, route } from './api.ts';
import { note, type OutputOptions, print, printList } from './output.ts';
import { changeOf, type TeamOptions } from './quotas.ts';

export async function add(api: Api, name: string, options: TeamOptions): Promise<void> {
  await api.send('POST', '/admin/teams', { name, ...changeOf(options) });
  note(`Added the team. \`aenv key add <name> --team ${name}\` gives it a key.`);
  print(name);
}

export async function set(api: Api, name: string, options: TeamOptions): Promise<void> {
  if (Object.keys(options).length === 0)
    throw new AenvError('invalid', 'Say what to change; see `aenv team set --help`.');
  await api.send('PATCH', route`/admin/teams/${name}`, changeOf(options));
  print(name);
}

const share = (used: number, limit: number | undefined, format: (value: number) => string = String): string =>
  limit === undefined ? format(used) : `${format(used)} of ${format(limit)}`;

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/admin/teams', ListedTeam), options, {
    NAME: (team) => team.name,
    SANDBOXES: ({ use, quotas }) => share(use.sandboxes, quotas.maxSandboxes),
    CPUS: ({ use, quotas }) => share(use.cpus, quotas.maxCpus),
    MEMORY: ({ use, quotas }) => share(use.memoryMB, quotas.maxMemoryMB, (mib) => formatBytes(mib * 2 ** 20)),
    STORED: ({ use, quotas }) => share(use.storedBytes, quotas.maxStoredBytes, formatBytes),
    BUILDS: ({ quotas }) => quotas.maxBuilds,
    TTL: ({ quotas }) => quotas.maxTtlSeconds && formatDuration(quotas.maxTtlSeconds * 1000),
    'REQUESTS/S': ({ quotas }) => quotas.maxRequestsPerSecond,
    REGISTRIES: (team) =>
      ['public', team.privateRegistries ? 'private' : [], team.hostLogins ? 'host logins' : []].flat().join(', '),
  });
}

export async function kill(api: Api, name: string): Promise<void> {
  const { killedCount, failedCount } = await api.post(route`/admin/teams/${name}/sandboxes/kill`, {}, KillCount);
  note(`Sandboxes killed: ${killedCount}.`);
  if (failedCount > 0) throw new AenvError('failed', `${failedCount} could not be killed; try again.`);
}

export async function remove(api: Api, name: string): Promise<void> {
  await api.send('DELETE', route`/admin/teams/${name}`);
  print(name);
}
