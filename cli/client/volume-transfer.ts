// `aenv volume upload` and `download`, which place things as `upload` and `download` do.
import { createReadStream } from 'node:fs';
import { realpath } from 'node:fs/promises';
import type { IncomingMessage } from 'node:http';
import { posix } from 'node:path';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import type { Pack } from 'tar-stream';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { VolumeWithToken } from '../../domain/volume-records.ts';
import { VolumeEntry } from '../../domain/volumes.ts';
import { formatBytes } from '../../util/format.ts';
import { packed } from '../../util/tar.ts';
import { type Api, unlessNotFound } from './api.ts';
import { type HttpRequest, isBroken, parseAnswer, send } from './http.ts';
import { note } from './output.ts';
import { withProgress } from './progress.ts';
import { type FileItem, treeOf } from './tar.ts';
import { placeOf, receive, statsOfSource, summary, type TransferOptions } from './transfer.ts';
import { volumeRoute } from './volumes.ts';

const PARALLEL_UPLOADS = 8;
const MODE_BITS = 0o777;

type Query = Record<string, string | number | boolean | undefined>;

/** One volume's content routes. They are at the server's own URL, so its `domain` is not needed. */
class Content {
  readonly #url: string;
  readonly #token: string;

  constructor(api: Api, { volumeID, token }: VolumeWithToken) {
    this.#url = `${api.url}/volumecontent/${volumeID}`;
    this.#token = token;
  }

  static async open(api: Api, volume: string): Promise<Content> {
    return new Content(api, await api.get(volumeRoute(volume), VolumeWithToken));
  }

  stat(path: string): Promise<VolumeEntry | undefined> {
    return unlessNotFound(this.call('GET', 'path', { path }, VolumeEntry));
  }

  async call<T>(
    method: string,
    kind: string,
    query: Query,
    answer: z.ZodType<T>,
    body?: HttpRequest['body'],
  ): Promise<T> {
    return parseAnswer(answer, await text(await this.send(method, kind, query, body)));
  }

  send(method: string, kind: string, query: Query, body?: HttpRequest['body']): Promise<IncomingMessage> {
    const url = new URL(`${this.#url}/${kind}`);
    for (const [name, value] of Object.entries(query))
      if (value !== undefined) url.searchParams.set(name, String(value));
    return send(url, { method, headers: { authorization: `Bearer ${this.#token}` }, body });
  }
}

export async function upload(
  api: Api,
  volume: string,
  local: string,
  remote: string,
  owner: { uid?: number; gid?: number },
): Promise<void> {
  const stats = await statsOfSource(local);
  const content = await Content.open(api, volume);
  const { folder, name } = placeOf(local, remote, (await content.stat(remote))?.type === 'directory');
  const target = posix.resolve('/', folder, name);
  const tree = await treeOf({ name: target, path: await realpath(local), stats });
  const {
    folders = [],
    files = [],
    others = [],
  } = Object.groupBy(tree, (item) => (item.stats.isDirectory() ? 'folders' : item.stats.isFile() ? 'files' : 'others'));
  for (const item of others) note(`Skipped ${item.path}, which is not a file or a folder.`);
  const queryOf = (item: FileItem): Query => ({
    path: posix.normalize(item.name),
    mode: item.stats.mode & MODE_BITS,
    force: true,
    ...owner,
  });
  const sizes = files.map((item) => item.stats.size);
  const total = formatBytes(sizes.reduce((sum, size) => sum + size, 0));

  await withProgress(`Uploading ${local}`, async (progress) => {
    let sent = 0;
    async function* bytesOf({ path }: FileItem): AsyncGenerator<Buffer> {
      for await (const chunk of createReadStream(path) as AsyncIterable<Buffer>) {
        progress.detail = `${formatBytes((sent += chunk.length))} of ${total}`;
        yield chunk;
      }
    }
    async function work(): Promise<void> {
      for (let file = files.pop(); file; file = files.pop()) {
        await content.call('PUT', 'file', queryOf(file), VolumeEntry, bytesOf(file));
      }
    }
    for (const item of folders) await content.call('POST', 'dir', queryOf(item), VolumeEntry);
    // After a failure, no more files are begun.
    await Promise.all(Array.from({ length: PARALLEL_UPLOADS }, work)).finally(() => (files.length = 0));
  });
  note(`Uploaded ${target} (${summary(sizes)}).`);
}

/** Adds what is at `path`, and all below it. A link stays a link, and is never followed. */
async function addTree(archive: Pack, content: Content, path: string, name: string, entry: VolumeEntry): Promise<void> {
  const header = { name, mode: entry.mode, mtime: new Date(Math.max(Date.parse(entry.mtime), 0)) };
  if (entry.type === 'file') {
    const bytes = await content.send('GET', 'file', { path });
    return pipeline(bytes, archive.entry({ ...header, type: 'file', size: Number(bytes.headers['content-length']) }));
  }
  const type = entry.type === 'unknown' ? 'fifo' : entry.type;
  archive.entry({ ...header, type, linkname: entry.target }, Buffer.alloc(0));
  if (type !== 'directory') return;
  for (const child of await content.call('GET', 'dir', { path }, z.array(VolumeEntry))) {
    if ((child.name + (child.target ?? '')).includes('\uFFFD')) {
      throw new AenvError('unsupported', `The name or link ${child.path} is not UTF-8; rename it in a sandbox.`);
    }
    await addTree(archive, content, posix.join(path, child.name), `${name}/${child.name}`, child);
  }
}

export async function download(
  api: Api,
  volume: string,
  remote: string,
  local: string,
  options: Pick<TransferOptions, 'force'>,
): Promise<void> {
  const content = await Content.open(api, volume);
  const source = await content.stat(remote);
  if (!source) throw new AenvError('not-found', `The volume ${volume} has no ${remote}.`);
  // As a tar, so that it passes the same checks as a sandbox's files.
  const tar = packed(async (archive) => {
    await addTree(archive, content, remote, '.', source).catch((error: unknown) => {
      throw isBroken(error) ? new AenvError('unavailable', `The download of ${remote} broke off; try again.`) : error;
    });
    archive.finalize();
  });
  await receive(remote, local, options, () => Promise.resolve(tar));
}
