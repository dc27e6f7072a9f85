import pLimit from 'p-limit';

const BATCH = 500;
const PARALLEL = 16;

export async function* inBatches<T>(items: AsyncIterable<T>, size = BATCH): AsyncGenerator<T[]> {
  let batch: T[] = [];
  for await (const item of items) {
    if (batch.push(item) < size) continue;
    yield batch;
    batch = [];
  }
  if (batch.length > 0) yield batch;
}

export const inParallel = <T, R>(items: Iterable<T>, work: (item: T) => Promise<R>): Promise<R[]> =>
  pLimit(PARALLEL).map(items, work);

/** Works through a stream of any length, a few items at a time. */
export async function forEach<T>(
  items: AsyncIterable<T>,
  signal: AbortSignal,
  work: (item: T) => Promise<unknown>,
): Promise<void> {
  for await (const batch of inBatches(items)) {
    signal.throwIfAborted();
    await inParallel(batch, work);
  }
}

/** Undefined if there are more than `maxBytes`, and then the rest is not read. */
export async function collect(chunks: AsyncIterable<Uint8Array>, maxBytes: number): Promise<Buffer | undefined> {
  const parts: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of chunks) {
    size += chunk.length;
    if (size > maxBytes) return undefined;
    parts.push(chunk);
  }
  return Buffer.concat(parts);
}
