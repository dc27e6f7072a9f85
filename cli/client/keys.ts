import { KeyName, KeyView, NewKey } from '../../domain/api-keys.ts';
import { AenvError } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { type Api, route } from './api.ts';
import { formatTime, note, type OutputOptions, print, printList } from './output.ts';

function checked(name: string): string {
  const { error } = KeyName.safeParse(name);
  if (error) throw new AenvError('invalid', `A key's name ${describeIssues(error)}.`);
  return name;
}

export async function add(api: Api, name: string, options: { team?: string; readOnly?: boolean }): Promise<void> {
  const { key, team } = await api.post('/keys', { name: checked(name), ...options }, NewKey);
  note(`Added the key ${name} to team ${team}. The server keeps only its hash, so it cannot be shown again.`);
  print(key);
}

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/keys', KeyView), options, {
    NAME: (key) => key.name,
    TEAM: (key) => key.team,
    ACCESS: (key) => (key.readOnly ? 'read-only' : 'full'),
    KEY: (key) => `${key.hint}…`,
    CREATED: (key) => formatTime(key.createdAt),
  });
}

export async function revoke(api: Api, name: string): Promise<void> {
  await api.send('DELETE', route`/keys/${checked(name)}`);
  print(name);
}
