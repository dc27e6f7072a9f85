import { AenvError } from '../domain/errors.ts';
import type { ExportOutcome, ExportProduct, ExportRef } from '../domain/exports.ts';
import { teamIdOf } from '../domain/teams.ts';
import type { StorageMeter } from '../fleet/gc/meter.ts';
import type { Exporter } from '../host/exports/exporter.ts';
import type { Exports } from '../store/exports.ts';
import { verdictOn } from './build-work.ts';
import { activity } from './define.ts';

export interface ExportActivities {
  /** Its heartbeats carry its progress. A retry packs the layer again, and skips the blobs that the registry has. */
  exportImage(request: ExportRef): Promise<ExportProduct>;
}

export interface ExportRecordActivities {
  endExport(request: ExportRef & { outcome: ExportOutcome }): Promise<void>;
}

export const createExportActivities = (exporter: Exporter): ExportActivities => ({
  exportImage: activity(async (request, context, report) => {
    const { cancellationSignal: signal, info } = context;
    try {
      return await exporter.export(request, { signal, report });
    } catch (error) {
      if (context.cancellationDetails?.cancelRequested) signal.throwIfAborted();
      throw signal.aborted ? new AenvError('unavailable', 'The host is stopping.') : verdictOn(error, info.attempt);
    }
  }),
});

export const createExportRecordActivities = (records: Exports, meter: StorageMeter): ExportRecordActivities => ({
  endExport: activity(async ({ id, outcome, ...owned }) => {
    await records.end(teamIdOf(owned), id, outcome);
    if ('archive' in outcome) await meter.addExports(teamIdOf(owned));
  }),
});
