// Packs a disk as an OCI layer. Only a confined `aenv-convert` parses it, and all that that sends is bounded.
import { createHash } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { getPriority, setPriority } from 'node:os';
import { dirname } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { execa } from 'execa';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { Digest, type ImageBlob } from '../../domain/images/image.ts';
import { diskSpace } from '../../store/disk-space.ts';
import { exposeToOomKiller } from '../../util/oom.ts';
import { answerOf } from '../images/converter.ts';
import type { LayerLimits } from '../images/index.ts';
import { parseJson } from '../images/oci.ts';
import type { ByteRange } from '../layers/blocks.ts';

const FAILURE = 'The disk cannot be exported';
const MAX_OUTPUT_BYTES = 32 << 20;
/** Sandboxes come first. */
const NICENESS = 10;
/** What gzip can add to data that does not compress. */
const GZIP_GROWTH = 1.01;

const Packing = z.object({ bytes: z.int(), totalBytes: z.int() });

const Packed = z.object({
  diffId: Digest,
  /** That of the request's `user`. */
  home: z.string().max(4096),
  /** Files that a layer has no form for. */
  leftOut: z.object({ count: z.int(), examples: z.array(z.string()).max(3) }),
});

export type PackedLayer = ImageBlob & z.infer<typeof Packed>;

export interface LayerRequest extends LayerLimits {
  /** All files, and not only those that differ from the image's. */
  whole: boolean;
  /** Outside these, the disk and the image's are equal. */
  written: ByteRange[];
  /** The time of whiteouts, and of files from which aenv's part was taken. */
  seconds: number;
  user: string;
  /** Whether aenv has started the image's systemd. */
  init: boolean;
  /** Tells the certificate of the header rules' authority from others. */
  authority: string;
  /** Of the bundle that aenv gives to an image that has none. */
  publicAuthorities: Digest;
  /** Bundles of certificates whose names do not say so. */
  bundles: string[];
}

export interface PackOptions {
  /** The path of `aenv-convert`. */
  program: string;
  disk: string;
  /** The disk as its image was. */
  imageDisk?: string;
  request: LayerRequest;
  /** The file to make. */
  path: string;
  signal: AbortSignal;
  onProgress: (progress: z.infer<typeof Packing>) => void;
}

export async function packLayer({
  program,
  disk,
  imageDisk,
  request,
  path,
  signal,
  onProgress,
}: PackOptions): Promise<PackedLayer> {
  const child = execa(program, ['export', disk, ...(imageDisk === undefined ? [] : [imageDisk])], {
    input: JSON.stringify(request),
    stdio: ['pipe', 'pipe', 'pipe', 'pipe'],
    buffer: { fd3: false },
    maxBuffer: MAX_OUTPUT_BYTES,
    cancelSignal: signal,
    killSignal: 'SIGKILL',
    reject: false,
  });
  if (child.pid !== undefined) {
    exposeToOomKiller(child.pid);
    setPriority(child.pid, Math.max(getPriority(), NICENESS));
  }

  const hash = createHash('sha256');
  let size = 0;
  async function* measured(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of chunks) {
      size += chunk.length;
      if (size > request.maxBytes * GZIP_GROWTH) throw new AenvError('invalid', `${FAILURE}: its layer is too large.`);
      if (diskSpace(dirname(path)).spareBytes < chunk.length) {
        throw new AenvError('exhausted', `${FAILURE}: the host's disk has no room for its layer; free some space.`);
      }
      hash.update(chunk);
      yield chunk;
    }
  }
  async function follow(): Promise<void> {
    for await (const line of child.iterable()) {
      const progress = Packing.safeParse(parseJson(line)).data;
      if (progress) onProgress(progress);
    }
  }
  const saving = pipeline(child.stdio[3], measured, createWriteStream(path, { mode: 0o600 }));
  saving.catch(() => child.kill());
  const [result] = await Promise.all([child, Promise.allSettled([saving, follow()])]);
  signal.throwIfAborted();
  await saving;
  return { ...Packed.parse(answerOf(FAILURE, result)), digest: `sha256:${hash.digest('hex')}`, size };
}
