// To add a setting, add one line to its group, and run `npm run settings-page`, which rewrites docs/settings.md.
// `spareVmms` is then `spare_vmms` in the file, AENV_SPARE_VMMS and --spare-vmms. A message anywhere may name the
// variable: the server's commands put the user's own spelling in its place.
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { FIRST_VMM_UID, KernelArguments, VmmName } from '../../domain/machine.ts';
import { describeIssues } from '../../domain/record.ts';
import {
  Address,
  Bytes,
  commaSeparated,
  Count,
  Path,
  PathOrUrl,
  Port,
  Range,
  Resolver,
  Switch,
  Whole,
} from './values.ts';

const webUrl = (example: string): z.ZodURL =>
  z.url({ protocol: /^https?$/, error: `must be a URL such as ${example}` });

const Secret = z.string().min(32, 'must have at least 32 characters; `openssl rand -hex 32` makes one');
const ApiKey = z.string().regex(/^[\x21-\x7e]+$/, 'must be printable ASCII without spaces');
const DatabaseUrl = z.url({
  protocol: /^postgres(ql)?$/,
  error: 'must be a URL such as postgres://aenv:password@db.internal/aenv, with the password percent-encoded',
});
const Domain = z.string().regex(/^[a-z0-9.-]+(:\d+)?$/, 'must be a lower-case host name, with a port if needed');
const CgroupPath = z
  .string()
  .regex(/^(\/\w[\w.@:-]*)+$/, 'must be a path from the top of the cgroup hierarchy, such as /aenv');
const NetworkRange = Range.refine(({ size }) => size >= 16 && size <= 2 ** 24, 'must be from /8 to /28');
const AnyRange = z.union([z.cidrv4(), z.cidrv6()], 'must be ranges such as 10.1.2.0/24 or fd00:1::/64');
const BytesOrZero = z.union([z.literal('0').transform(Number), Bytes], 'must be 0 or a size such as 2GiB');

// prettier-ignore
const EVERY_ROLE = {
  home: Path.default('/var/lib/aenv').describe("The directory for this server's state, called its home"),
  cacheDir: Path.default('/var/cache/aenv').describe('Where [set-up](setup.md) caches what it downloads and builds'),
  store: PathOrUrl.optional().describe('The [store](storage.md): a directory or `s3://bucket/prefix`. By default `store` in the home'),
  s3Endpoint: webUrl('https://s3.example.com').optional().describe('The URL of an S3 server other than AWS'),
  clusterSecret: Secret.optional().describe('The secret that a whole [fleet](fleet.md) shares, at least 32 characters long. By default read from `secrets/cluster-secret` in the home'),
  logLevel: z.enum(['debug', 'info', 'warn', 'error']).default('info').describe('`debug`, `info`, `warn` or `error`'),
};

// prettier-ignore
const OPERATIONS = {
  tlsCert: Path.optional().describe('A PEM certificate with its chain, for [TLS](operations.md#tls). Reloaded when the file changes'),
  tlsKey: Path.optional().describe("The certificate's PEM private key, without a passphrase"),
  tlsCa: Path.optional().describe("The PEM certificate of the CA that signs hosts' certificates. If set, every host must present a certificate"),
  metricsPort: Port.optional().describe('The port that serves `/metrics` for [Prometheus](operations.md#metrics). Off by default'),
  metricsBind: Address.default('127.0.0.1').describe('The address that the metrics port listens on. It has no authentication'),
};

// prettier-ignore
const API_SERVER = {
  bind: Address.default('127.0.0.1').describe('The address that the API server listens on'),
  port: Port.default(8000).describe('The port for the API and for traffic to sandboxes'),
  maxConnections: Count.default(50_000).describe('The maximum number of open connections, to the API and to sandboxes. Further ones get a 503'),
  allowPlainHttp: Switch.default(false).describe('Allows listening on a non-loopback address without TLS, as behind a proxy that terminates TLS'),
  apiKey: ApiKey.optional().describe('The root [API key](operations.md#api-keys). Older SDKs require `e2b_` followed by hexadecimal digits. By default read from `secrets/api-key` in the home'),
  databaseUrl: DatabaseUrl.optional().describe("The fleet's PostgreSQL database, as `postgres://user:password@host/database`. By default `aenv serve` uses SQLite in the home"),
  domain: Domain.optional().describe("The [domain](domain.md) of `api.<domain>` and `<port>-<id>.<domain>`, with a port unless that is 443. By default `localhost:<port>`"),
  webhookAllowedRanges: commaSeparated(AnyRange).default([]).describe('A list of normally blocked IPv4 or IPv6 ranges, such as private networks, that [webhooks](webhooks.md#where-a-webhook-may-point) may reach'),
  allowedBootArguments: commaSeparated(z.string().min(1)).default([]).describe("A list of prefixes. Words of a create's [`extraBootArgs`](hooks.md#boot-arguments) that have none of them are dropped"),
  usageKeepSeconds: Count.default(400 * 86_400).describe('How long [usage and the audit log](usage.md) are kept'),
  temporalUiUrl: webUrl('https://temporal.example.com').optional().describe("The URL of Temporal UI, for the link in a sandbox's events. By default the embedded UI"),
};

// prettier-ignore
const TIMELINE = {
  checkpoints: Switch.default(false).describe('Gives [checkpoints](timeline.md#checkpoints) to each new sandbox whose metadata does not say otherwise. For API servers'),
  recordKeepSeconds: Count.default(30 * 86_400).describe("How long a sandbox's [record](timeline.md#the-record) is kept after its end. For API servers"),
  checkpointKeepSeconds: Count.default(86_400).describe("How long a sandbox's checkpoints are kept after its end, but no longer than its record. For API servers"),
  recordSteps: Switch.default(true).describe('If false, steps are recorded only for sandboxes with checkpoints. For workers'),
};

// prettier-ignore
const MACHINES = {
  vmm: z.enum(['auto', ...VmmName.options]).default('auto').describe('`auto`, `firecracker` or `qemu`; see [machines](machines.md)'),
  firecracker: Path.optional().describe('The path of the Firecracker binary. By default the one on `PATH`, or else the pinned release'),
  jailer: Path.optional().describe("The path of Firecracker's jailer, from the same release. By default the one next to Firecracker"),
  kernel: Path.optional().describe("The path of the guest kernel, an uncompressed `vmlinux`. By default Debian's cloud kernel"),
  kernelArguments: KernelArguments.default([]).describe('Extra guest kernel arguments. They apply to new boots, not to existing snapshots'),
  customExtensionUrl: webUrl('http://127.0.0.1:9000').optional().describe('The service whose [hooks](hooks.md) are called at each start and stop of a machine. Give all hosts the same'),
  diskExport: z.enum(['auto', 'ublk', 'fuse']).default('auto').describe('`auto`, `ublk` or `fuse`; see [disk exports](layers.md#disk-exports)'),
  cgroupParent: CgroupPath.optional().describe("The parent of [machines' cgroups](machines.md#cgroups). By default `/aenv` for Firecracker, and no cgroups for QEMU"),
  firstVmmUid: Count.max(2 ** 31 - 2 ** 22 - 1, 'must leave room for every pid below 2^31').default(FIRST_VMM_UID).describe('Each VMM runs with this number plus its pid as its uid and gid'),
  diskBandwidth: Bytes.optional().describe("Each machine's disk limit in bytes per second. Firecracker only; unlimited by default"),
  diskIops: Count.optional().describe("Each machine's disk limit in requests per second. Firecracker only; unlimited by default"),
  networkBandwidth: Bytes.optional().describe("Each machine's network limit in bytes per second, in each direction. Firecracker only; unlimited by default"),
};

// prettier-ignore
const CAPACITY = {
  maxSandboxes: Count.default(4_000).describe('The maximum number of machines on the host, including warm ones'),
  maxGuestMemory: Bytes.optional().describe("The maximum total of guests' memory sizes. By default 12 times the host's memory"),
  poolMemory: BytesOrZero.optional().describe("The memory budget for [warm machines](performance.md#warm-machines), counted at 48 MiB each; `0` disables them. By default 5% of the host's memory"),
  spareVmms: Whole.default(2).describe('The number of [spare VMM processes](performance.md#spare-vmms) kept ready to restore a snapshot'),
  trafficThreads: Whole.optional().describe('The number of [threads](performance.md#traffic-threads) that carry commands, files and ports; `0` leaves them to the main thread. By default one for each 4 CPUs, up to 8'),
  idleSeconds: Whole.optional().describe('The default time after which an [idle sandbox](api.md#idle-sandboxes) is suspended; `0` means never. If unset, sandboxes are suspended only to make room'),
};

// prettier-ignore
const NETWORK = {
  networkRange: NetworkRange.optional().describe('The [address range](networking.md#the-host) from which each machine takes one address. By default an unused range, such as `10.200.0.0/16`'),
  allowedRanges: commaSeparated(Range).default([]).describe('A list of normally blocked ranges, such as private networks, that guests may reach. API servers need it too, to accept an [egress proxy](networking.md#egress-proxy) there'),
  dnsServers: commaSeparated(Resolver).optional().describe('A list of upstream servers for the built-in DNS resolver. By default those in `/etc/resolv.conf`'),
  egressCa: Path.optional().describe('A PEM file of certificate authorities that may vouch for the servers of [header rules](secrets.md#trust), beside the public ones'),
};

// prettier-ignore
const STORAGE = {
  cacheSize: Bytes.prefault('10GiB').describe("The size limit of the host's [cache](storage.md#space-on-a-host) of the store"),
  volumesDir: Path.optional().describe('The [folder that holds volumes](volume-server.md#the-folder). In a fleet it must be on a file system that all hosts share, and without it there are no volumes. For `aenv serve`, by default `volumes` in the home'),
  registryMirror: z.string().optional().describe('A registry to use instead of Docker Hub; see [images](images.md)'),
  maxLayerBytes: Bytes.optional().describe('The maximum decompressed size of one image layer. By default 100 GiB'),
  persistAttempts: Count.default(15).describe('Upload attempts before a snapshot is marked `failed`. 15 attempts take about 10 minutes'),
  gcIntervalSeconds: Count.default(600).describe('The time between [garbage collection](storage.md#garbage-collection) passes'),
  gcGraceSeconds: Count.default(3_600).describe('How long an object must be unused before garbage collection deletes it'),
};

// prettier-ignore
const SERVE = {
  localTls: Switch.default(false).describe('Serves TLS with a certificate of its own, to [try a domain on one machine](domain.md#on-one-machine). The domain is then `aenv.localhost:<port>` by default'),
  temporalPort: Port.default(7233).describe('The gRPC port of the embedded Temporal, on loopback'),
  temporalUiPort: Port.default(8233).describe('The port of Temporal UI, on loopback'),
};

// prettier-ignore
const FLEET = {
  workerAddress: Address.optional().describe('The address on which a worker listens for API servers and other workers. By default the local address that it uses to reach Temporal'),
  workerPort: Port.default(8001).describe('The port on which a worker listens'),
  kubernetesNode: z.string().regex(/^[a-z0-9][a-z0-9.-]{0,252}$/, "must be a node's name").optional().describe("The Kubernetes node that a worker's pod runs on. The worker then [keeps autoscalers off it](fleet.md#autoscaling) while it is busy, and drains before it stops"),
  hostLostSeconds: Count.min(3, 'must be at least 3').default(300).describe('How long an unresponsive host is probed before it is [declared lost](fleet.md#losing-a-host)'),
};

/** By the headings of the reference page. */
export const SETTING_GROUPS: Record<string, Record<string, z.ZodType>> = {
  'Every role': EVERY_ROLE,
  'TLS and metrics, in every role': OPERATIONS,
  'The API server': API_SERVER,
  'Records and checkpoints': TIMELINE,
  "A host's machines": MACHINES,
  "A host's capacity": CAPACITY,
  "A host's network": NETWORK,
  "A host's storage": STORAGE,
  'Only `aenv serve`': SERVE,
  'Only a fleet': FLEET,
};

const Settings = z.object({
  ...EVERY_ROLE,
  ...OPERATIONS,
  ...API_SERVER,
  ...TIMELINE,
  ...MACHINES,
  ...CAPACITY,
  ...NETWORK,
  ...STORAGE,
  ...SERVE,
  ...FLEET,
});
export type Settings = z.infer<typeof Settings>;

export const variableOf = (key: PropertyKey): string => `AENV_${String(key).replace(/[A-Z]/g, '_$&').toUpperCase()}`;

const LOOPBACK = /^(127\.|::1$)/;

function requireLocal({ tlsCert, tlsCa, bind, domain }: Settings): void {
  const wrong = (fault: string): AenvError => new AenvError('invalid', `AENV_LOCAL_TLS: ${fault}.`);
  if (tlsCert ?? tlsCa)
    throw wrong(`makes its own certificate; unset it, or ${tlsCert ? 'AENV_TLS_CERT' : 'AENV_TLS_CA'}`);
  if (!LOOPBACK.test(bind)) throw wrong('serves only this machine; unset AENV_BIND, or set AENV_TLS_CERT instead');
  if (domain !== undefined && !/^[^.]+(\.[^.:]+)+(:\d+)?$/.test(domain)) {
    throw wrong('clients refuse a wildcard under a single label; give AENV_DOMAIN two, as in aenv.localhost');
  }
}

function requireSafeBinding(settings: Settings): Settings {
  const { tlsCert, tlsKey } = settings;
  if (!tlsCert !== !tlsKey) {
    const [given, missing] = (tlsCert ? ['tlsCert', 'tlsKey'] : ['tlsKey', 'tlsCert']).map(variableOf);
    throw new AenvError('invalid', `${given}: TLS needs a certificate and its key; set ${missing} too.`);
  }
  if (settings.localTls) requireLocal(settings);
  if (tlsCert || settings.allowPlainHttp || LOOPBACK.test(settings.bind)) return settings;
  const remedy = 'set AENV_TLS_CERT and AENV_TLS_KEY, or behind a proxy with TLS set AENV_ALLOW_PLAIN_HTTP to true';
  throw new AenvError('invalid', `AENV_BIND: keys would cross the network as plain HTTP; ${remedy}.`);
}

/** Takes each value by the name of its variable. An empty one counts as unset. */
export function parseSettings(variables: Record<string, string | undefined>): Settings {
  const given = Object.keys(Settings.shape).map((key) => [key, variables[variableOf(key)] || undefined]);
  const parsed = Settings.safeParse(Object.fromEntries(given));
  if (parsed.success) return requireSafeBinding(parsed.data);
  const issues = parsed.error.issues.map((issue) => ({ ...issue, path: issue.path.slice(0, 1).map(variableOf) }));
  throw new AenvError('invalid', `${describeIssues(new z.ZodError(issues))}.`);
}
