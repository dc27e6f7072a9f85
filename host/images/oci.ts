// The documents of the OCI image format and of Docker's, which differ only in their media types.
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { ImageBlob } from '../../domain/images/image.ts';
import { quoted } from '../../domain/images/reference.ts';

export const MAX_MANIFEST_BYTES = 4 << 20;
export const MAX_CONFIG_BYTES = 16 << 20;

export const MANIFEST_TYPES = [
  'application/vnd.oci.image.index.v1+json',
  'application/vnd.oci.image.manifest.v1+json',
  'application/vnd.docker.distribution.manifest.list.v2+json',
  'application/vnd.docker.distribution.manifest.v2+json',
];

const Text = z.string().nullish();
const Texts = z.array(z.string()).nullish();
const Keys = z.record(z.string(), z.unknown()).transform(Object.keys).optional().catch(undefined);

export const Descriptor = ImageBlob.extend({
  mediaType: z.string().max(255).default(''),
  artifactType: Text,
  annotations: z.record(z.string(), z.string()).nullish(),
  platform: z.object({ os: Text, architecture: Text, variant: Text }).nullish(),
});
export type Descriptor = z.infer<typeof Descriptor>;

/** Enough to tell the kinds of manifest apart, since the media type is optional. */
export const AnyManifest = z.object({ schemaVersion: z.int().optional(), manifests: z.unknown().optional() });

export const Index = z.object({ manifests: z.array(Descriptor).nullable() });

export const Manifest = z.object({ config: Descriptor, layers: z.array(Descriptor).nullish() });

export const Config = z.object({
  os: Text,
  architecture: Text,
  config: z
    .object({
      ...{ Env: Texts, WorkingDir: Text, User: Text, Entrypoint: Texts, Cmd: Texts, Shell: Texts, OnBuild: Texts },
      // No sandbox needs these, so a malformed one does not fail a pull.
      ExposedPorts: Keys,
      Volumes: Keys,
      Labels: z.record(z.string(), z.string()).optional().catch(undefined),
      StopSignal: z.string().optional().catch(undefined),
    })
    .nullish(),
  rootfs: z.object({ diff_ids: z.array(ImageBlob.shape.digest).nullish() }),
});
export type Config = z.infer<typeof Config>;

/** Undefined if the bytes are not JSON. */
export function parseJson(bytes: Buffer | string): unknown {
  try {
    return JSON.parse(bytes.toString().replace(/^\uFEFF/, ''));
  } catch {
    return undefined;
  }
}

/** `what` is such as `The manifest of ubuntu`. */
export function parseDocument<T>(schema: z.ZodType<T>, bytes: Buffer, what: string): T {
  const result = schema.safeParse(parseJson(bytes));
  if (result.success) return result.data;
  const path = result.error.issues[0]?.path.join('.');
  throw new AenvError('invalid', `${what} is malformed${path ? ` at ${quoted(path)}` : ''}; build the image again.`);
}

export const tooLarge = (what: string, maxBytes: number): AenvError =>
  new AenvError('invalid', `${what} is larger than the limit of ${maxBytes >> 20} MiB.`);
