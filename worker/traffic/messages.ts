// What the main thread and a traffic thread tell each other. A number names each machine, since a sandbox has several.
import type { TlsIdentity } from '../../config/tls.ts';
import type { RunningSandbox } from '../../host/sandboxes/running.ts';
import type { StepCalls } from '../../host/timeline/steps.ts';
import type { Denial, Knock } from './gate.ts';

export interface ThreadData {
  host: string;
  port: number;
  key: Uint8Array;
  identity?: TlsIdentity;
  /** The socket on which the main thread answers RPCs. */
  rpcPath: string;
}

export type Description = Pick<
  RunningSandbox,
  | 'id'
  | 'address'
  | 'accessToken'
  | 'unsecured'
  | 'ingress'
  | 'env'
  | 'user'
  | 'workdir'
  | 'checkpoints'
  | 'recordOutput'
>;

export type ToThread =
  | { type: 'denied'; request: number; denial: Denial }
  | { type: 'entered'; request: number; machine: number }
  | { type: 'add'; machine: number; description: Description; isOutputHeld: boolean; hasSteps: boolean }
  | { type: 'env'; machine: number; env: Description['env'] }
  | { type: 'stepped'; call: number; failure?: string }
  | { type: 'holdOutput' | 'close'; machine: number; call: number }
  | { type: 'releaseOutput'; machine: number }
  | { type: 'identity'; identity: TlsIdentity };

export type FromThread =
  | { type: 'knock'; request: number; knock: Knock }
  | { type: 'leave'; request: number }
  /** Call 0 is the thread's start. */
  | { type: 'done'; call: number }
  /** With `call` it wants an answer. */
  | { type: 'step'; machine: number; method: keyof StepCalls; args: unknown[]; call?: number }
  | { type: 'log'; line: string };
