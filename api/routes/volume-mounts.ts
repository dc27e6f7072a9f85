import { posix } from 'node:path';
import { z } from 'zod';
import { type Drive, isWithin, SYSTEM_FOLDERS } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Team } from '../../domain/teams.ts';
import type { VolumeMount } from '../../domain/volumes.ts';
import type { Services } from '../services.ts';

const MAX_MOUNTS = 32;

export const MountView = z.object({ name: z.string(), path: z.string(), readOnly: z.boolean().optional() });

/** Strict, since a misspelt `readOnly` would let the sandbox write. */
export const MountsBody = z
  .array(z.strictObject({ name: z.string().max(128), path: z.string().max(512), readOnly: z.boolean().nullish() }))
  .max(MAX_MOUNTS);
export type MountsBody = z.infer<typeof MountsBody>;

function faultOf(path: string, earlier: string[]): string | undefined {
  if (!path.startsWith('/')) return 'must be absolute';
  if (path === '/' || SYSTEM_FOLDERS.some((folder) => isWithin(path, folder)))
    return `must not be "/", nor in ${SYSTEM_FOLDERS.join(', ')}`;
  if (path !== posix.resolve(path)) return 'must have no ".", "..", "//" or "/" at its end';
  if (/[\p{Cc}\p{Cs}]/u.test(path)) return 'must have no control character';
  return earlier.includes(path) ? 'is used twice' : undefined;
}

/** The volumes that a create names. One refusal lists every mount that is wrong. */
export async function mountsOf(
  { volumes }: Services,
  team: Team,
  wanted: MountsBody | null | undefined,
): Promise<VolumeMount[] | undefined> {
  if (!wanted?.length) return undefined;
  const [known] = await Promise.all([volumes.list(team), volumes.requireServed()]);
  const paths = wanted.map(({ path }) => path);
  const faults: string[] = [];
  const mounts = wanted.flatMap(({ name, path, readOnly }, index) => {
    const volume = known.find((each) => each.name === name);
    const fault = faultOf(path, paths.slice(0, index));
    if (!volume) faults.push(`volumeMounts.${index}.name: volume '${name}' was not found`);
    if (fault) faults.push(`volumeMounts.${index}.path: ${fault}`);
    return volume ? { volumeId: volume.id, name, path, readOnly: readOnly === true || undefined } : [];
  });
  if (faults.length > 0) throw new AenvError('invalid', faults.join('; '));
  return mounts;
}

/** Drives are mounted first. */
export function refuseHiddenDrives(mounts: VolumeMount[] = [], drives: Drive[] = []): void {
  for (const [index, { path }] of mounts.entries()) {
    const hidden = drives.find(({ mountPath }) => isWithin(mountPath, path));
    if (hidden)
      throw new AenvError('invalid', `volumeMounts.${index}.path: would hide the drive at ${hidden.mountPath}`);
  }
}
