import { z } from 'zod';
import { ContainerSettings } from './settings.ts';

/** Docker stops at 127. */
export const MAX_IMAGE_LAYERS = 128;

export const Digest = z.string().regex(/^sha256:[0-9a-f]{64}$/, 'must be "sha256:" and 64 hexadecimal digits');
export type Digest = z.infer<typeof Digest>;

export const ImageBlob = z.object({ digest: Digest, size: z.int().nonnegative() });
export type ImageBlob = z.infer<typeof ImageBlob>;

export const ImageLayer = ImageBlob.extend({
  mediaType: z.string(),
  /** The digest of the layer once it is decompressed. */
  diffId: Digest,
  /** A `tar` layer must be converted. An `overlaybd` layer is read as it is. */
  format: z.enum(['tar', 'overlaybd']),
});
export type ImageLayer = z.infer<typeof ImageLayer>;

/** What an image does not set is empty or absent. */
export const ImageConfig = z.object({
  ...ContainerSettings.shape,
  env: z.record(z.string(), z.string()),
  workdir: z.string(),
  /** A name or a number, and perhaps `:` and a group. */
  user: z.string(),
  entrypoint: z.array(z.string()),
  cmd: z.array(z.string()),
  /** These two matter only to a Dockerfile that starts from the image. */
  shell: z.array(z.string()).optional(),
  onBuild: z.array(z.string()).optional(),
});
export type ImageConfig = z.infer<typeof ImageConfig>;

/** An image for linux/amd64. It is stored in histories, and holds nothing about how it was reached. */
export const ResolvedImage = z.object({
  /** For people, such as `docker.io/library/ubuntu:22.04`. */
  name: z.string(),
  /** Of the manifest, not of an index above it. */
  digest: Digest,
  /** Of what a registry's name led to first: an index, or the manifest. */
  rootDigest: Digest.optional(),
  config: ImageConfig,
  /** Bottom first. Those in overlaybd form come before any other. */
  layers: z.array(ImageLayer).max(MAX_IMAGE_LAYERS),
});
export type ResolvedImage = z.infer<typeof ResolvedImage>;

/** As Docker prints it. */
export const shortDigest = (digest: Digest): string => digest.slice('sha256:'.length).slice(0, 12);
