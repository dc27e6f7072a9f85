import { z } from 'zod';
import { Format } from '../record.ts';

/** That a build was let into its team's quota. Builds with the same `slot` count as one. */
const Admission = z.object({ buildId: z.uuid(), slot: z.string(), admittedAt: z.int() });
export type Admission = z.infer<typeof Admission>;

/** A team's builds that may still be running. */
export const Admissions = z.object({
  format: Format,
  builds: z.array(Admission),
  /** The length at which the builds that have ended are dropped, even if the team has room. */
  reviewAt: z.int(),
  /** Until then, in milliseconds, the collector may delete the record, so nothing may be written. */
  removingUntil: z.int().optional(),
});
