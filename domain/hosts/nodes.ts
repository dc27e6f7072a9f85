// The hosts, as the API shows them.
import { z } from 'zod';
import { Space } from './host.ts';

/** `unreachable` does not answer, and has not been silent for long enough to be `lost`. */
export const NodeState = z.enum(['ready', 'draining', 'drained', 'unreachable', 'lost']);
export type NodeState = z.infer<typeof NodeState>;

/** An item of `GET /nodes`. A node that does not answer has no `load`. */
export const NodeView = z.object({
  id: z.string(),
  state: NodeState,
  url: z.string(),
  vmm: z.string(),
  /** Why it can start no sandbox, such as a full disk. */
  problem: z.string().optional(),
  load: z
    .object({
      sandboxCount: z.int(),
      cpuCount: z.int(),
      allocatedCpuCount: z.int(),
      memoryMB: z.int(),
      allocatedMemoryMB: z.int(),
      /** Machines that wait for a create. */
      warmCount: z.int(),
      /** Snapshots that only this node holds. */
      localSnapshotCount: z.int(),
      memory: Space.optional().describe('Its real memory'),
      disk: Space.optional().describe('The disk of its home'),
    })
    .optional(),
});
export type NodeView = z.infer<typeof NodeView>;

/** `GET /nodes/{id}`. `waitingFor` says what keeps a drain from ending. */
export const NodeDetail = NodeView.extend({ sandboxIDs: z.array(z.string()), waitingFor: z.string().optional() });
export type NodeDetail = z.infer<typeof NodeDetail>;
