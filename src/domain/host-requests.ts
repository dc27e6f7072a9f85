import type { GuestConfig } from './manifest.ts';
import type { SandboxEnd } from './sandbox.ts';

/** Names one machine: a sandbox has a new epoch each time that it starts. */
export interface MachineRef {
  id: string;
  epoch: number;
}

export interface StartRequest extends MachineRef {
  snapshotId: string;
  /** Shown to commands as `E2B_TEMPLATE_ID`. */
  templateId: string;
  /** Encrypted variables, added to those of the snapshot. */
  sealedEnv?: string;
  unsecured?: boolean;
  /** Boot from the snapshot's disk, and ignore its memory. */
  boot?: boolean;
}

export interface CaptureRequest extends MachineRef {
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
