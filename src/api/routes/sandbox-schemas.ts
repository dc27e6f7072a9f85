import { z } from 'zod';
import { ClientState, MAX_FORKS, TimeoutSeconds } from '../../domain/sandbox.ts';
import { MAX_METADATA_PAIRS } from '../../domain/search-attributes.ts';
import { Paging } from './paging.ts';

const MAX_METADATA_BYTES = 32 * 1024;
const MAX_ENV_BYTES = 256 * 1024;

const fitsIn = (bytes: number) => (value: unknown) => Buffer.byteLength(JSON.stringify(value)) <= bytes;

/** zod drops this key without a word. */
const StringMap = z
  .unknown()
  .refine((map) => !Object.hasOwn(Object(map) as object, '__proto__'), 'must not have the key __proto__')
  .pipe(z.record(z.string(), z.string()));

const Metadata = StringMap.refine(
  (pairs) => Object.keys(pairs).length <= MAX_METADATA_PAIRS,
  `must have at most ${MAX_METADATA_PAIRS} keys`,
).refine(fitsIn(MAX_METADATA_BYTES), `must be at most ${MAX_METADATA_BYTES} bytes as JSON`);

const EnvVars = StringMap.refine(
  (env) => Object.entries(env).every(([name, value]) => /^[^=\0]+$/.test(name) && !value.includes('\0')),
  'a name must not be empty or hold "=", and neither a name nor a value may hold NUL',
).refine(fitsIn(MAX_ENV_BYTES), `must be at most ${MAX_ENV_BYTES} bytes as JSON`);

/** A machine keeps the size that its template was built with. */
const Size = z.object({ cpuCount: z.int().nullish(), memoryMB: z.int().nullish() });
export type Size = z.infer<typeof Size>;

// No body is strict, because newer SDKs add fields. Python sends null for what is unset.
export const CreateBody = Size.extend({
  templateID: z.string().min(1).max(512),
  timeout: TimeoutSeconds.nullish(),
  metadata: Metadata.nullish(),
  envVars: EnvVars.nullish(),
  secure: z.boolean().nullish(),
  autoPause: z.boolean().nullish(),
  autoPauseMemory: z.boolean().nullish(),
  pausedRetentionSeconds: z.int().nullish(),
  autoResume: z.object({ enabled: z.boolean() }).nullish(),
  allow_internet_access: z.boolean().nullish(),
  network: z.record(z.string(), z.unknown()).nullish(),
  volumeMounts: z.array(z.unknown()).nullish(),
  iam: z.unknown().optional(),
  mcp: z.unknown().optional(),
});
export type CreateBody = z.infer<typeof CreateBody>;

export const IdleMetadata = z.object({
  metadata: z.object({
    'aenv.idleSeconds': z
      .string()
      .regex(/^\d{1,8}$/, 'must be a whole number of seconds')
      .transform(Number)
      .optional(),
  }),
});

export const IdempotencyHeaders = z.object({
  'idempotency-key': z
    .string()
    .regex(/^[a-z0-9-]{1,255}$/, 'must be 1 to 255 lower-case letters, digits and hyphens')
    .optional(),
});

export const ConnectBody = Size.extend({ timeout: TimeoutSeconds.nullish(), memory: z.boolean().nullish() });
export const ResumeBody = ConnectBody.extend({ autoPause: z.boolean().nullish() });
export const PauseBody = z.object({ memory: z.boolean().nullish(), requireHealthyGuest: z.boolean().nullish() });
export const TimeoutBody = z.object({ timeout: TimeoutSeconds });
export const RefreshBody = z.object({ duration: TimeoutSeconds.nullish() });
export const ForkBody = z.object({
  count: z.int().min(1).max(MAX_FORKS).nullish(),
  timeout: TimeoutSeconds.nullish(),
});

/** The SDKs percent-encode each key and value, and then encode the pairs as a form. */
const MetadataFilter = z.string().transform((form, context) => {
  try {
    return Object.fromEntries([...new URLSearchParams(form)].map((pair) => pair.map(decodeURIComponent))) as Record<
      string,
      string
    >;
  } catch {
    context.addIssue('must be percent-encoded key=value pairs');
    return z.NEVER;
  }
});

const States = z
  .union([z.string(), z.array(z.string())])
  .transform((given) => [given].flat().flatMap((part) => part.split(',').filter(Boolean)))
  .pipe(z.array(ClientState));

export const ListQuery = Paging.extend({
  state: States.optional(),
  template: z.string().optional(),
  metadata: MetadataFilter.default({}),
  startedAfter: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
  nextToken: z
    .string()
    .regex(/^\d{1,15}-[a-z0-9]{20}$/, 'must come from the X-Next-Token of an earlier page')
    .transform((token) => ({ time: parseInt(token), id: token.slice(-20) }))
    .optional(),
});
