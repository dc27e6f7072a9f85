// The folder that holds every volume. It has an id, by which the hosts of a fleet find out that they do not share it.
import { randomUUID } from 'node:crypto';
import { link, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { FleetRecord } from '../../domain/hosts/host.ts';
import { FORMAT, Format } from '../../domain/record.ts';
import { draftOf, privateFolder, readRecord, syncPath } from '../../store/files.ts';
import { fleetRecord } from '../../store/fleet.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { updateRecord } from '../../store/records.ts';
import { hasCode } from '../../util/errors.ts';

const FolderRecord = z.object({ format: Format, id: z.uuid() });

/** The default of `aenv serve`. */
export const homeVolumesDir = (home: string): string => join(home, 'volumes');

const recordPath = (directory: string): string => join(directory, 'folder.json');

export const readFolderId = async (directory: string): Promise<string | undefined> =>
  (await readRecord(recordPath(directory), FolderRecord))?.id;

/** Makes the folder and its id at the first call. Of hosts that do so at once, one wins. */
export async function ensureFolderId(directory: string): Promise<string> {
  const known = await readFolderId(directory);
  if (known) return known;
  const path = recordPath(await privateFolder(directory));
  const draft = draftOf(path);
  try {
    await writeFile(draft, JSON.stringify({ format: FORMAT, id: randomUUID() }), { mode: 0o600, flush: true });
    await link(draft, path);
    await syncPath(directory);
  } catch (error) {
    if (!hasCode(error, 'EEXIST')) throw error;
  } finally {
    await rm(draft, { force: true });
  }
  return ensureFolderId(directory);
}

export function wrongFolder(directory: string): AenvError {
  const remedy = `mount the shared one there, or give up all volumes by deleting "volumesId" from the store's ${keys.fleet}`;
  return new AenvError(
    'invalid',
    `AENV_VOLUMES_DIR: ${directory} is not the folder in which this fleet keeps its volumes; ${remedy}.`,
  );
}

/** Ties a fleet to the first folder that a host brings, and refuses any other. */
export async function joinSharedFolder(store: ObjectStore, directory: string): Promise<void> {
  // Nothing is written to a mount point whose file system is missing.
  const id = (await fleetRecord(store)).volumesId ? await readFolderId(directory) : await ensureFolderId(directory);
  await updateRecord(store, keys.fleet, FleetRecord, (fleet) => {
    if (!fleet?.volumesId) return fleet && { ...fleet, volumesId: id };
    if (fleet.volumesId === id) return undefined;
    throw wrongFolder(directory);
  });
}
