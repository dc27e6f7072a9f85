import { z } from 'zod';

export const MAX_SECRETS = 200;
export const MAX_VALUE_BYTES = 64 * 1024;
/** Of all values and metadata of a team, which hosts read as one record. */
export const MAX_TEAM_BYTES = 1024 * 1024;

const MAX_METADATA_KEYS = 32;
const MAX_METADATA_KEY_BYTES = 128;
const MAX_METADATA_VALUE_BYTES = 1024;
const MAX_METADATA_BYTES = 8192;

export const SECRET_ID_PREFIX = 'sec_';
export const PLACEHOLDER_OPENING = '${e2b.secrets.';
/** A placeholder holds a secret's reference: its name, or this and a random text. */
export const RANDOMIZED_PREFIX = 'v2.';

export const placeholderOf = (reference: string): string => `${PLACEHOLDER_OPENING}${reference}}`;

export const isRandomized = (reference: string): boolean => /^v2\.[\w-]{1,128}$/.test(reference);

const textOf = (maxBytes: number): z.ZodString =>
  z.string().refine((text) => Buffer.byteLength(text) <= maxBytes, `must be at most ${maxBytes} bytes`);

export const SecretName = z
  .string()
  .regex(/^[\w-]{1,128}$/, 'must be 1 to 128 letters, digits, "-" and "_"')
  .toLowerCase()
  .refine((name) => !name.startsWith(SECRET_ID_PREFIX), `must not begin with ${SECRET_ID_PREFIX}, as ids do`);

export const SecretValue = textOf(MAX_VALUE_BYTES);

export const metadataBytes = (metadata: Record<string, string>): number =>
  Buffer.byteLength(Object.entries(metadata).flat().join(''));

export const SecretMetadata = z
  .record(z.string(), textOf(MAX_METADATA_VALUE_BYTES))
  .refine((pairs) => Object.keys(pairs).length <= MAX_METADATA_KEYS, `must have at most ${MAX_METADATA_KEYS} keys`)
  .refine(
    (pairs) => Object.keys(pairs).every((key) => Buffer.byteLength(key) <= MAX_METADATA_KEY_BYTES),
    `a key must be at most ${MAX_METADATA_KEY_BYTES} bytes`,
  )
  .refine((pairs) => metadataBytes(pairs) <= MAX_METADATA_BYTES, `must be at most ${MAX_METADATA_BYTES} bytes in all`);

/** All that is ever shown of a secret. */
export const SecretView = z
  .object({
    secretID: z.string(),
    name: z.string(),
    currentVersion: z.int(),
    metadata: z.record(z.string(), z.string()),
    createdAt: z.iso.datetime(),
    updatedAt: z.iso.datetime(),
    randomizedPlaceholder: z.boolean(),
    placeholder: z
      .string()
      .optional()
      .describe('What a header rule names it by. Not for a read-only key, or after an update'),
  })
  .meta({ id: 'Secret' });
export type SecretView = z.infer<typeof SecretView>;
