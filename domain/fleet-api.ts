import { z } from 'zod';
import { Space } from './hosts/host.ts';
import { EndReason } from './sandbox.ts';

/**
 * `local` survives the death of any process, and `durable` that of its host. `failed` is local, and stays so until its
 * persist is retried.
 */
const Durability = z.enum(['local', 'durable', 'failed']);

/** In `GET /snapshots[/{id}]`, in `GET /sandboxes/{id}` of a paused sandbox, and the answer to a retry. */
export const DurabilityReport = z.object({ durability: Durability, durabilityError: z.string().optional() });
export type DurabilityReport = z.infer<typeof DurabilityReport>;

/** An item of `GET /failed-snapshots`. */
export const FailedSnapshot = z
  .object({
    snapshotID: z.string().describe('For POST /snapshots/{id}/retry'),
    sandboxID: z.string().optional().describe('The sandbox that was paused, forked or saved. Absent for a build'),
    teamID: z.uuid().optional(),
    node: z.string(),
    error: z.string(),
    failedAt: z.iso.datetime(),
  })
  .meta({ id: 'FailedSnapshot' });
export type FailedSnapshot = z.infer<typeof FailedSnapshot>;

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

/** `GET /sandboxes/{id}/ports`. */
export const OpenPorts = z.object({
  public: z.boolean().describe('False if a request needs the traffic access token'),
  ports: z.array(z.object({ port: z.int(), host: z.string().describe('The name that leads to it') })),
});
export type OpenPorts = z.infer<typeof OpenPorts>;

/** An item of `GET /templates/{id}/versions`. */
export const TemplateVersion = DurabilityReport.extend({
  tag: z.string(),
  buildID: z.uuid(),
  createdAt: z.iso.datetime(),
  source: z.string().optional().describe("Of a pull: the image's full reference, or the archive's path"),
  sandboxID: z.string().optional().describe('Of a snapshot'),
  cpuCount: z.int(),
  memoryMB: z.int(),
  diskSizeMB: z.int(),
  storedBytes: z.int().optional().describe('Of all its layers, which others may share. Absent until it is durable'),
}).meta({ id: 'TemplateVersion' });
export type TemplateVersion = z.infer<typeof TemplateVersion>;
