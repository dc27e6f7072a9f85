import type { GuestConfig } from './manifest.ts';
import type { SandboxEnd } from './sandbox.ts';

/** Names one machine: a sandbox has a new epoch each time that it starts. */
export interface MachineRef {
  id: string;
  epoch: number;
}

/** The type of the event that the sandbox's history shows for a request. */
export type Purpose = 'start' | 'pause' | 'resume' | 'suspend' | 'wake' | 'snapshot' | 'fork' | 'rollback' | 'move';

export interface StartRequest extends MachineRef {
  purpose?: Purpose;
  snapshotId: string;
  /** Shown to commands as `E2B_TEMPLATE_ID`. */
  templateId: string;
  /** Encrypted variables, added to those of the snapshot. */
  sealedEnv?: string;
  unsecured?: boolean;
  /** Boot from the snapshot's disk, and ignore its memory. */
  boot?: boolean;
  /** It has just left this host and could not go on, so it gets its place back even if the host is full or draining. */
  returning?: boolean;
}

export interface CaptureRequest extends MachineRef {
  purpose?: Purpose;
  /** Rises with each capture of one sandbox. */
  operation: number;
  snapshotId: string;
  memory: boolean;
  /** Whether the machine ends or goes on afterwards. It always goes on after a failure. */
  stop: boolean;
  /** Replaces the machine's own in the snapshot, as a build's steps do. */
  guest?: GuestConfig;
}

export interface MachineDeath extends MachineRef, SandboxEnd {}
