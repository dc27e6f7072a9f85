import { formatBytes } from '../../util/format.ts';
import { Progress } from '../../util/progress.ts';

/** Work that ends at once shows nothing. */
export async function withProgress<T>(title: string, work: (progress: Progress) => Promise<T>): Promise<T> {
  const progress = new Progress(title);
  try {
    return await work(progress);
  } finally {
    progress.stop();
  }
}

/** Passes `chunks` on, and shows how many bytes have passed. */
export async function* counting(
  progress: Progress,
  chunks: AsyncIterable<Buffer>,
  total?: number,
): AsyncGenerator<Buffer> {
  let bytes = 0;
  for await (const chunk of chunks) {
    bytes += chunk.length;
    progress.detail = formatBytes(Math.min(bytes, total ?? bytes)) + (total ? ` of ${formatBytes(total)}` : '');
    yield chunk;
  }
}
