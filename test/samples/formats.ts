// Samples of one format version: formats/<version>/records.json, with the database, the volumes' folder and the block
// daemon's files beside it.
import { execFileSync } from 'node:child_process';
import { cpSync, globSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join, relative } from 'node:path';
import { gunzipSync, gzipSync } from 'node:zlib';
import { BlockDaemon } from '../../host/layers/daemon.ts';
import { homeVolumesDir } from '../../host/volumes/folder.ts';
import { currentBootId } from '../../util/process.ts';
import { blockDaemonOptions, MIB, writeAt } from '../support/blocks.ts';
import { dumpDatabase, loadDatabase } from './database.ts';

export const FORMATS = join(import.meta.dirname, 'formats');

/** The cluster secret of the samples, and of nothing else. */
export const SAMPLE_SECRET = 'sample-'.repeat(5);

/** A sample may hold these only sealed. */
export const SEALED = { secret: 'value-of-the-secret', signature: 'signs-the-events', params: 'for-the-extension' };

export const SAMPLE_DISK = {
  name: 'sample',
  bytes: MIB,
  layerId: '5a3b1e00-0000-4000-8000-000000000001',
  sealed: { offset: 512, text: 'in a sealed layer. '.repeat(100) },
  unsealed: { offset: 8192, text: 'in the writable layer' },
};

const RECORDS = [
  '*.json',
  'store/**',
  'host/*.json',
  'host/{ledger/ended,records}/*',
  'host/{ledger,machines,network,snapshots}/**/*.json',
];
/** Its paths are this machine's, and a later release reads only the cgroups in it. */
const JAIL = /jail\.json$/;
/** Only their names are kept. */
const LARGE = /^store\/(layers|uploads|archives)\/|\.state$/;
const NO_BOOT = '00000000-0000-0000-0000-000000000000';

const [DATABASE, VOLUMES] = ['database.sql.gz', 'volumes.tar.gz'];

export const asJson = (value) => `${JSON.stringify(value, undefined, 2)}\n`;

const asOnAnyMachine = (text, home) => text.replaceAll(currentBootId(), NO_BOOT).replaceAll(home, '/var/lib/aenv');

/** The records of a server's home and store, by path. */
export function readRecords(home) {
  const records = {};
  for (const entry of globSync(RECORDS, { cwd: home, withFileTypes: true })) {
    const path = join(entry.parentPath, entry.name);
    const name = relative(home, path);
    try {
      if (entry.isFile() && !JAIL.test(name)) records[name] = LARGE.test(name) ? '' : readFileSync(path, 'utf8');
    } catch (error) {
      if (error.code !== 'ENOENT') throw error;
    }
  }
  return JSON.parse(asOnAnyMachine(JSON.stringify(records), home));
}

/** All that a server has stored but its layers. `volumes` is a tar archive, which keeps owners and empty folders. */
export const readHome = (home) => ({
  records: readRecords(home),
  database: asOnAnyMachine(dumpDatabase(home), home),
  volumes: execFileSync('tar', ['--create', '--numeric-owner', '--sort=name', '.'], { cwd: homeVolumesDir(home) }),
});

/** `records.json` comes last, so a sample that has it is whole. */
export async function writeSample(folder, { records, database, volumes }) {
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
  await recordLayers(folder);
  writeFileSync(join(folder, DATABASE), gzipSync(database, { level: 9 }));
  writeFileSync(join(folder, VOLUMES), gzipSync(volumes, { level: 9 }));
  writeFileSync(join(folder, 'records.json'), asJson(Object.fromEntries(Object.entries(records).sort())));
}

export const restoreDatabase = (folder, home) =>
  loadDatabase(String(gunzipSync(readFileSync(join(folder, DATABASE)))), home);

export function restoreVolumes(folder, home) {
  mkdirSync(homeVolumesDir(home));
  execFileSync('tar', ['--extract', '--numeric-owner', `--file=${join(folder, VOLUMES)}`], {
    cwd: homeVolumesDir(home),
  });
}

export function restoreRecords(folder, home) {
  const records = JSON.parse(readFileSync(join(folder, 'records.json'), 'utf8'));
  for (const [name, text] of Object.entries(records)) {
    mkdirSync(dirname(join(home, name)), { recursive: true });
    writeFileSync(join(home, name), text);
  }
  return Object.keys(records);
}

/** One layer as a host holds it and as the store does, and an open disk that has been written since its seal. */
async function recordLayers(folder) {
  const { name, bytes, layerId, sealed, unsealed } = SAMPLE_DISK;
  const home = mkdtempSync(join(tmpdir(), 'aenv-blocks-'));
  const blocks = await BlockDaemon.start(await blockDaemonOptions(home));
  try {
    const disk = await blocks.openDisk(name, { layers: [], bytes });
    await writeAt(disk, sealed.offset, sealed.text);
    await blocks.sealDisk(name, layerId);
    await writeAt(disk, unsealed.offset, unsealed.text);
    await blocks.compress(layerId, join(folder, 'stored.layer'));
    cpSync(blocks.layerPath(layerId), join(folder, 'sealed.layer'));
    cpSync(join(home, 'blockd/exports'), join(folder, 'exports'), { recursive: true });
  } finally {
    await blocks.stop();
    rmSync(home, { recursive: true });
  }
}
