import { z } from 'zod';

export const VolumeId = z.uuid();
export const VolumeName = z.string().regex(/^[a-zA-Z0-9_-]{1,128}$/, 'must be 1 to 128 letters, digits, "-" and "_"');

/** A volume in one sandbox. The id counts: a new volume of the same name is another. */
export const VolumeMount = z.object({
  volumeId: VolumeId,
  name: VolumeName,
  path: z.string(),
  readOnly: z.boolean().optional(),
});
export type VolumeMount = z.infer<typeof VolumeMount>;

/** E2B's description of what is at a path. The path starts with `/` at the volume's root. */
export const VolumeEntry = z
  .object({
    name: z.string(),
    type: z.enum(['file', 'directory', 'symlink', 'unknown']),
    path: z.string(),
    size: z.int(),
    mode: z.int(),
    uid: z.int(),
    gid: z.int(),
    atime: z.iso.datetime(),
    mtime: z.iso.datetime(),
    ctime: z.iso.datetime(),
    target: z.string().optional(),
  })
  .meta({ id: 'VolumeEntry' });
export type VolumeEntry = z.infer<typeof VolumeEntry>;

export const VolumeUsage = z.object({ id: VolumeId, usedBytes: z.int(), limitBytes: z.int(), createdAt: z.number() });
export type VolumeUsage = z.infer<typeof VolumeUsage>;
