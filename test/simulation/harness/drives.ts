// Simulated hosts convert no images, so a template with drives is put into the store, and builds inherit them.
import { randomUUID } from 'node:crypto';
import { DRIVES_FORMAT } from '../../../domain/record.ts';
import { Catalog, templateIdOf } from '../../../store/catalog.ts';
import { keys } from '../../../store/keys.ts';
import { putRecord } from '../../../store/records.ts';
import { storeOf } from '../../support/catalog.ts';

/** It has no memory, a read-only drive with `/data/hello`, which holds `hello`, and a writable one at `/work`. */
export async function seedDrives(server, name, { teamId, hello = 'hello\n' } = {}) {
  const store = await storeOf(server);
  async function chainOf(...entries) {
    const [id, body] = [randomUUID(), JSON.stringify(entries)];
    await store.put(keys.layer(id), body);
    return [{ id, bytes: Buffer.byteLength(body) }];
  }
  const image = `registry.test/${name}:1@sha256:${'a'.repeat(64)}`;
  const drives = [
    { id: 'data', image, readOnly: true, mountPath: '/data', diskMiB: 64 },
    { id: 'work', image: 'scratch', readOnly: false, mountPath: '/work', diskMiB: 1024 },
  ];
  const [id, createdAt] = [randomUUID(), new Date().toISOString()];
  const [snapshot, resources] = [
    { id: `${id}-1`, host: 'elsewhere' },
    { cpuCount: 1, memoryMiB: 256, diskMiB: 1024, drives },
  ];
  await putRecord(store, keys.manifest(snapshot.id), {
    format: DRIVES_FORMAT,
    id: snapshot.id,
    createdAt,
    resources,
    guest: { user: 'user', env: {} },
    disk: await chainOf(),
    drives: [await chainOf(['/data/hello', hello]), await chainOf()],
  });
  const templateId = templateIdOf(name, teamId);
  const build = { id, snapshot, resources, createdAt };
  await new Catalog(store).publish({ teamId, templateId, name, tags: ['default'], build });
  return { templateId, image };
}
