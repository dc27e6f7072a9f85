// Pauses, resumes and kills of all the sandboxes that match a filter.
import { z } from 'zod';

export const BulkAction = z.enum(['pause', 'resume', 'kill']);
export type BulkAction = z.infer<typeof BulkAction>;

export const MatchCount = z.object({
  count: z.int(),
  startedBefore: z.iso.datetime().describe('Keeps a later call from the sandboxes that start after this count'),
});
export type MatchCount = z.infer<typeof MatchCount>;

export const BulkResult = z
  .object({
    doneCount: z.int(),
    skippedCount: z.int().describe('Those that had ended meanwhile, or were in that state already'),
    failures: z.array(z.object({ sandboxID: z.string(), code: z.int(), message: z.string() })),
  })
  .meta({ id: 'BulkResult' });
export type BulkResult = z.infer<typeof BulkResult>;
