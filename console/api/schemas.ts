// What the console reads of the answers that have E2B's shapes. The schemas of aenv's own are in domain/.
import { z } from 'zod';
import { BuildStatus, LogEntry } from '../../domain/builds/record.ts';
import { DurabilityReport } from '../../domain/durability.ts';
import { EndReason, ListedState } from '../../domain/sandbox.ts';
import { Metric } from '../../domain/telemetry.ts';
import { StepView } from '../../domain/timeline/steps.ts';

const Size = z.object({ cpuCount: z.int(), memoryMB: z.int(), diskSizeMB: z.int() });
export type Size = z.infer<typeof Size>;

export const Listed = Size.extend({
  sandboxID: z.string(),
  teamID: z.string(),
  templateID: z.string(),
  alias: z.string().optional(),
  clientID: z.string(),
  state: ListedState,
  startedAt: z.string(),
  endAt: z.string(),
  expiresAt: z.string().nullable(),
  lifecycle: z.object({ onTimeout: z.enum(['kill', 'pause']) }),
  endedAt: z.string().optional(),
  endReason: EndReason.optional(),
  endDetail: z.string().optional(),
  metadata: z.record(z.string(), z.string()),
});
export type Listed = z.infer<typeof Listed>;
export const Sandboxes = z.array(Listed);

export const Summary = Listed.extend({
  suspended: z.boolean(),
  checkpoints: z.enum(['off', 'kept', 'expired']),
  recordsOutput: z.boolean(),
  volumeMounts: z.array(z.object({ name: z.string(), path: z.string(), readOnly: z.boolean().optional() })),
  attachedDrives: z
    .array(z.object({ source: z.object({ image: z.string() }), mountPath: z.string(), readOnly: z.boolean() }))
    .default([]),
  key: z.string().optional(),
});
export type Summary = z.infer<typeof Summary>;

export const Connection = z.object({ sandboxID: z.string(), envdAccessToken: z.string().optional() });
export type Connection = z.infer<typeof Connection>;

export const Steps = z.object({ steps: z.array(StepView) });
export const Metrics = z.array(Metric);

export const Template = Size.extend({
  templateID: z.string(),
  aliases: z.array(z.string()),
  buildID: z.string(),
  buildStatus: BuildStatus,
  public: z.boolean(),
  source: z.string().optional(),
  digest: z.string().optional(),
  updatedAt: z.string(),
  fallback: z.object({ message: z.string() }).optional(),
});
export type Template = z.infer<typeof Template>;

export const Build = z.object({
  buildID: z.string(),
  status: BuildStatus,
  tags: z.array(z.string()),
  createdAt: z.string(),
  finishedAt: z.string().optional(),
});
export type Build = z.infer<typeof Build>;

export const TemplateDetail = Template.extend({ builds: z.array(Build) });

export const BuildProgress = z.object({
  status: BuildStatus,
  logEntries: z.array(LogEntry),
  reason: z.object({ message: z.string() }).optional(),
});
export type BuildProgress = z.infer<typeof BuildProgress>;

export const Snapshot = Size.extend({
  snapshotID: z.string(),
  sandboxID: z.string().optional(),
  createdAt: z.string(),
  ...DurabilityReport.shape,
});
export type Snapshot = z.infer<typeof Snapshot>;
