import { statfs } from 'node:fs/promises';
import type { Settings } from '../../config/settings/schema.ts';
import { FleetRecord } from '../../domain/hosts/host.ts';
import { homeVolumesDir, readFolderId, wrongFolder } from '../../host/volumes/folder.ts';
import { keys } from '../../store/keys.ts';
import { getRecord } from '../../store/records.ts';
import { type Finding, ok, problem, warning } from './finding.ts';
import { nearestExisting, openExistingStore } from './host.ts';

const [FUSE, OVERLAY] = [0x6573_5546, 0x794c_7630];
/** ext4, XFS, Btrfs, ZFS and tmpfs. */
const LOCAL = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x0102_1994];

async function fleetsFolderId(settings: Settings): Promise<string | undefined> {
  const store = await openExistingStore(settings);
  return store && (await getRecord(store, keys.fleet, FleetRecord))?.volumesId;
}

export async function volumesFinding(settings: Settings, inFleet: boolean): Promise<Finding> {
  // The store's own check says what is wrong with it.
  const expected = inFleet ? await fleetsFolderId(settings).catch(() => undefined) : undefined;
  if (inFleet && settings.volumesDir === undefined) {
    return expected
      ? warning('Other hosts serve volumes, and this one cannot; set AENV_VOLUMES_DIR to their folder.')
      : ok('Off, since AENV_VOLUMES_DIR is not set.');
  }
  const { volumesDir: directory = homeVolumesDir(settings.home) } = settings;
  if (expected && expected !== (await readFolderId(directory))) throw wrongFolder(directory);

  const { type } = await statfs(nearestExisting(directory));
  const remedy = 'point AENV_VOLUMES_DIR at another file system';
  if (type === FUSE) {
    const status = directory === homeVolumesDir(settings.home) ? warning : problem;
    return status(`${directory} is on FUSE, which cannot hold volumes; ${remedy}.`);
  }
  if (type === OVERLAY) return warning(`${directory} is on overlayfs, which needs nfs_export=on; or ${remedy}.`);
  const isLocal = inFleet && LOCAL.includes(type);
  return ok(
    `In ${directory}${isLocal ? ', whose file system is local, so other machines must mount it from here' : ''}.`,
  );
}
