import { z } from 'zod';
import { ERROR_KINDS } from './errors.ts';
import { Resources, Size } from './machine.ts';
import { SnapshotRef } from './manifest.ts';
import { HostName, Id } from './names.ts';
import { Egress, Ingress } from './network.ts';
import { TeamId } from './teams.ts';
import { VolumeMount } from './volumes.ts';

export const DEFAULT_TIMEOUT_SECONDS = 300;
export const MAX_TIMEOUT_SECONDS = 365 * 24 * 3600;
export const TimeoutSeconds = z.int().min(0).max(MAX_TIMEOUT_SECONDS);
export const MAX_FORKS = 100;
/** E2B's bounds: an hour to a hundred years. */
export const RetentionSeconds = z
  .int()
  .min(3600)
  .max(100 * MAX_TIMEOUT_SECONDS);

/**
 * `suspended` has no machine, as `paused`, but the platform chose that: clients see it running, and its TTL counts.
 * `transitions.ts` says which state follows which.
 */
export const SandboxState = z.enum([
  'starting',
  'running',
  'pausing',
  'paused',
  'resuming',
  'suspending',
  'suspended',
  'waking',
  'ended',
]);
export type SandboxState = z.infer<typeof SandboxState>;

export const ClientState = z.enum(['running', 'paused']);
export type ClientState = z.infer<typeof ClientState>;

/** A list shows ended sandboxes only when asked to. */
export const ListedState = z.enum([...ClientState.options, 'ended']);

/** What clients are told of each state. Undefined means that the sandbox does not exist for them. */
export const CLIENT_STATE: Record<SandboxState, ClientState | undefined> = {
  starting: undefined,
  running: 'running',
  pausing: 'running',
  paused: 'paused',
  resuming: 'paused',
  suspending: 'running',
  suspended: 'running',
  waking: 'running',
  ended: undefined,
};

/** `expired` is the end of a paused sandbox's retention. */
export const EndReason = z.enum([
  'killed',
  'timeout',
  'expired',
  'out-of-memory',
  'machine-failed',
  'host-lost',
  'start-failed',
]);
export type EndReason = z.infer<typeof EndReason>;

/** Whether its user asked for that end, at the time or in advance. */
export const isAskedFor = (reason: EndReason): boolean =>
  reason === 'killed' || reason === 'timeout' || reason === 'expired';

export const SandboxEnd = z.object({
  reason: EndReason,
  detail: z.string().optional(),
  /** Of a start that failed. */
  kind: z.enum(ERROR_KINDS).optional(),
});
export type SandboxEnd = z.infer<typeof SandboxEnd>;

/** What never changes about a sandbox. */
export const SandboxFacts = z.object({
  id: Id,
  teamId: TeamId.optional(),
  /** The name of the key that created or forked it. */
  key: z.string().optional(),
  templateId: Id,
  templateName: z.string().optional(),
  buildId: z.string().optional(),
  /** The sandbox that this one was forked from. */
  parent: Id.optional(),
  /** The sandbox of its team whose snapshot it started from, or whose checkpoint at that step. A fork has its parent's. */
  source: z.object({ sandboxId: Id, step: z.int().optional() }).optional(),
  startedAt: z.iso.datetime(),
  /** At its start. `resourcesOf` gives those of now. */
  resources: Resources,
  /** Its template's. */
  maxSize: Size.optional(),
  metadata: z.record(z.string(), z.string()),
  onTimeout: z.enum(['kill', 'pause', 'pause-disk']),
  /** Commands and files need no access token, as `secure: false` asks. */
  unsecured: z.boolean().optional(),
  /** From the metadata key `aenv.idleSeconds`. */
  idleSeconds: z.int().optional(),
  ingress: Ingress.optional(),
  /** From the metadata keys of these names, after `aenv.`, or else from the server's settings. */
  checkpoints: z.boolean().optional(),
  recordOutput: z.boolean().optional(),
  /** What it first started from, which is kept for diffs until its end. Absent in a sandbox that 0.1.0 began. */
  origin: SnapshotRef.optional(),
  /** Present if traffic resumes it from a pause: the TTL that it then gets. */
  autoResumeSeconds: z.int().optional(),
  volumeMounts: z.array(VolumeMount).optional(),
  /** The fleet had hooks at its create, so its workflow calls them. */
  hasHooks: z.boolean().optional(),
  /** For each of its boots. */
  kernelArguments: z.array(z.string()).optional(),
  /** Identifies the body of a request that had an idempotency key. */
  requestDigest: z.string().optional(),
});
export type SandboxFacts = z.infer<typeof SandboxFacts>;

/** The sandbox above it in its tree. */
export const ancestorOf = ({ parent, source }: SandboxFacts): string | undefined => parent ?? source?.sandboxId;

export const SandboxStatus = z.object({
  /** Rises with each change, so that a reader can tell which of two copies is newer. */
  revision: z.int(),
  state: SandboxState,
  endAt: z.iso.datetime(),
  /** When its latest run began: at its start, or a resume. Absent before its start, and in one that 0.1.0 began. */
  runStartedAt: z.iso.datetime().optional(),
  host: HostName,
  /** The other hosts that it has run on lately, the latest first. Each may hold a part of its record that is not stored yet. */
  formerHosts: z.array(HostName).optional(),
  /** What the current machine started from, or the next one will. */
  snapshot: SnapshotRef,
  /** Present while paused: whether memory was kept. */
  keptMemory: z.boolean().optional(),
  /** Present while paused, if the guest's agent did not answer then. */
  unresponsive: z.boolean().optional(),
  /** How long it is kept paused. Absent for ever. */
  retentionSeconds: z.int().optional(),
  /** When that is up. It counts only while paused. */
  expiresAt: z.iso.datetime().optional(),
  /** Present once a resume has booted it at another size. */
  size: Size.optional(),
  egress: Egress.optional(),
  /** Its `customExtensionParams`, encrypted. */
  sealedParams: z.string().optional(),
  end: SandboxEnd.optional(),
});
export type SandboxStatus = z.infer<typeof SandboxStatus>;

/** The memo of a sandbox's workflow, and its row in the index. */
export const Sandbox = z.object({ facts: SandboxFacts, status: SandboxStatus });
export type Sandbox = z.infer<typeof Sandbox>;

export const resourcesOf = (sandbox: { facts: Pick<SandboxFacts, 'resources'>; status: SandboxStatus }): Resources => ({
  ...sandbox.facts.resources,
  ...sandbox.status.size,
});

/** An idempotency key gives the same id again once Temporal has forgotten the first sandbox, so the time counts too. */
export interface StatusChange extends Pick<SandboxFacts, 'id' | 'startedAt'> {
  status: SandboxStatus;
}

/** Names a sandbox for good, as its id alone does not. */
export const uidOf = ({ id, startedAt }: Pick<SandboxFacts, 'id' | 'startedAt'>): string =>
  `${Date.parse(startedAt)}-${id}`;

/** The end of a sandbox whose workflow closed without recording one. */
export const ENDED_BY_OPERATOR: SandboxEnd = { reason: 'killed', detail: 'Its workflow was terminated or reset.' };
