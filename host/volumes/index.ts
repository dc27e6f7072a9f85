import { chmod, stat } from 'node:fs/promises';
import { join } from 'node:path';
import type { Logger } from 'pino';
import type { Settings } from '../../config/settings/schema.ts';
import { AenvError } from '../../domain/errors.ts';
import { privateFolder } from '../../store/files.ts';
import { messageOf } from '../../util/errors.ts';
import { connectUnix } from '../../util/unix-socket.ts';
import { Call, interrupted } from './call.ts';
import { guestHolds, type StartCall, volumeFiles, volumeFolders } from './client.ts';
import { VolumeDaemon } from './daemon.ts';
import { ensureFolderId, homeVolumesDir } from './folder.ts';
import type { VolumeService } from './service.ts';

export interface VolumeServerOptions {
  /** The folder of `aenv-volumed`. */
  nativeDir: string;
  /** For this host alone. */
  directory: string;
  /** On which guests reach the host. */
  address: string;
  logger: Logger;
}

export interface VolumeServer extends VolumeService {
  exports: VolumeDaemon;
  stop(): Promise<void>;
}

export async function startVolumeServer(volumesDir: string, options: VolumeServerOptions): Promise<VolumeServer> {
  const folderId = await ensureFolderId(volumesDir);
  // Guests choose their files' owners and modes, so only this keeps the host's other users out.
  const root = await privateFolder(volumesDir, 'data');
  if ((await stat(root)).mode & 0o077) await chmod(root, 0o700);
  const directory = await privateFolder(options.directory);
  const program = join(options.nativeDir, 'aenv-volumed');
  const daemon = await VolumeDaemon.start({ ...options, program, root, directory });
  const start: StartCall = async (request) => {
    await daemon.requireRunning();
    const connecting = connectUnix(join(directory, 'control.sock'));
    return new Call(await connecting.catch((cause: unknown) => Promise.reject(interrupted(cause))), request);
  };
  const stop = (): Promise<void> => daemon.stop();
  return {
    folderId,
    folders: volumeFolders(start),
    files: volumeFiles(start),
    exports: daemon,
    hold: guestHolds(start),
    stop,
  };
}

/** A folder that the operator chose must work. With the default one, a server whose home cannot hold volumes has none. */
export async function openVolumes(
  { home, volumesDir }: Pick<Settings, 'home' | 'volumesDir'>,
  options: VolumeServerOptions,
): Promise<VolumeServer | undefined> {
  if (volumesDir === undefined) return undefined;
  try {
    return await startVolumeServer(volumesDir, options);
  } catch (cause) {
    const message = `AENV_VOLUMES_DIR: volumes cannot be served from ${volumesDir}: ${messageOf(cause).replace(/\.$/, '')}.`;
    if (volumesDir !== homeVolumesDir(home)) throw new AenvError('invalid', message, { cause });
    options.logger.error(message);
    return undefined;
  }
}
