// A build goes from one disk-only snapshot on its host to the next.
import { randomUUID } from 'node:crypto';
import type { PlannedAction } from '../../domain/builds/plan.ts';
import type { BuildSize } from '../../domain/builds/record.ts';
import { isProxyArg } from '../../domain/builds/variables.ts';
import { ContainerSettings } from '../../domain/images/settings.ts';
import { Environment, type GuestConfig, type Manifest, MIB } from '../../domain/manifest.ts';
import { FORMAT } from '../../domain/record.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { CachedDisk } from '../../store/build-cache.ts';
import { resizeDisk, type ResizeOptions } from '../images/index.ts';
import type { BuildTools } from './tools.ts';

/** Raise it when a step would give another result than before. */
const CACHE_VERSION = 2;

export const diskOf = ({ disk, resources, guest }: Manifest): CachedDisk => ({
  disk,
  diskMiB: resources.diskMiB,
  guest,
});

export const layerIdsOf = ({ disk, drives = [] }: Pick<Manifest, 'disk' | 'drives'>): string =>
  [...disk, ...drives.flat()].map(({ id }) => id).join();

export const addedVariables = (secret: ClusterSecret, { sealedEnv }: GuestConfig): Environment =>
  sealedEnv === undefined ? {} : secret.decrypt(sealedEnv, Environment);

export const containerSettings = (secret: ClusterSecret, { sealedSettings }: GuestConfig): ContainerSettings =>
  sealedSettings === undefined ? {} : secret.decrypt(sealedSettings, ContainerSettings);

/** `guest` once a step has set these. */
export function withVariables(secret: ClusterSecret, guest: GuestConfig, variables: Environment): GuestConfig {
  const added = (sealed: string | undefined): string =>
    secret.encrypt({ ...(sealed && secret.decrypt(sealed, Environment)), ...variables });
  const sealedBuildEnv = guest.sealedBuildEnv === undefined ? undefined : added(guest.sealedBuildEnv);
  return { ...guest, sealedEnv: added(guest.sealedEnv), sealedBuildEnv };
}

/** As under Docker, a step is the same whichever proxy it runs behind. */
export function cachedPart(action: PlannedAction): object {
  if (!('label' in action)) return action;
  const part = { ...action, label: undefined };
  // A registry's password may change every few hours.
  if (part.type === 'LOAD') return { ...part, images: part.images.map(({ image, tag }) => ({ image, tag })) };
  if (part.type !== 'RUN') return part;
  return {
    ...part,
    buildArgs: Object.fromEntries(Object.entries(part.buildArgs).filter(([name]) => !isProxyArg(name))),
  };
}

/** Names the result of doing `work` on a disk. It is keyed, because a plain hash would let secrets be guessed. */
export function cacheKey(secret: ClusterSecret, from: CachedDisk, work: unknown): string {
  const { user, workdir, env } = from.guest;
  const guest = [user, workdir, env, addedVariables(secret, from.guest)];
  return secret.token('build-cache', JSON.stringify([CACHE_VERSION, layerIdsOf(from), from.diskMiB, guest, work]));
}

export function saveDisk(
  { snapshots }: BuildTools,
  id: string,
  { disk, diskMiB, guest }: CachedDisk,
  { cpuCount, memoryMiB }: BuildSize,
): Promise<void> {
  const createdAt = new Date().toISOString();
  return snapshots.save({ format: FORMAT, id, createdAt, resources: { cpuCount, memoryMiB, diskMiB }, guest, disk });
}

/** Uploads what a disk has added, and only then lets other builds find it. */
export async function cacheDisk(tools: BuildTools, snapshotId: string, key: string): Promise<void> {
  await tools.persister.uploadLayers(snapshotId, tools.stopping);
  await tools.cache.saveDisk(key, diskOf(await tools.snapshots.load(snapshotId)));
}

/**
 * Saves `from` at another size. The result is cached, or no step after it could be. It follows from the layers alone, so
 * all teams that have those share it.
 */
export async function saveResized(
  tools: BuildTools,
  target: { snapshotId: string; size: BuildSize },
  from: CachedDisk,
  wanted: Pick<ResizeOptions, 'diskMiB' | 'minFreeMiB' | 'keepLarger'>,
): Promise<void> {
  const { blocks, program, cache, secret, stopping: signal } = tools;
  const key = cacheKey(secret, { ...from, guest: { user: '', env: {} } }, ['resize', wanted]);
  const cached = await cache.disk(key);
  if (cached) return saveDisk(tools, target.snapshotId, { ...cached, guest: from.guest }, target.size);
  const stack = { layers: from.disk, bytes: from.diskMiB * MIB };
  const { layers, bytes } = await resizeDisk({ blocks, program, stack, layerId: randomUUID(), signal, ...wanted });
  await saveDisk(tools, target.snapshotId, { disk: layers, diskMiB: bytes / MIB, guest: from.guest }, target.size);
  await cacheDisk(tools, target.snapshotId, key);
}
