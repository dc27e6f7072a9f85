import { randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import type { Drive } from '../../domain/drives.ts';
import { formatOf, type Manifest } from '../../domain/manifest.ts';
import { BASE_TEMPLATE, DEFAULT_TAG } from '../../domain/template.ts';
import type { Toolchain } from '../../host/setup/toolchain.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';

/** Every disk of the template is the base layer. */
async function publish(store: ObjectStore, base: Toolchain['base'], name: string, drives?: Drive[]): Promise<void> {
  const snapshot = { id: `lab-${name}`, host: 'outside' };
  const resources = { cpuCount: 1, memoryMiB: 256, diskMiB: base.diskMiB, drives };
  const createdAt = new Date().toISOString();
  const disk = [{ id: base.layerId, bytes: (await stat(base.path)).size }];
  const disks = { resources, disk, drives: drives?.map(() => disk) };
  const guest = { user: 'user', env: {} };
  const manifest: Manifest = { format: formatOf(disks), id: snapshot.id, createdAt, guest, ...disks };
  await store.put(keys.manifest(snapshot.id), JSON.stringify(manifest));
  await new Catalog(store).publish({
    templateId: templateIdOf(name),
    name,
    tags: [DEFAULT_TAG],
    build: { id: randomUUID(), snapshot, resources, createdAt },
  });
}

/**
 * Stores a small `base` that has only a disk, so a create is a boot. The worker then builds none, which in the lab would
 * take many minutes, mostly to compress and upload that disk. `drives` is the same with a read-only `/shared` and a
 * writable `/work`. `uploaded` resolves once they can be used.
 */
export async function publishBase(store: ObjectStore, base: Toolchain['base']): Promise<{ uploaded: Promise<void> }> {
  const drive = { image: BASE_TEMPLATE, diskMiB: base.diskMiB };
  await publish(store, base, BASE_TEMPLATE);
  await publish(store, base, 'drives', [
    { ...drive, id: 'shared', readOnly: true, mountPath: '/shared', subPath: 'etc' },
    { ...drive, id: 'work', readOnly: false, mountPath: '/work', subPath: 'tmp' },
  ]);
  const uploaded = store.upload(keys.layer(base.layerId), createReadStream(base.path));
  uploaded.catch(() => undefined);
  return { uploaded };
}
