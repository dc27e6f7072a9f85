import type { StorageMeter } from '../fleet/gc/meter.ts';
import type { Builds } from '../store/builds.ts';
import type { BuildRecordActivities } from './build-records.ts';
import type { CatalogActivities } from './catalog.ts';

export interface StorageActivities {
  /** A local activity. */
  countSnapshot(request: { snapshotId: string }): Promise<void>;
}

type Publishing = Pick<CatalogActivities, 'publishTemplate'> & Pick<BuildRecordActivities, 'endBuild'>;

/** Adds to a team's stored bytes as soon as they are stored. Those in `publishing` are wrapped to do that too. */
export const createStorageActivities = (
  meter: StorageMeter,
  builds: Builds,
  publishing: Publishing,
): StorageActivities & Publishing => ({
  countSnapshot: ({ snapshotId }) => meter.addSnapshot(snapshotId),

  async publishTemplate(publication) {
    await publishing.publishTemplate(publication);
    // A client is waiting for its snapshot.
    void meter.addTemplate(publication.templateId);
  },

  async endBuild(request) {
    await publishing.endBuild(request);
    const record = await builds.get(request.buildId);
    if (record?.product) await meter.addTemplate(record.templateId);
  },
});
