import { AenvError } from '../domain/errors.ts';
import type { VolumeLimit } from '../domain/volume-requests.ts';
import type { RpcMethod } from '../fleet/rpc.ts';
import type { Host } from '../host/index.ts';
import type { VolumeService } from '../host/volumes/service.ts';
import { inParallel } from '../util/streams.ts';
import type { RpcHandlers } from './rpc.ts';

type VolumeMethod = Extract<RpcMethod, `${string}${'Volume' | 'Volumes'}` | 'volumeUsage'>;

/** What a host does for the methods of `fleet/rpc.ts` that are about volumes. */
export function volumeHandlers(host: Pick<Host, 'name' | 'volumes'>): Pick<RpcHandlers, VolumeMethod> {
  function service(): VolumeService {
    // It may have started again without the setting, which an API server has yet to hear of.
    if (!host.volumes) throw new AenvError('unavailable', `Host ${host.name} has no AENV_VOLUMES_DIR.`);
    return host.volumes;
  }
  const done = (work: Promise<unknown>): Promise<null> => work.then(() => null);

  async function setLimit({ id, limitBytes }: VolumeLimit): Promise<void> {
    try {
      await service().folders.setLimit(id, limitBytes);
    } catch (error) {
      // One that has just been deleted must not spare the others.
      if (!(error instanceof AenvError) || error.kind !== 'not-found') throw error;
    }
  }

  return {
    createVolume: ({ id, limitBytes }) => done(service().folders.create(id, limitBytes)),
    limitVolumes: ({ limits }) => done(inParallel(limits, setLimit)),
    removeVolume: ({ id }) => done(service().folders.remove(id)),
    volumeUsage: async ({ ids }) =>
      (await inParallel(ids, (id) => service().folders.usage(id))).filter((usage) => usage !== undefined),
    listVolumes: (page) => service().folders.list(page),

    statInVolume: ({ id, path }) => service().files.stat(id, path),
    changeInVolume: ({ id, path, ...attributes }) => service().files.change(id, path, attributes),
    removeInVolume: ({ id, path }) => done(service().files.remove(id, path)),
    listInVolume: ({ id, path, depth }) => service().files.list(id, path, depth),
    makeFolderInVolume: ({ id, path, ...creation }) => service().files.makeFolder(id, path, creation),
    async readInVolume({ id, path }, call) {
      const { size, content } = await service().files.read(id, path);
      return done(call.send(size, content));
    },
    writeInVolume: ({ id, path, ...creation }, call) => service().files.write(id, path, call.receive(), creation),
  };
}
