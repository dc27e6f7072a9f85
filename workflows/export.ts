import { CancellationScope, isCancellation } from '@temporalio/workflow';
import type { ExportInput, ExportOutcome, ExportProduct } from '../domain/exports.ts';
import { askHost, reasonFor, shared, UNTIL_ANSWERED } from './calls.ts';
import { findHost } from './placing.ts';

const MAX_LOST_HOSTS = 3;

/** So that nothing is pushed after the export has been reported as cancelled. */
const UNTIL_STOPPED = { ...UNTIL_ANSWERED, cancellationType: 'WAIT_CANCELLATION_COMPLETED' } as const;

async function exportSomewhere({ id, teamId, need, host: first }: ExportInput): Promise<ExportProduct> {
  for (let lost = 0, host = first; ; lost++, host = await findHost(need)) {
    try {
      return await askHost(host, 'Pack and upload the image', (h) => h.exportImage({ id, teamId }), UNTIL_STOPPED);
    } catch (error) {
      if (reasonFor(error).type !== 'host-lost' || lost === MAX_LOST_HOSTS) throw error;
    }
  }
}

/** Writes a snapshot as an OCI image. Its record says where to, and has the logins. */
export async function exportSnapshot(input: ExportInput): Promise<ExportProduct> {
  const { id, teamId } = input;
  const end = (outcome: ExportOutcome): Promise<void> =>
    CancellationScope.nonCancellable(() =>
      shared('Record the outcome', UNTIL_ANSWERED).endExport({ id, teamId, outcome }),
    );
  const product = await exportSomewhere(input).catch(async (error: unknown) => {
    const isCancelled = isCancellation(error);
    await end(isCancelled ? { state: 'cancelled' } : { state: 'failed', error: reasonFor(error).message });
    // Temporal UI would otherwise lead with "Activity task failed".
    throw isCancelled ? error : reasonFor(error);
  });
  await end({ state: 'finished', ...product });
  return product;
}
