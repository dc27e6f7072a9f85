import { z } from 'zod';
import { Format } from './record.ts';
import { VolumeId, VolumeName } from './volumes.ts';

export const Volume = z.object({ id: VolumeId, name: VolumeName, sizeMB: z.int(), createdAt: z.iso.datetime() });
export type Volume = z.infer<typeof Volume>;

/** A folder that is being made or removed. `since` is in milliseconds. */
export const PendingFolder = z.object({ id: VolumeId, state: z.enum(['creating', 'removing']), since: z.int() });
export type PendingFolder = z.infer<typeof PendingFolder>;

/** One team's. It names a folder from before that is made until after it is removed, so no crash can lose one. */
export const VolumesRecord = z.object({ format: Format, volumes: z.array(Volume), pending: z.array(PendingFolder) });
export type VolumesRecord = z.infer<typeof VolumesRecord>;
