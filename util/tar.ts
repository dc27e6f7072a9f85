import { type Pack, pack } from 'tar-stream';

/** The tar that `fill` writes and finalizes. If `fill` fails, reading fails with its error. */
export async function* packed(fill: (archive: Pack) => Promise<void>): AsyncGenerator<Buffer> {
  const archive = pack();
  const failure = fill(archive).catch((error: unknown) => {
    archive.destroy();
    return error as Error;
  });
  try {
    for await (const chunk of archive) yield chunk as Buffer;
  } catch (error) {
    throw (await failure) ?? error;
  }
}
