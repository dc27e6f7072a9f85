import { defineSignal, defineUpdate } from '@temporalio/workflow';
import type { LifecycleEvent } from '../../domain/events.ts';
import type { CaptureRequest, MachineDeath, StartRequest } from '../../domain/hosts/requests.ts';
import type { Size } from '../../domain/machine.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { HOST_LOST_SIGNAL } from '../../domain/names.ts';
import type { Egress } from '../../domain/network.ts';
import type { Sandbox, SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';

/** How often a sandbox's machine has died since that step, and when it last did. */
export interface Deaths {
  step?: number;
  count: number;
  at: number;
}

/** What a workflow carries over when it continues as new. */
export interface Progress {
  epoch: number;
  operation: number;
  deaths?: Deaths;
  /** The latest requests that succeeded, so that a retry which arrives in the next run is not done twice. */
  answered: { requestId: string; changed: boolean }[];
  /** Those that the index has yet to confirm. */
  events?: LifecycleEvent[];
}

export interface SandboxInput extends Sandbox {
  metadataHashes: string[];
  /** Absent in a run that 0.1.0 began. */
  indexed?: boolean;
  /** For a new sandbox. Its TTL counts from when it runs. `unplaced` says that `status.host` may be long gone. */
  start?: { timeoutSeconds: number; unplaced?: boolean } & Pick<StartRequest, 'sealedEnv' | 'pooled' | 'boot'>;
  progress?: Progress;
}

export interface Reply {
  /** False if the sandbox already was as the request wanted it. */
  changed: boolean;
  facts: Omit<SandboxFacts, 'metadata'>;
  status: SandboxStatus;
}

export interface Keyed {
  /** The name of the API key that asks. */
  key?: string;
}

export interface PauseRequest extends Keyed, Pick<CaptureRequest, 'strict'> {
  /** False keeps only the disk. @default true */
  memory?: boolean;
}

export interface TimeoutRequest extends Keyed {
  timeoutSeconds: number;
}

export interface ResumeRequest extends TimeoutRequest {
  /** False boots from the disk. @default true */
  memory?: boolean;
  /** Only a boot can give another size. A sandbox that runs keeps its own, whatever this says. */
  size?: Partial<Size>;
}

export interface SnapshotRequest extends Omit<PauseRequest, 'strict'> {
  templateId: string;
  name?: string;
  tag: string;
  buildId: string;
}

export interface ForkRequest extends TimeoutRequest {
  children: string[];
}

export interface SuspendRequest extends Pick<CaptureRequest, 'idleAt'> {
  reason: string;
}

export interface RollbackRequest extends Keyed {
  snapshot: SnapshotRef;
  /** What the user called it. */
  name: string;
  /** For a sandbox that was paused. */
  timeoutSeconds: number;
}

/** Answers once the sandbox runs for the first time. */
export const startedUpdate = defineUpdate<Reply>('started');
/** Changes nothing, and answers once the operations before it are over. */
export const statusUpdate = defineUpdate<Reply, [object]>('status');
export const pauseUpdate = defineUpdate<Reply, [PauseRequest]>('pause');
/** Resumes a paused sandbox, and gives a running one at least that long. */
export const resumeUpdate = defineUpdate<Reply, [ResumeRequest]>('resume');
export const setTimeoutUpdate = defineUpdate<Reply, [TimeoutRequest]>('setTimeout');
export const extendTimeoutUpdate = defineUpdate<Reply, [TimeoutRequest]>('extendTimeout');
/** Replaces the whole policy. */
export const setEgressUpdate = defineUpdate<Reply, [Keyed & { egress?: Egress }]>('setEgress');
export const patchParamsUpdate = defineUpdate<Reply, [Keyed & { sealedPatch: string }]>('patchParams');
/** Without `seconds` a paused sandbox is kept for ever. */
export const setRetentionUpdate = defineUpdate<Reply, [Keyed & { seconds?: number }]>('setRetention');
export const snapshotUpdate = defineUpdate<Reply, [SnapshotRequest]>('snapshot');
export const forkUpdate = defineUpdate<Reply, [ForkRequest]>('fork');
export const suspendUpdate = defineUpdate<Reply, [SuspendRequest]>('suspend');
export const wakeUpdate = defineUpdate<Reply, [object]>('wake');
export const rollbackUpdate = defineUpdate<Reply, [RollbackRequest]>('rollback');
export const moveUpdate = defineUpdate<Reply, [{ from: string }]>('move');

// Operators type these into Temporal UI, so their arguments are checked.
export const pauseSignal = defineSignal<[unknown?]>('pause');
export const resumeSignal = defineSignal<[unknown?]>('resume');
export const setTimeoutSignal = defineSignal<[unknown?]>('setTimeout');
export const killSignal = defineSignal<[unknown?]>('kill');
export const machineDiedSignal = defineSignal<[MachineDeath]>('machineDied');

/** From a host that has started, and finds no machine for a sandbox that is listed as running there. */
export const machineMissingSignal = defineSignal('machineMissing');
export const hostLostSignal = defineSignal<[{ host: string }]>(HOST_LOST_SIGNAL);
