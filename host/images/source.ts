import { createHash } from 'node:crypto';
import { AenvError } from '../../domain/errors.ts';
import { shortDigest, type Digest, type ImageBlob, type ResolvedImage } from '../../domain/images/image.ts';

export type Chunks = AsyncIterable<Uint8Array>;

/** One image, in a registry or an archive. Its blobs can be read without resolving it first. */
export interface ImageSource {
  resolve(signal?: AbortSignal): Promise<ResolvedImage>;
  /** Whether `resolve` would still give this `rootDigest`. Asking a registry does not count as a pull. */
  isAt?(rootDigest: Digest, signal?: AbortSignal): Promise<boolean>;
  /** Starts when it is first read. If the blob does not match its digest it throws, so trust nothing before its end. */
  streamBlob(blob: ImageBlob, signal?: AbortSignal): Chunks;
  /** Fewer bytes come back only at the blob's end. A digest cannot vouch for a part, so nothing checks them. */
  readRange(blob: ImageBlob, offset: number, length: number, signal?: AbortSignal): Promise<Buffer>;
}

export const digestOf = (bytes: Uint8Array): Digest => `sha256:${createHash('sha256').update(bytes).digest('hex')}`;

export const digestMismatch = (digest: Digest): AenvError =>
  new AenvError('invalid', `Blob ${shortDigest(digest)} does not match its digest; push or save the image again.`);

export async function* verified(chunks: Chunks, blob: ImageBlob): Chunks {
  const hash = createHash('sha256');
  let size = 0;
  for await (const chunk of chunks) {
    size += chunk.length;
    if (size > blob.size) throw digestMismatch(blob.digest);
    hash.update(chunk);
    yield chunk;
  }
  if (size < blob.size || `sha256:${hash.digest('hex')}` !== blob.digest) throw digestMismatch(blob.digest);
}
