// How far a snapshot has come on its way to the store, as the API tells it.
import { z } from 'zod';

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
