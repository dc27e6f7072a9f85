import type { Manifest } from '../../domain/manifest.ts';
import { scopeOf } from '../../domain/teams.ts';
import type { OpenPlan } from '../../store/builds.ts';
import { layerIdsOf } from './disks.ts';
import type { GuestAccess } from './guest.ts';
import type { CacheMount, StepInputs } from './mounts.ts';
import type { BuildTools } from './tools.ts';

export interface StepOrigins {
  buildId: string;
  plan: OpenPlan;
  secrets: ReadonlyMap<string, Buffer>;
  /** The stage that the step reads from. */
  stage: GuestAccess;
  stageDisk?: Manifest;
}

export function stepInputs(
  { uploads, cacheMounts, secret }: BuildTools,
  { buildId, plan, secrets, stage, stageDisk }: StepOrigins,
): StepInputs {
  // As under Docker, another owner or another start makes it another cache.
  const hashOf = ({ id, from, source, mode, uid, gid }: CacheMount): string =>
    secret.token(
      'cache-mount',
      JSON.stringify([id, from && stageDisk && layerIdsOf(stageDisk), source, mode, uid, gid, ...scopeOf(plan)]),
    );
  return {
    upload: (filesHash) => () => uploads.read(plan.uploads[filesHash] ?? ''),
    stage: () => stage,
    secrets,
    async findCache(mount) {
      const saved = await cacheMounts.find(hashOf(mount));
      if (!saved || (plan.force && saved.savedBy !== buildId)) return undefined;
      return () => uploads.read(saved.uploadId);
    },
    saveCache: (mount, tar) => cacheMounts.save(hashOf(mount), buildId, tar),
  };
}
