import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { keys } from '../../../src/store/keys.ts';
import { eventually, TestServer } from '../../support/server.ts';

export const MIB = 1 << 20;
export const CACHE_BYTES = 48 * MIB;

const orNothing = (read) => {
  try {
    return read();
  } catch (error) {
    if (error.code !== 'ENOENT') throw error;
    return undefined;
  }
};

/** A server that collects all the time, with a small cache. */
export class World {
  async start() {
    this.server = await TestServer.start({
      AENV_GC_INTERVAL_SECONDS: '1',
      AENV_GC_GRACE_SECONDS: '1',
      AENV_CACHE_SIZE: String(CACHE_BYTES),
    });
  }

  stop() {
    return this.server?.destroy();
  }

  path(...parts) {
    return join(this.server.home, ...parts);
  }

  /** The size of each file below a folder of the home. */
  files(folder) {
    const walk = (name) =>
      (orNothing(() => readdirSync(this.path(folder, name), { withFileTypes: true })) ?? []).flatMap((entry) => {
        const path = join(name, entry.name);
        if (entry.isDirectory()) return walk(path);
        const size = orNothing(() => statSync(this.path(folder, path)).size);
        return size === undefined ? [] : [[path, size]];
      });
    return Object.fromEntries(walk(''));
  }

  bytes(folder) {
    return Object.values(this.files(folder)).reduce((sum, size) => sum + size, 0);
  }

  stored(key) {
    return orNothing(() => JSON.parse(readFileSync(this.path('store', key), 'utf8')));
  }

  /** Waits until the snapshot is durable. */
  manifest(snapshotId) {
    return eventually(() => this.stored(keys.manifest(snapshotId)));
  }

  async manifestOfSandbox({ sandboxId }) {
    const { memo } = await this.server.workflow(sandboxId).describe();
    return this.manifest(memo.status.snapshot.id);
  }

  manifestOfTemplate(templateId) {
    return this.manifest(this.stored(keys.template(templateId)).tags[0].build.snapshot.id);
  }
}
