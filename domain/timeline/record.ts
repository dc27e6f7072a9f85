// A sandbox's lasting record, and how the events that its hosts report change it.
import { z } from 'zod';
import { SnapshotId } from '../names.ts';
import { FORMAT, Format } from '../record.ts';
import { Metric } from '../telemetry.ts';
import { Checkpoint } from './checkpoints.ts';
import { Step, StepOutcome, StepStart } from './steps.ts';

const MAX_METRICS = 360;
const REMEMBERED_WRITERS = 16;

const OfStep = z.object({ key: z.string() });
const StepEnd = OfStep.extend({ type: z.literal('end'), at: z.number(), outcome: StepOutcome });
export type StepEnd = z.infer<typeof StepEnd>;

const RecordEvent = z.discriminatedUnion('type', [
  OfStep.extend({ type: z.literal('begin'), at: z.number(), epoch: z.int(), start: StepStart }),
  OfStep.extend({ type: z.literal('pid'), pid: z.int() }),
  StepEnd,
  z.object({ type: z.literal('sample'), metric: Metric }),
]);
export type RecordEvent = z.infer<typeof RecordEvent>;

/** A worker's process numbers its events, so that one which is sent twice counts once. */
export const Entry = z.object({ writer: z.string(), number: z.int(), event: RecordEvent });
export type Entry = z.infer<typeof Entry>;

export const SandboxRecord = z.object({
  format: Format,
  /** Machines of earlier epochs can add no checkpoint. */
  epoch: z.int(),
  /** The last entry of each of the latest writers. */
  applied: z.array(Entry.omit({ event: true })),
  stepCount: z.int(),
  /** The latest steps, and all that have not ended. The others are in pages. */
  steps: z.array(Step),
  metrics: z.array(Metric),
  /** The checkpoint of step 0. */
  start: SnapshotId.optional(),
  newest: Checkpoint.optional(),
});
export type SandboxRecord = z.infer<typeof SandboxRecord>;

export const emptyRecord = (): SandboxRecord => ({
  format: FORMAT,
  epoch: 0,
  applied: [],
  stepCount: 0,
  steps: [],
  metrics: [],
});

const stepOf = ({ steps }: SandboxRecord, key: string): Step | undefined => steps.findLast((step) => step.key === key);

function endStep(record: SandboxRecord, { key, at, outcome }: StepEnd): Step | undefined {
  const step = stepOf(record, key);
  if (!step || step.endedAt !== undefined) return undefined;
  const { command = step.command, paths = step.paths } = outcome;
  return Object.assign(step, outcome, { command, paths, endedAt: Math.max(at, step.startedAt) });
}

function apply(record: SandboxRecord, event: RecordEvent): void {
  if (event.type === 'begin') {
    const { key, at, epoch, start } = event;
    if (stepOf(record, key)) return;
    record.steps.push({ ...start, key, number: ++record.stepCount, startedAt: at, before: record.newest?.step });
    // Its host was given up for lost, and has come back to tell of it.
    if (epoch < record.epoch) endStep(record, { type: 'end', key, at, outcome: { cause: 'interrupted' } });
  } else if (event.type === 'pid') {
    Object.assign(stepOf(record, event.key) ?? {}, { pid: event.pid });
  } else if (event.type === 'end') {
    endStep(record, event);
  } else if (record.metrics.push(event.metric) > MAX_METRICS) {
    // The older half is thinned, so that the samples still reach back to the start.
    record.metrics = record.metrics.filter((_metric, index) => index % 2 === 0 || index >= MAX_METRICS / 2);
  }
}

/** Changes `record`, and returns it. */
export function applyEntries(record: SandboxRecord, entries: Entry[]): SandboxRecord {
  for (const { writer, number, event } of entries) {
    if (record.applied.some((last) => last.writer === writer && last.number >= number)) continue;
    const others = record.applied.filter((last) => last.writer !== writer);
    record.applied = [...others, { writer, number }].slice(-REMEMBERED_WRITERS);
    apply(record, event);
  }
  return record;
}

/** A checkpoint, and the ends of the steps that waited for it. */
export interface Commit extends Omit<Checkpoint, 'step'> {
  ends: StepEnd[];
}

/** False, with no change, if a later machine has taken over. */
export function applyCommit(record: SandboxRecord, { snapshotId, epoch, ends }: Commit): boolean {
  if (epoch < record.epoch) return false;
  const ended = ends.flatMap((end) => endStep(record, end) ?? []);
  for (const step of ended) step.checkpoint = snapshotId;
  record.epoch = epoch;
  record.start ??= snapshotId;
  record.newest = { snapshotId, epoch, step: ended.at(-1)?.number ?? record.newest?.step ?? 0 };
  return true;
}
