import { z } from 'zod';
import { Size } from '../machine.ts';
import type { GuestConfig } from '../manifest.ts';
import { Id, SnapshotId } from '../names.ts';
import { Egress, Ingress } from '../network.ts';
import { type SandboxEnd, SandboxStatus } from '../sandbox.ts';
import { TeamId } from '../teams.ts';
import { VolumeMount } from '../volumes.ts';

/** Names one machine: a sandbox has a new epoch each time that it starts. */
export interface MachineRef {
  id: string;
  epoch: number;
}

/** The type of the event that the sandbox's history shows for a request. */
const Purpose = z.enum(['start', 'pause', 'resume', 'suspend', 'wake', 'snapshot', 'fork', 'rollback', 'move']);
export type Purpose = z.infer<typeof Purpose>;

export const StartRequest = z.object({
  id: Id,
  teamId: TeamId.optional(),
  epoch: z.int(),
  purpose: Purpose.optional(),
  snapshotId: SnapshotId,
  /** Shown to commands as `E2B_TEMPLATE_ID`. */
  templateId: z.string(),
  /** Encrypted variables, added to those of the snapshot. */
  sealedEnv: z.string().optional(),
  unsecured: z.boolean().optional(),
  ingress: Ingress.optional(),
  egress: Egress.optional(),
  volumeMounts: z.array(VolumeMount).optional(),
  sealedParams: z.string().optional(),
  /** For a boot, after the host's own. */
  kernelArguments: z.array(z.string()).optional(),
  /** Boot from the snapshot's disk, and ignore its memory. */
  boot: z.boolean().optional(),
  /** For a boot, in place of the snapshot's. */
  size: Size.optional(),
  /** It has just left this host and could not go on, so it gets its place back even if the host is full or draining. */
  returning: z.boolean().optional(),
  /** For a build that tries again while the host is full. That of `base` does not, and is always admitted. */
  waitsForRoom: z.boolean().optional(),
  /** The snapshot is a template's, which may run for a moment before anyone has asked for it. */
  pooled: z.boolean().optional(),
  /** How long it may be idle before it is suspended. 0 is for ever. @default the host's setting */
  idleSeconds: z.int().optional(),
  checkpoints: z.boolean().optional(),
  recordOutput: z.boolean().optional(),
  /** For a rollback: what its user called the snapshot. */
  rollbackTo: z.string().optional(),
  /** When the workflow first asked, and whether it may have asked before this. */
  askedAt: z.number().optional(),
  repeated: z.boolean().optional(),
  /** The call that asked for this, and the status that the workflow recorded for it. `Done` returns that status. */
  requestId: z.string().optional(),
  intent: SandboxStatus.optional(),
});
export type StartRequest = z.infer<typeof StartRequest>;

/** A create that is about to be asked for. */
export const ReserveRequest = StartRequest.pick({ id: true, snapshotId: true, pooled: true, boot: true }).extend({
  resources: Size,
});
export type ReserveRequest = z.infer<typeof ReserveRequest>;

/** Names a call that a workflow is about to pass on to the host. */
export const AwaitedCall = StartRequest.pick({ id: true, requestId: true });
export type AwaitedCall = z.infer<typeof AwaitedCall>;

/** A host's confirmation that it has carried out an intent: when, and from or into which snapshot. */
export const Done = z.object({
  intent: SandboxStatus,
  at: z.number(),
  snapshotId: SnapshotId,
  unresponsive: z.boolean().optional(),
});
export type Done = z.infer<typeof Done>;

export interface CaptureRequest extends MachineRef, Pick<StartRequest, 'requestId' | 'intent'> {
  /** A host takes the last two kinds by itself. */
  purpose?: Purpose | 'checkpoint' | 'diff';
  /** Rises with each capture of one sandbox. */
  operation: number;
  snapshotId: string;
  memory: boolean;
  /** Whether the machine ends or goes on afterwards. It always goes on after a failure. */
  stop: boolean;
  /** A pause fails if the guest's agent does not answer, as one without memory always does. */
  strict?: boolean;
  /** When the host found the sandbox idle, by its own clock. It refuses if there has been traffic since. */
  idleAt?: number;
  /** Replaces the machine's own in the snapshot, as a build's steps do. */
  guest?: GuestConfig;
}

export interface EgressRequest extends MachineRef {
  /** Rises with each capture or change of one sandbox. */
  operation: number;
  egress?: Egress;
}

export interface MachineDeath extends MachineRef, SandboxEnd {}

/** Each is a snapshot of that sandbox. Without `to`, its machine here is compared as it is now. */
export const DiffRequest = z.object({
  id: Id,
  from: SnapshotId,
  to: SnapshotId.optional(),
  path: z.string(),
  text: z.boolean(),
});
export type DiffRequest = z.infer<typeof DiffRequest>;

/** For a file's bytes or a directory's entries. Without a snapshot, it is for the disk of the running machine. */
export const FileRequest = z.object({
  id: Id,
  snapshotId: SnapshotId.optional(),
  path: z.string(),
  offset: z.int().min(0),
});
export type FileRequest = z.infer<typeof FileRequest>;
