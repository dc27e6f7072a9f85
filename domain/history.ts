// A sandbox's life, as its workflow's history tells it.
import { z } from 'zod';
import { EndReason } from './sandbox.ts';

export const SandboxEvent = z.object({
  /** Such as `start`, `pause`, `resume`, `snapshot`, `fork`, `rollback`, `move`, `timeout-set` and `end`. */
  type: z.string(),
  timestamp: z.iso.datetime(),
  summary: z.string(),
  /** Absent for what takes no time, and for what is under way. */
  durationMs: z.int().optional(),
  node: z.string().optional(),
  /** The name of the API key whose call caused it. */
  key: z.string().optional(),
  error: z.string().optional(),
});
export type SandboxEvent = z.infer<typeof SandboxEvent>;

/** `GET /sandboxes/{id}/events`, oldest first. `endReason` is null until the sandbox has ended. */
export const SandboxEvents = z.object({
  events: z.array(SandboxEvent),
  endReason: EndReason.nullable(),
  endDetail: z.string().optional(),
  parentID: z.string().optional(),
  temporalUrl: z.string().optional(),
});
export type SandboxEvents = z.infer<typeof SandboxEvents>;
