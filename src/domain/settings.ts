import { z } from 'zod';
import { parseRange } from './address-range.ts';
import { AenvError } from './errors.ts';
import { VmmName } from './machine.ts';
import { describeIssues } from './record.ts';

const PORT_MESSAGE = 'must be a port from 1 to 65535';
const Port = z.coerce.number(PORT_MESSAGE).int(PORT_MESSAGE).min(1, PORT_MESSAGE).max(65_535, PORT_MESSAGE);

const COUNT_MESSAGE = 'must be a whole number above 0';
const Count = z.coerce.number(COUNT_MESSAGE).int(COUNT_MESSAGE).min(1, COUNT_MESSAGE);

const Whole = z.coerce.number('must be a whole number').int('must be a whole number').min(0, 'must not be negative');

const Address = z.union([z.ipv4(), z.ipv6()], 'must be an IP address');

const Range = z.cidrv4('must be an IPv4 range such as 10.200.0.0/16').transform(parseRange);

const Resolver = z.string().refine((text) => {
  const [, address = text, port = '53'] = /^([\d.]+):(\d+)$/.exec(text) ?? [];
  return Address.safeParse(address).success && Port.safeParse(port).success;
}, 'must be IP addresses, such as 10.0.0.2 or 10.0.0.2:5353');

const SIZE = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|b)?$/i;

/** Units are powers of 1,024, however they are spelled. */
const Bytes = z
  .string()
  .regex(SIZE, 'must be a size such as 512MiB or 20GiB')
  .transform((text) => {
    const [, number, unit = ' '] = SIZE.exec(text.toLowerCase()) ?? [];
    return Math.floor(Number(number) * 1024 ** ' kmgt'.indexOf(unit));
  })
  .pipe(z.int().positive());

const commaSeparated = <T>(item: z.ZodType<T, string>): z.ZodType<T[], string> =>
  z
    .string()
    .transform((text) => text.split(',').map((part) => part.trim()))
    .pipe(z.array(item));

/** Each is read from the environment variable of its name: `temporalPort` from `AENV_TEMPORAL_PORT`. */
const Settings = z.object({
  home: z.string().default('/var/lib/aenv'),
  cacheDir: z.string().default('/var/cache/aenv'),
  bind: Address.default('127.0.0.1'),
  allowPlainHttp: z.stringbool('must be true or false').default(false),
  port: Port.default(8000),
  workerAddress: Address.optional(),
  workerPort: Port.default(8001),
  temporalPort: Port.default(7233),
  temporalUiPort: Port.default(8233),
  temporalUiUrl: z
    .url({ protocol: /^https?$/, error: 'must be a URL such as https://temporal.example.com' })
    .optional(),
  clusterSecret: z.string().min(32, 'must have at least 32 characters; `openssl rand -hex 32` makes one').optional(),
  apiKey: z
    .string()
    .regex(/^[\x21-\x7e]+$/, 'must be printable ASCII without spaces')
    .optional(),
  domain: z
    .string()
    .regex(/^[a-z0-9.-]+(:\d+)?$/, 'must be a lower-case host name, with a port if needed')
    .optional(),
  vmm: z.enum(['auto', ...VmmName.options]).default('auto'),
  firecracker: z.string().optional(),
  kernel: z.string().optional(),
  kernelArguments: z
    .string()
    .regex(/^[\x20-\x7e]{0,1024}$/, 'must be one line of at most 1,024 characters')
    .transform((line) => line.split(' ').filter(Boolean))
    .default([]),
  networkRange: Range.refine(({ size }) => size >= 16 && size <= 2 ** 24, 'must be from /8 to /28').optional(),
  allowedRanges: commaSeparated(Range).default([]),
  dnsServers: commaSeparated(Resolver).optional(),
  registryMirror: z.string().optional(),
  maxLayerBytes: Bytes.optional(),
  store: z.string().optional(),
  s3Endpoint: z.url({ protocol: /^https?$/, error: 'must be a URL such as https://s3.example.com' }).optional(),
  cacheSize: Bytes.prefault('10GiB'),
  maxSandboxes: Count.default(4_000),
  maxGuestMemory: Bytes.optional(),
  poolMemory: z.union([z.literal('0').transform(Number), Bytes], 'must be 0 or a size such as 2GiB').optional(),
  spareVmms: Whole.default(0),
  idleSeconds: Whole.default(0),
  hostLostSeconds: Count.min(3, 'must be at least 3').default(300),
  persistAttempts: Count.default(15),
  gcIntervalSeconds: Count.default(600),
  gcGraceSeconds: Count.default(3_600),
  logLevel: z.enum(['debug', 'info', 'warn', 'error']).default('info'),
});
export type Settings = z.infer<typeof Settings>;

const variableOf = (key: PropertyKey): string => `AENV_${String(key).replace(/[A-Z]/g, '_$&').toUpperCase()}`;

function requireSafeBinding(settings: Settings): Settings {
  if (settings.allowPlainHttp || /^(127\.|::1$)/.test(settings.bind)) return settings;
  const remedy = 'put a proxy with TLS in front and set AENV_ALLOW_PLAIN_HTTP=true';
  throw new AenvError('invalid', `AENV_BIND: keys would cross the network as plain HTTP; ${remedy}.`);
}

/** An empty variable counts as unset. */
export function parseSettings(environment: Record<string, string | undefined>): Settings {
  const given = Object.keys(Settings.shape).map((key) => [key, environment[variableOf(key)] || undefined]);
  const parsed = Settings.safeParse(Object.fromEntries(given));
  if (parsed.success) return requireSafeBinding(parsed.data);
  const issues = parsed.error.issues.map((issue) => ({ ...issue, path: issue.path.slice(0, 1).map(variableOf) }));
  throw new AenvError('invalid', `${describeIssues(new z.ZodError(issues))}.`);
}
