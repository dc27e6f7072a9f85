import { randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import { z } from 'zod';
import { FORMAT, Format } from '../domain/record.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { putRecord, updateRecord } from './records.ts';

const CHUNK_BYTES = 4 << 20;

/** The collector keeps an upload for a while after `usedAt`. */
export const UploadName = z.object({ format: Format, uploadId: z.uuid(), usedAt: z.iso.datetime().optional() });

/**
 * Archives for builds. A files hash cannot be checked against its archive, so it only points at one: uploading again
 * replaces a bad archive, and does not change what a running build reads. So each team has hashes of its own.
 */
export class Uploads {
  readonly #store: ObjectStore;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async save(filesHash: string, content: AsyncIterable<Uint8Array>, teamId?: string): Promise<void> {
    const uploadId = randomUUID();
    await this.#store.upload(keys.upload(uploadId), Readable.from(content, { objectMode: false }));
    const usedAt = new Date().toISOString();
    await putRecord(this.#store, keys.uploadName(filesHash, teamId), { format: FORMAT, uploadId, usedAt });
  }

  /** The id of the latest upload with this hash, if it is still there. */
  async find(filesHash: string, teamId?: string): Promise<string | undefined> {
    const usedAt = new Date().toISOString();
    const key = keys.uploadName(filesHash, teamId);
    const uploadId = (await updateRecord(this.#store, key, UploadName, (name) => name && { ...name, usedAt }))
      ?.uploadId;
    return uploadId && (await this.#store.size(keys.upload(uploadId))) !== undefined ? uploadId : undefined;
  }

  readRange(uploadId: string, offset: number, length: number): Promise<Buffer> {
    return this.#store.readRange(keys.upload(uploadId), offset, length);
  }

  async *read(uploadId: string): AsyncGenerator<Buffer> {
    for (let offset = 0; ; offset += CHUNK_BYTES) {
      const chunk = await this.readRange(uploadId, offset, CHUNK_BYTES);
      yield chunk;
      if (chunk.length < CHUNK_BYTES) return;
    }
  }
}
