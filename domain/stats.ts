// The fleet's figures over time, as `GET /stats` and `GET /admin/stats` give them.
import { z } from 'zod';
import { EndReason } from './sandbox.ts';

export const StatsRange = z.enum(['15m', '1h', '24h', '7d']);
export type StatsRange = z.infer<typeof StatsRange>;

/** Each range is kept in steps of its own length, so a read has a fixed size. */
export const RANGES: Record<StatsRange, { stepSeconds: number; steps: number }> = {
  '15m': { stepSeconds: 15, steps: 60 },
  '1h': { stepSeconds: 60, steps: 60 },
  '24h': { stepSeconds: 1_800, steps: 48 },
  '7d': { stepSeconds: 10_800, steps: 56 },
};

export const StateCounts = z.object({
  running: z.int().describe('With a machine'),
  suspended: z.int().describe('Idle, and listed as running'),
  paused: z.int(),
});
export type StateCounts = z.infer<typeof StateCounts>;

const Latency = z
  .object({ p50: z.number(), p99: z.number() })
  .nullable()
  .describe('Milliseconds from a create or a fork to its answer, to within 12%. Null without starts');

/** What happened in a time. */
export const Activity = z.object({
  started: z.int(),
  latencyMs: Latency,
  ended: z.partialRecord(EndReason, z.int()),
});
export type Activity = z.infer<typeof Activity>;

const Timed = z.object({ timestampUnix: z.int().describe('When the step begins') });

export const SandboxStats = z
  .object({
    now: StateCounts,
    total: Activity.describe('Of the whole range'),
    stepSeconds: z.int(),
    steps: z.array(
      Timed.extend({
        ...Activity.shape,
        most: StateCounts.nullable().describe('The peak of each state. Null if no sample was taken'),
      }),
    ),
  })
  .meta({ id: 'SandboxStats' });
export type SandboxStats = z.infer<typeof SandboxStats>;

const Peaks = z.array(z.number().nullable());

export const HostStats = z
  .object({
    stepSeconds: z.int(),
    timestampsUnix: z.array(z.int()).describe('When each step begins. The other lists have its peak, or null'),
    backlog: Peaks.describe("The whole fleet's snapshots that are not durable yet"),
    hosts: z.array(z.object({ id: z.string(), memoryUsedPct: Peaks, diskUsedPct: Peaks })),
  })
  .meta({ id: 'HostStats' });
export type HostStats = z.infer<typeof HostStats>;
