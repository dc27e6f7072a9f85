// `aenv volume create`, `ls` and `rm`.
import { AenvError } from '../../domain/errors.ts';
import { VolumeView } from '../../domain/volume-records.ts';
import { VolumeName } from '../../domain/volumes.ts';
import { formatBytes } from '../../util/format.ts';
import { type Api, route } from './api.ts';
import { formatTime, type OutputOptions, print, printList } from './output.ts';

export function volumeRoute(nameOrId: string): string {
  // A URL would lose a segment such as `..`, and name another route.
  if (VolumeName.safeParse(nameOrId).success) return route`/volumes/${nameOrId}`;
  throw new AenvError('invalid', "Give a volume's name or id; see `aenv volume ls`.");
}

export async function create(api: Api, name: string, { sizeMb }: { sizeMb?: number }): Promise<void> {
  print((await api.post('/volumes', { name, sizeMB: sizeMb }, VolumeView)).name);
}

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/volumes', VolumeView), options, {
    NAME: (volume) => volume.name,
    ID: (volume) => volume.volumeID,
    USED: ({ usedBytes }) => (usedBytes === null ? undefined : formatBytes(usedBytes)),
    SIZE: ({ sizeMB }) => formatBytes(sizeMB * 2 ** 20),
    CREATED: (volume) => formatTime(volume.createdAt),
  });
}

export async function remove(api: Api, volumes: string[]): Promise<void> {
  for (const [volume, path] of new Map(volumes.map((each) => [each, volumeRoute(each)]))) {
    await api.send('DELETE', path);
    print(volume);
  }
}
