import { z } from 'zod';
import { CreateDrives } from '../../domain/drives.ts';
import { ExtensionParams } from '../../domain/extension.ts';
import type { Size } from '../../domain/machine.ts';
import { EndReason, ListedState, MAX_FORKS, RetentionSeconds, TimeoutSeconds } from '../../domain/sandbox.ts';
import { MAX_METADATA_PAIRS } from '../../domain/search-attributes.ts';
import { lettersOf } from '../http/near-misses.ts';
import { SizeFields } from '../templates/schemas.ts';
import { ExtraBootArgs } from './extension.ts';
import { withEveryKey } from './maps.ts';
import { NetworkBody } from './network.ts';
import { CommaList, pageToken, Paging, Time } from './paging.ts';
import { MountsBody } from './volume-mounts.ts';

/** E2B's default on the routes from before `/v2`. */
export const LEGACY_TIMEOUT_SECONDS = 15;
const MAX_METADATA_BYTES = 32 * 1024;
const MAX_ENV_BYTES = 256 * 1024;

const fitsIn = (bytes: number) => (value: unknown) => Buffer.byteLength(JSON.stringify(value)) <= bytes;

const StringMap = withEveryKey(z.record(z.string(), z.string()));

const Flag = z.enum(['true', 'false'], 'must be true or false').transform((text) => text === 'true');

/** The keys of a sandbox's metadata that change what it does. */
export const MetadataOptions = z.object({
  'aenv.idleSeconds': z
    .string()
    .regex(/^\d{1,8}$/, 'must be a whole number of seconds')
    .transform(Number)
    .optional(),
  'aenv.checkpoints': Flag.optional(),
  'aenv.recordOutput': Flag.optional(),
});
const OPTION_KEYS = Object.keys(MetadataOptions.shape);

const Metadata = StringMap.superRefine((pairs, context) => {
  for (const key of Object.keys(pairs)) {
    const meant = OPTION_KEYS.find((option) => option !== key && lettersOf(option) === lettersOf(key));
    if (meant) context.addIssue(`has a key that would have no effect; write ${meant}`);
  }
})
  .refine((pairs) => Object.keys(pairs).length <= MAX_METADATA_PAIRS, `must have at most ${MAX_METADATA_PAIRS} keys`)
  .refine(fitsIn(MAX_METADATA_BYTES), `must be at most ${MAX_METADATA_BYTES} bytes as JSON`);

const EnvVars = StringMap.refine(
  (env) => Object.entries(env).every(([name, value]) => /^[^=\0]+$/.test(name) && !value.includes('\0')),
  'a name must not be empty or hold "=", and neither a name nor a value may hold NUL',
).refine(fitsIn(MAX_ENV_BYTES), `must be at most ${MAX_ENV_BYTES} bytes as JSON`);

const WantedSize = z.object({ cpuCount: z.int().nullish(), memoryMB: z.int().nullish() });

export const wantedSize = ({ cpuCount, memoryMB }: z.infer<typeof WantedSize>): Partial<Size> => ({
  cpuCount: cpuCount ?? undefined,
  memoryMiB: memoryMB ?? undefined,
});

const unsupported = <T extends z.ZodType>(schema: T): z.ZodOptional<z.ZodNullable<T>> =>
  schema.nullish().describe('Not supported');

const Timeout = TimeoutSeconds.describe('Seconds from now until the sandbox expires');
export const KeepsMemory = z
  .boolean()
  .nullish()
  .describe('False keeps only the disk, so that the next start is a boot');

const Retention = RetentionSeconds.nullable().describe('How long it is kept once paused. Null is for ever');

const AutoResume = z.object({ enabled: z.boolean() });

// Python sends null for what is unset.
export const CreateBody = SizeFields.extend({
  templateID: z.string().min(1).max(512).describe("A template's or a snapshot's id or name, or an image"),
  timeout: Timeout.nullish(),
  metadata: Metadata.nullish().describe(`These keys are options: ${OPTION_KEYS.join(', ')}`),
  envVars: EnvVars.nullish(),
  secure: z.boolean().nullish().describe('False lets commands and files do without the access token'),
  autoPause: z.boolean().nullish().describe('Expiry pauses the sandbox, and does not kill it'),
  autoPauseMemory: KeepsMemory,
  pausedRetentionSeconds: Retention.optional(),
  autoResume: AutoResume.nullish().describe('Traffic resumes the sandbox from a pause'),
  allow_internet_access: z.boolean().nullish(),
  network: NetworkBody.nullish(),
  attachedDrives: CreateDrives.nullish().describe('Only with an image. A template has those that it was built with'),
  volumeMounts: MountsBody.nullish().describe('Volumes by their names'),
  customExtensionParams: ExtensionParams.nullish().describe("For the operator's extension, in place of the snapshot's"),
  iam: unsupported(z.unknown()),
  mcp: unsupported(z.unknown()),
}).meta({ id: 'NewSandbox' });
export type CreateBody = z.infer<typeof CreateBody>;

export const ColdBody = CreateBody.omit({ templateID: true }).extend({
  image: z.string().min(1).max(512),
  extraBootArgs: ExtraBootArgs.nullish().describe('Words that the operator does not allow are dropped'),
  autoResume: AutoResume.strict().nullish(),
  network: NetworkBody.strict().nullish(),
});

export const IdempotencyHeaders = z.object({
  'idempotency-key': z
    .string()
    .regex(/^[a-z0-9-]{1,255}$/, 'must be 1 to 255 lower-case letters, digits and hyphens')
    .optional(),
});

export const ConnectBody = WantedSize.extend({
  timeout: Timeout.nullish(),
  memory: z.boolean().nullish().describe('False boots a paused sandbox from its disk'),
});
export type ConnectBody = z.infer<typeof ConnectBody>;

export const ResumeBody = ConnectBody.extend({ autoPause: z.boolean().nullish() });
export const PauseBody = z.object({
  memory: KeepsMemory,
  requireHealthyGuest: z.boolean().nullish().describe('A guest that does not answer runs on, and the call gets a 503'),
});
export const RetentionBody = z.object({ pausedRetentionSeconds: Retention });
export const TimeoutBody = z.object({ timeout: Timeout });
export const RefreshBody = z.object({ duration: Timeout.nullish() });
export const ForkBody = z.object({
  count: z.int().min(1).max(MAX_FORKS).nullish(),
  timeout: Timeout.nullish(),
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

export const ListQuery = Paging.extend({
  state: CommaList.pipe(z.array(ListedState))
    .optional()
    .describe('Of running, paused and ended, with commas between. By default the first two'),
  endReason: CommaList.pipe(z.array(EndReason)).optional().describe('With commas between'),
  endedAfter: Time.optional(),
  endedBefore: Time.optional(),
  template: z.string().optional(),
  allTeams: Flag.optional().describe('For the root key'),
  metadata: MetadataFilter.default({}).describe('A form of percent-encoded keys and values, all of which must match'),
  startedAfter: Time.optional(),
  startedBefore: Time.optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
  nextToken: pageToken(/^\d{1,15}-[a-z0-9]{20}$/)
    .transform((token) => ({ time: parseInt(token), id: token.slice(-20) }))
    .optional(),
});
