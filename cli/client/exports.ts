// Starts an export, follows it, and saves its archive.
import { createHash } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { lstat, rename } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { type ExportProgress, ExportView, SnapshotSource } from '../../domain/exports.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import { syncPath } from '../../store/files.ts';
import { unlessMissing } from '../../util/errors.ts';
import { formatBytes } from '../../util/format.ts';
import { type Api, poll, route } from './api.ts';
import { looksLikePath } from './archives.ts';
import { isBroken } from './http.ts';
import { withTemplate } from './ids.ts';
import { loginsFor } from './logins.ts';
import { formatTime, note, type OutputOptions, print, printList } from './output.ts';
import { withProgress } from './progress.ts';
import { withScratch } from './scratch.ts';

interface WatchOptions {
  force?: boolean;
  timeout?: number;
}

const PHASES: Record<ExportProgress['phase'], string> = {
  waiting: 'waiting for its host',
  preparing: 'preparing the disk',
  packing: 'packing',
  uploading: 'uploading',
};

const partOf = (bytes: number, total: number): string => `${formatBytes(bytes)} of ${formatBytes(total)}`;

const describe = ({ phase, bytes = 0, totalBytes }: ExportProgress): string =>
  PHASES[phase] + (totalBytes === undefined ? '' : ` ${partOf(bytes, totalBytes)}`);

const nameInArchive = (path: string): string =>
  `localhost/${
    basename(path, '.tar')
      .toLowerCase()
      .match(/[a-z0-9]+/g)
      ?.join('-') ?? 'snapshot'
  }`;

/** Fails unless a file may be put there. */
async function requireFree(path: string, force = false): Promise<void> {
  if (/\.(gz|tgz)$/.test(path))
    throw new AenvError('invalid', `Its layers are compressed already; name the archive .tar.`);
  const [folder, found] = await Promise.all([dirname(path) + '/', path].map((each) => unlessMissing(lstat(each))));
  if (!folder) throw new AenvError('not-found', `The folder ${dirname(path)} does not exist; check the path.`);
  if (found && !found.isFile()) throw new AenvError('conflict', `${path} exists and is not a file; give another path.`);
  if (found && !force) throw new AenvError('conflict', `${path} exists; add --force to replace it.`);
}

/** The file appears whole or not at all. After an outage the download goes on from where it stopped. */
async function download(api: Api, view: ExportView, path: string, force?: boolean): Promise<void> {
  const { exportID, archiveBytes = 0, archiveDigest } = view;
  await withScratch(join(dirname(path), '.aenv-export-'), async (scratch) => {
    const [draft, hash] = [join(scratch, 'archive'), createHash('sha256')];
    let bytes = 0;
    await withProgress(`Downloading ${path}`, (progress) =>
      poll(async () => {
        const before = bytes;
        const response = await api.open(route`/exports/${exportID}/archive`, { range: `bytes=${bytes}-` });
        async function* content(): AsyncGenerator<Buffer> {
          try {
            for await (const chunk of response as AsyncIterable<Buffer>) {
              hash.update(chunk);
              progress.detail = partOf((bytes += chunk.length), archiveBytes);
              yield chunk;
            }
          } catch (error) {
            if (!isBroken(error)) throw error;
          }
        }
        await pipeline(content(), createWriteStream(draft, { flags: 'a', mode: 0o600 }));
        if (bytes === before) throw new AenvError('unavailable', `The connection to ${api.url} broke; try again.`);
        return bytes >= archiveBytes;
      }),
    );
    if (`sha256:${hash.digest('hex')}` !== archiveDigest) {
      throw new AenvError('failed', 'The archive does not match its digest; export again.');
    }
    await syncPath(draft);
    await requireFree(path, force);
    await rename(draft, path);
  });
  await syncPath(dirname(path));
  // It would count as the team's for a day. A read-only key may not delete it.
  await api.send('DELETE', route`/exports/${exportID}`).catch(() => undefined);
}

/** Leaving early does not stop the export. */
async function follow(api: Api, id: string, timeout?: number): Promise<ExportView> {
  const deadline = Date.now() + (timeout ?? Infinity) * 1000;
  const read = (): Promise<ExportView> => api.get(route`/exports/${id}`, ExportView);
  let view = await read();
  await withProgress(`Exporting ${view.snapshotID}`, (progress) =>
    poll(async () => {
      view = await read();
      if (view.progress) progress.detail = describe(view.progress);
      if (view.state !== 'running' || Date.now() < deadline) return view.state !== 'running';
      const remedy = `it goes on, and \`aenv export watch ${id}\` follows it`;
      throw new AenvError('failed', `The export has not finished in ${timeout ?? 0} s; ${remedy}.`);
    }),
  );
  if (view.state === 'cancelled') throw new AenvError('failed', 'The export was cancelled.');
  if (view.state === 'failed') throw new AenvError('failed', `The export failed: ${view.error ?? ''}`);
  return view;
}

/** Prints the image's full reference, or the path of its archive. */
export async function watch(
  api: Api,
  id: string,
  path: string | undefined,
  { force, timeout }: WatchOptions,
): Promise<void> {
  if (path !== undefined) await requireFree(path, force);
  const view = await follow(api, id, timeout);
  for (const text of view.notes ?? []) note(text);
  if (path !== undefined) {
    await download(api, view, path, force);
    note(`\`docker load --input\` or \`podman load --input\` makes it ${view.image}.`);
    print(path);
  } else if (view.archive) {
    note(`Its archive is ready; \`aenv export watch ${id} <file.tar>\` saves it.`);
  } else {
    print(`${view.image}@${view.digest ?? ''}`);
  }
}

export async function start(
  api: Api,
  snapshot: string,
  destination: string,
  options: WatchOptions & { tag?: string; detach?: boolean },
): Promise<void> {
  const path = looksLikePath(destination) ? destination : undefined;
  if (path === undefined && options.tag !== undefined) throw new AenvError('invalid', '--tag is only for an archive.');
  const image = path === undefined ? destination : (options.tag ?? nameInArchive(path));
  parseImageReference(image);
  if (path !== undefined) await requireFree(path, options.force);

  const { exportID } = await withTemplate(api, snapshot, async (snapshotID) => {
    const { image: source } = await api.get(route`/snapshots/${snapshotID}/source`, SnapshotSource);
    const logins = await loginsFor([...(path === undefined ? [image] : []), ...(source === undefined ? [] : [source])]);
    const where = path === undefined ? { force: options.force } : { archive: true };
    return api.post('/exports', { snapshotID, image, ...where, logins }, ExportView);
  });
  const command = `aenv export watch ${exportID}${path === undefined ? '' : ` ${path}`}`;
  note(`The export runs on the server; \`${command}\` follows it, and \`aenv export rm ${exportID}\` stops it.`);
  if (options.detach) return print(exportID);
  await watch(api, exportID, path, options);
}

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.get('/exports', z.array(ExportView)), options, {
    EXPORT: (row) => row.exportID,
    SNAPSHOT: (row) => row.snapshotID,
    IMAGE: (row) => row.image,
    CREATED: (row) => formatTime(row.createdAt),
    STATE: (row) => (row.progress ? describe(row.progress) : row.state),
    ARCHIVE: (row) => row.archiveBytes && formatBytes(row.archiveBytes),
    ERROR: (row) => row.error,
  });
}

export async function remove(api: Api, ids: string[]): Promise<void> {
  for (const id of ids) {
    await api.send('DELETE', route`/exports/${id}`);
    print(id);
  }
}
