import { once } from 'node:events';
import { closeSync, openSync } from 'node:fs';
import { connect, type Socket } from 'node:net';
import { basename, dirname } from 'node:path';

/** Calls `use` with a short alias of `path`, because a socket's address holds only 107 bytes. */
async function withShortPath<T>(path: string, use: (alias: string) => Promise<T>): Promise<T> {
  const folder = openSync(dirname(path), 'r');
  try {
    return await use(`/proc/self/fd/${folder}/${basename(path)}`);
  } finally {
    closeSync(folder);
  }
}

export const connectUnix = (path: string): Promise<Socket> =>
  withShortPath(path, async (alias) => {
    const socket = connect(alias);
    await once(socket, 'connect');
    return socket;
  });
