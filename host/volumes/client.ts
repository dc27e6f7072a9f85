// The calls that `aenv-volumed` answers on its socket.
import { addAbortListener } from 'node:events';
import { posix } from 'node:path';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { VolumeEntry, VolumeUsage } from '../../domain/volumes.ts';
import type { Call } from './call.ts';
import type { VolumeFiles, VolumeFolders, VolumeService } from './service.ts';

const MAX_PATH_BYTES = 4095;
const MAX_DEPTH = 10;

const Time = z.int().transform((ms) => new Date(ms).toISOString());
const Entry = VolumeEntry.extend({ atime: Time, mtime: Time, ctime: Time });
const Nothing = z.null().transform(() => undefined);

export type StartCall = (request: object) => Promise<Call>;

async function during<T>(starting: Promise<Call>, work: (call: Call) => Promise<T>): Promise<T> {
  const call = await starting;
  try {
    return await work(call);
  } finally {
    call.close();
  }
}

const ask = <T>(starting: Promise<Call>, schema: z.ZodType<T>): Promise<T> =>
  during(starting, (call) => call.answer(schema));

/** From the volume's root, above which `..` leads nowhere. */
function normalise(given: string): string {
  const path = posix.resolve('/', given);
  if (path.includes('\0') || !path.isWellFormed() || Buffer.byteLength(path) > MAX_PATH_BYTES) {
    throw new AenvError('invalid', `A path must be text of at most ${MAX_PATH_BYTES} bytes, without a NUL.`);
  }
  return path;
}

export const guestHolds =
  (start: StartCall): VolumeService['hold'] =>
  async (address, signal) => {
    const call = await start({ op: 'hold', address });
    addAbortListener(signal, () => call.close());
    await call.answer(Nothing);
  };

export const volumeFolders = (start: StartCall): VolumeFolders => ({
  create: (id, limitBytes) => ask(start({ op: 'create', id, limitBytes }), Nothing),
  setLimit: (id, limitBytes) => ask(start({ op: 'setLimit', id, limitBytes }), Nothing),
  remove: (id) => ask(start({ op: 'remove', id }), Nothing),
  usage: async (id) => (await ask(start({ op: 'usage', id }), VolumeUsage.nullable())) ?? undefined,
  list: ({ after, limit }) => ask(start({ op: 'list', after, limit }), z.array(VolumeUsage)),
});

export function volumeFiles(start: StartCall): VolumeFiles {
  const at = async (id: string, path: string, call: object): Promise<Call> =>
    start({ op: 'content', id, path: normalise(path), call });
  return {
    stat: (id, path) => ask(at(id, path, { op: 'stat' }), Entry),
    change: (id, path, attributes) => ask(at(id, path, { ...attributes, op: 'change' }), Entry),
    remove: (id, path) => ask(at(id, path, { op: 'remove' }), Nothing),
    async list(id, path, depth) {
      if (depth < 1 || depth > MAX_DEPTH) throw new AenvError('invalid', `The depth must be from 1 to ${MAX_DEPTH}.`);
      return ask(at(id, path, { op: 'list', depth }), z.array(Entry));
    },
    makeFolder: (id, path, creation) => ask(at(id, path, { ...creation, op: 'makeFolder' }), Entry),
    async read(id, path) {
      const call = await at(id, path, { op: 'read' });
      try {
        const size = await call.answer(z.int());
        return { size, content: call.download(size) };
      } catch (error) {
        call.close();
        throw error;
      }
    },
    write(id, path, content, creation) {
      // It may fail before it is read, which `upload` then reports.
      content.on('error', () => undefined);
      return during(at(id, path, { ...creation, op: 'write' }), async (call) => {
        await call.answer(Nothing);
        return call.upload(content, Entry);
      });
    },
  };
}
