import { z } from 'zod';
import { ERROR_KINDS } from '../errors.ts';
import { Resources, Size } from '../machine.ts';
import { Id } from '../names.ts';
import { Format } from '../record.ts';
import { TeamId } from '../teams.ts';
import { Build } from '../template.ts';

export const DEFAULT_CPU_COUNT = 2;
export const DEFAULT_MEMORY_MIB = 1024;
export const DEFAULT_FREE_DISK_MIB = 8 * 1024;

/** How long a build waits for its files and its steps. */
export const START_WITHIN_MS = 24 * 3600 * 1000;

/** What E2B's clients call the parts of a build that come before and after the numbered steps. */
export const BASE_STEP = 'base';
export const FINAL_STEP = 'finalize';

export const BuildSize = Resources.omit({ drives: true })
  .partial({ diskMiB: true })
  .extend({
    /** The disk grows after the last step until this much is free. */
    minFreeMiB: z.int().min(0).optional(),
    max: Size.optional(),
  });
export type BuildSize = z.infer<typeof BuildSize>;

export const LOG_LEVELS = ['debug', 'info', 'warn', 'error'] as const;

export const LogEntry = z.object({
  timestamp: z.iso.datetime(),
  level: z.enum(LOG_LEVELS),
  message: z.string(),
  step: z.string().optional(),
});
export type LogEntry = z.infer<typeof LogEntry>;

export const BuildFailure = z.object({
  kind: z.enum(ERROR_KINDS),
  message: z.string(),
  step: z.string().optional(),
  /** It says nothing about the steps, so an identical build that was waiting for this one runs them itself. */
  interrupted: z.boolean().optional(),
  /** Its template was deleted. */
  deleted: z.boolean().optional(),
});
export type BuildFailure = z.infer<typeof BuildFailure>;

export const BuildProduct = Build.pick({ snapshot: true, resources: true });
export type BuildProduct = z.infer<typeof BuildProduct>;

export type BuildOutcome = { product: BuildProduct } | { failure: BuildFailure };

export const BuildStatus = z.enum(['waiting', 'building', 'ready', 'error']);
export type BuildStatus = z.infer<typeof BuildStatus>;

/** One request for a build, from before its files are uploaded until after its end. */
export const BuildRecord = z.object({
  format: Format,
  id: z.uuid(),
  /** Its template's team, also if another asked for the boot. */
  teamId: TeamId.optional(),
  templateId: Id,
  name: z.string(),
  tags: z.array(z.string()),
  /** If it succeeds, it marks its template as public. */
  public: z.literal(true).optional(),
  /** Of a pull: the image's full reference, or the archive's path. */
  source: z.string().optional(),
  /** Of a pull from a registry: what the reference stood for. */
  digest: z.string().optional(),
  /** Of a boot: the version of the template that it starts again. No list shows such a build. */
  bootOf: z.uuid().optional(),
  size: BuildSize,
  status: BuildStatus,
  createdAt: z.iso.datetime(),
  updatedAt: z.iso.datetime(),
  /** An identical build, whose run and log this one shares. */
  leader: z.uuid().optional(),
  product: BuildProduct.optional(),
  failure: BuildFailure.optional(),
  /** The last lines of the step that failed. */
  output: z.array(LogEntry).optional(),
});
export type BuildRecord = z.infer<typeof BuildRecord>;

export const hasEnded = ({ status }: BuildRecord): boolean => status === 'ready' || status === 'error';
