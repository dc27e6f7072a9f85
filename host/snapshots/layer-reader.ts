import { LRUCache } from 'lru-cache';
import { AenvError } from '../../domain/errors.ts';
import { RegistryCredentials } from '../../domain/images/credentials.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import type { LayerId } from '../../domain/layer.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { Puller } from '../../domain/teams.ts';
import { BuildCache, type RemoteLayer } from '../../store/build-cache.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { Pullers } from '../../store/pullers.ts';
import type { RegistryClient } from '../images/index.ts';
import type { ChunkServerOptions } from '../layers/chunks.ts';

const MAX_REMEMBERED_LAYERS = 10_000;

export interface LayerReaderOptions {
  store: ObjectStore;
  registry: RegistryClient;
  secret: ClusterSecret;
}

const isMissing = (error: unknown): boolean => error instanceof AenvError && error.kind === 'not-found';

/** Reads ranges of layers from the store, and of overlaybd images from their registries. */
export function layerReader({ store, registry, secret }: LayerReaderOptions): ChunkServerOptions['read'] {
  const cache = new BuildCache(store);
  const pullers = new Pullers(store);
  const known = new LRUCache<LayerId, RemoteLayer>({ max: MAX_REMEMBERED_LAYERS });

  async function fromRegistry(
    id: LayerId,
    remote: RemoteLayer,
    puller: Puller,
    read: { offset: number; length: number; signal: AbortSignal },
  ): Promise<Buffer> {
    const errors: unknown[] = [];
    const sources = [...remote.sources];
    for (const [index, { image, sealedCredentials: sealed }] of sources.entries()) {
      try {
        const credentials = sealed === undefined ? undefined : secret.decrypt(sealed, RegistryCredentials);
        const source = registry.for(puller).source(parseImageReference(image), credentials);
        const bytes = await source.readRange(remote.blob, read.offset, read.length, read.signal);
        // Later reads use the source that works. If it stops, the record is read again.
        if (index > 0) known.set(id, { ...remote, sources: sources.slice(index, index + 1) });
        return bytes;
      } catch (error) {
        errors.push(error);
        // The login that a pull brought may have expired, as ECR's do. The host's own can be renewed.
        if (sealed !== undefined && error instanceof AenvError && error.kind === 'invalid') sources.push({ image });
      }
    }
    // Only a blob that every source lacks fails the guest's read.
    throw errors.find((error) => !isMissing(error)) ?? errors[0];
  }

  return async (id, offset, length, signal) => {
    let remote = known.get(id);
    if (!remote) {
      try {
        return await store.readRange(keys.layer(id), offset, length);
      } catch (error) {
        remote = isMissing(error) ? await cache.remoteLayer(id) : undefined;
        if (!remote) throw error;
      }
      known.set(id, remote);
    }
    const puller = await pullers.recent(remote);
    try {
      return await fromRegistry(id, remote, puller, { offset, length, signal });
    } catch (error) {
      // A later pull may have recorded another source, or newer credentials, and the team may have been allowed more.
      known.delete(id);
      const [latest, pullerNow] = await Promise.all([cache.remoteLayer(id), pullers.now(remote)]);
      if (!latest || JSON.stringify([latest, pullerNow]) === JSON.stringify([remote, puller])) throw error;
      return fromRegistry(id, latest, pullerNow, { offset, length, signal });
    }
  };
}
