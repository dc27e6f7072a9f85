import type { GarbageCollector } from '../fleet/gc/index.ts';
import type { MarkResult, SweepResult } from '../fleet/gc/schemas.ts';
import { activity } from './define.ts';

export type { SweepResult };

export interface GcActivities {
  markGarbage(request: { graceSeconds: number }): Promise<MarkResult>;
  sweepGarbage(request: { graceSeconds: number; list: string }): Promise<SweepResult>;
}

export const createGcActivities = (
  collector: GarbageCollector,
  collectVolumes: (graceMs: number) => Promise<void>,
): GcActivities => ({
  markGarbage: activity(({ graceSeconds }, context) => collector.mark(graceSeconds * 1000, context.cancellationSignal)),
  sweepGarbage: activity(async ({ graceSeconds, list }, context) => {
    await collectVolumes(graceSeconds * 1000);
    return collector.sweep(list, graceSeconds * 1000, context.cancellationSignal);
  }),
});
