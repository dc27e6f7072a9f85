import { z } from 'zod';
import { SandboxStatus } from './sandbox.ts';

/** E2B's, after `sandbox.lifecycle.`. What the platform does unseen, such as a suspension or a move, is none. */
export const LifecycleEventType = z.enum(['created', 'updated', 'paused', 'resumed', 'checkpointed', 'killed']);
export type LifecycleEventType = z.infer<typeof LifecycleEventType>;

/**
 * A change that a sandbox's team can see. Its workflow sends each at least once, in order, with its write of the index.
 * A start that fails has `killed` and no `created`.
 */
export const LifecycleEvent = SandboxStatus.pick({
  revision: true,
  runStartedAt: true,
  size: true,
  end: true,
  egress: true,
}).extend({
  type: LifecycleEventType,
  at: z.iso.datetime(),
  /** The name of the key whose call caused it. Absent for a timer, traffic, a failure, or a signal from Temporal UI. */
  key: z.string().optional(),
  /** Present if a run ends with it: always for `paused`, and for `killed` unless it was paused or never ran. */
  endsRun: z.boolean().optional(),
  /** Of `updated`. Only a change of `egress` has that field. */
  changed: z.enum(['timeout', 'egress', 'retention', 'rollback', 'extension']).optional(),
  /** Of a change of `timeout`. */
  endAt: z.iso.datetime().optional(),
});
export type LifecycleEvent = z.infer<typeof LifecycleEvent>;

/** What a workflow's write of the index carries beside the status. No two events of a sandbox have one revision. */
export interface WithEvents {
  events?: LifecycleEvent[];
}
