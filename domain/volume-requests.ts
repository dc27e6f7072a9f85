// What an API server asks of a host about volumes.
import { z } from 'zod';
import { VolumeId } from './volumes.ts';

/** The next number means "leave as it is" to `chown`. */
export const MAX_OWNER = 2 ** 32 - 2;
export const MAX_MODE = 0o7777;

export const Attributes = z.object({
  uid: z.int().min(0).max(MAX_OWNER).optional(),
  gid: z.int().min(0).max(MAX_OWNER).optional(),
  mode: z.int().min(0).max(MAX_MODE).optional(),
});

export const VolumeLimit = z.object({ id: VolumeId, limitBytes: z.int().min(0) });
export type VolumeLimit = z.infer<typeof VolumeLimit>;

export const PathRequest = z.object({ id: VolumeId, path: z.string() });
export const ChangeRequest = PathRequest.extend(Attributes.shape);
export const CreationRequest = ChangeRequest.extend({ force: z.boolean().optional() });
