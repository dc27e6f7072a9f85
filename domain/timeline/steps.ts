import { z } from 'zod';
import { SnapshotId } from '../names.ts';

export const MAX_COMMAND_LENGTH = 4096;
export const MAX_PATHS = 20;
/** Of each of a step's two streams, the last so many bytes are kept. */
export const MAX_OUTPUT_BYTES = 16 * 1024;

export const STEP_INTERRUPTED =
  "This step was interrupted, because the sandbox's machine or the connection to it was lost. " +
  'A sandbox that has lost its machine goes on from its newest checkpoint.';

const StepKind = z.enum(['command', 'terminal', 'code', 'write', 'mkdir', 'move', 'remove', 'rollback']);

export const StepCause = z.enum([
  'out-of-memory',
  'timeout',
  'signal',
  'disk-full',
  'too-many-processes',
  'interrupted',
]);
export type StepCause = z.infer<typeof StepCause>;

/** What a call asks for. It has no place for variables, which may be secrets. */
export const StepStart = z.object({
  kind: StepKind,
  command: z.string().optional(),
  paths: z.array(z.string()).optional(),
  user: z.string().optional(),
});
export type StepStart = z.infer<typeof StepStart>;

/** `command` and `paths` replace those of the start, which may not have known them. */
export const StepOutcome = StepStart.pick({ command: true, paths: true }).extend({
  exitCode: z.int().optional(),
  cause: StepCause.optional(),
  /** What its client was told of a failure. */
  error: z.string().optional(),
  stdout: z.string().optional(),
  stderr: z.string().optional(),
});
export type StepOutcome = z.infer<typeof StepOutcome>;

export const Step = StepStart.extend(StepOutcome.shape).extend({
  number: z.int(),
  /** Names it before it has a number. */
  key: z.string(),
  /** In milliseconds since 1970. */
  startedAt: z.number(),
  endedAt: z.number().optional(),
  pid: z.int().optional(),
  /** The checkpoint that its end is in. */
  checkpoint: SnapshotId.optional(),
  /** The step whose checkpoint was the newest when this one began. */
  before: z.int().optional(),
});
export type Step = z.infer<typeof Step>;

const CheckpointName = z.string().nullable();

/** An item of `GET /sandboxes/{id}/steps`. */
export const StepView = z
  .object({
    number: z.int(),
    kind: StepKind,
    startedAt: z.iso.datetime(),
    durationMs: z.int().nullable().describe('Null while it runs, and if its end is unknown'),
    command: z.string().nullable(),
    path: z.string().nullable(),
    paths: z.array(z.string()).optional().describe(`If it named several: the first ${MAX_PATHS}`),
    user: z.string().nullable(),
    exitCode: z.int().nullable().describe("128 plus the signal's number, if a signal ended it"),
    cause: StepCause.nullable(),
    error: z.string().optional(),
    checkpoint: CheckpointName.describe('Starts a sandbox as it was at the end of this step'),
    checkpointBefore: CheckpointName.describe('The newest one when this step began'),
    stdout: z.string().optional(),
    stderr: z.string().optional(),
  })
  .meta({ id: 'Step' });
export type StepView = z.infer<typeof StepView>;

export const hasFailed = ({ exitCode, cause, error }: Step | StepView): boolean =>
  Boolean(exitCode) || Boolean(cause) || error !== undefined;
