// What a RUN sees while it runs, and the image does not keep.
import { z } from 'zod';

export const MAX_MOUNTS = 64;
export const MAX_SECRETS = 100;
/** For all of a build's secrets together. */
export const MAX_SECRET_BYTES = 500 * 1024;

const Path = z.string().min(1).max(4096);
const MountId = z.string().min(1).max(4096);
const Ownership = { mode: z.int().min(0).max(0o7777), uid: z.uint32(), gid: z.uint32() };

/** Names a tar that was uploaded through `GET /templates/{id}/files/{hash}`. */
export const FilesHash = z.string().regex(/^[0-9a-f]{64}$/);

const FromStage = z.strictObject({ stage: z.int().min(0) });
export const FilesOrigin = z.union([z.strictObject({ filesHash: FilesHash }), FromStage]);

/** A relative `target` starts at the working directory. The mounts of one step may name only one stage. */
export const Mount = z.discriminatedUnion('type', [
  /** What is written to it is dropped. `source` is a path in the upload (`.` is all of it) or in the stage. */
  z.strictObject({ type: z.literal('bind'), target: Path, readOnly: z.boolean(), from: FilesOrigin, source: Path }),
  /** A folder that passes from step to step and from build to build. With `from`, a new one starts as `source` there. */
  z.strictObject({
    type: z.literal('cache'),
    target: Path,
    readOnly: z.boolean(),
    id: MountId,
    from: FromStage.optional(),
    source: Path,
    ...Ownership,
  }),
  z.strictObject({ type: z.literal('tmpfs'), target: Path, readOnly: z.boolean(), bytes: z.int().min(1).optional() }),
  /** A file at `target`, the variable `env`, or both. */
  z.strictObject({
    type: z.literal('secret'),
    id: MountId,
    target: Path.optional(),
    env: Path.regex(/^[^=\0]+$/).optional(),
    required: z.boolean(),
    ...Ownership,
  }),
]);
export type Mount = z.infer<typeof Mount>;

const decodedBytes = (base64: string): number => Math.floor((base64.replace(/=+$/, '').length * 3) / 4);

/** Each one's bytes in base64, by its id. */
export const BuildSecrets = z
  .record(MountId, z.base64())
  .refine((secrets) => Object.keys(secrets).length <= MAX_SECRETS, `must be at most ${MAX_SECRETS}`)
  .refine(
    (secrets) => Object.values(secrets).reduce((sum, text) => sum + decodedBytes(text), 0) <= MAX_SECRET_BYTES,
    `must have at most ${MAX_SECRET_BYTES} bytes together`,
  );
export type BuildSecrets = z.infer<typeof BuildSecrets>;
