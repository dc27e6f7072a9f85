import { z } from 'zod';
import { Format } from './record.ts';
import { VolumeId, VolumeName } from './volumes.ts';

export const MAX_VOLUMES = 1_000;
export const DEFAULT_SIZE_MB = 65_536;
export const MAX_SIZE_MB = 2 ** 24;

export const Volume = z.object({ id: VolumeId, name: VolumeName, sizeMB: z.int(), createdAt: z.iso.datetime() });
export type Volume = z.infer<typeof Volume>;

export const sizeBytesOf = ({ sizeMB }: Volume): number => sizeMB * 2 ** 20;

/** An item of `GET /volumes`. */
export const VolumeView = Volume.omit({ id: true })
  .extend({
    volumeID: VolumeId,
    usedBytes: z.int().nullable().describe('Null while no host can tell'),
    limitBytes: z.int().nullable().describe("Its size, or less if its team's quota leaves less room"),
  })
  .meta({ id: 'Volume' });
export type VolumeView = z.infer<typeof VolumeView>;

export const VolumeWithToken = VolumeView.extend({
  token: z.string().describe('For its content routes. It lasts as long as the API key that asked for it'),
  domain: z.string(),
}).meta({ id: 'VolumeWithToken' });
export type VolumeWithToken = z.infer<typeof VolumeWithToken>;

/** A folder that is being made or removed. `since` is in milliseconds. */
export const PendingFolder = z.object({ id: VolumeId, state: z.enum(['creating', 'removing']), since: z.int() });
export type PendingFolder = z.infer<typeof PendingFolder>;

/** One team's. It names a folder from before that is made until after it is removed, so no crash can lose one. */
export const VolumesRecord = z.object({ format: Format, volumes: z.array(Volume), pending: z.array(PendingFolder) });
export type VolumesRecord = z.infer<typeof VolumesRecord>;
