import { randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import { z } from 'zod';
import { FORMAT } from '../domain/record.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { putRecord, updateRecord } from './records.ts';
import { UploadName } from './uploads.ts';

/** How long the collector keeps one that no build uses. */
export const CACHE_MOUNT_KEPT_MS = 7 * 24 * 3600 * 1000;

const SavedMount = UploadName.extend({ savedBy: z.uuid() });
export type SavedMount = z.infer<typeof SavedMount>;

/** The content of `RUN --mount=type=cache`. Each is a name for an upload, so saving one disturbs none of its readers. */
export class CacheMounts {
  readonly #store: ObjectStore;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async find(hash: string): Promise<SavedMount | undefined> {
    const usedAt = new Date().toISOString();
    const key = keys.cacheMount(hash);
    const saved = await updateRecord(this.#store, key, SavedMount, (current) => current && { ...current, usedAt });
    return saved && (await this.#store.size(keys.upload(saved.uploadId))) !== undefined ? saved : undefined;
  }

  async save(hash: string, buildId: string, tar: AsyncIterable<Uint8Array>): Promise<void> {
    const uploadId = randomUUID();
    await this.#store.upload(keys.upload(uploadId), Readable.from(tar, { objectMode: false }));
    const usedAt = new Date().toISOString();
    await putRecord(this.#store, keys.cacheMount(hash), { format: FORMAT, uploadId, usedAt, savedBy: buildId });
  }
}
