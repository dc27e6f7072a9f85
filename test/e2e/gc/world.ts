import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { templateIdOf } from '../../../store/catalog.ts';
import { keys } from '../../../store/keys.ts';
import { eventually, recordedStatus, TestServer } from '../../support/server.ts';

export const MIB = 1 << 20;
export const CACHE_BYTES = 24 * MIB;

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
    this.server = await TestServer.withBase({
      AENV_GC_INTERVAL_SECONDS: '1',
      AENV_GC_GRACE_SECONDS: '1',
      AENV_RECORD_KEEP_SECONDS: '1',
      AENV_CACHE_SIZE: String(CACHE_BYTES),
      AENV_PERSIST_ATTEMPTS: '1',
      // Warm machines hold exports for minutes after the last create.
      AENV_POOL_MEMORY: '0',
    });
    this.base = await this.manifestOfTemplate(templateIdOf('base'));
    await eventually(() => `${this.base.id}.durable` in this.files('host/snapshots'));
    this.atStart = new Set(this.everything());
  }

  /** The files of the store, but for the collector's own, and those of the host's snapshots and layers. */
  everything() {
    const folders = ['store', 'host/layers', 'host/snapshots', 'host/blockd/pins', 'host/blockd/exports'];
    return folders
      .flatMap((folder) => Object.keys(this.files(folder)).map((name) => join(folder, name)))
      .filter((path) => !path.startsWith('store/gc/'));
  }

  /** Waits for passes of the collector that begin after this call, and returns their results. */
  async passes(count) {
    const schedule = this.server.temporal.schedule.getHandle('aenv-gc');
    const results = [];
    for (let after = new Date(); results.length < count;) {
      const next = async () => (await schedule.describe()).info.recentActions.find(({ takenAt }) => takenAt > after);
      const { action, takenAt } = await eventually(next);
      after = takenAt;
      results.push(await this.server.temporal.workflow.getHandle(action.workflow.workflowId).result());
    }
    return results;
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

  read(path) {
    return readFileSync(this.path(path), 'utf8');
  }

  stored(key) {
    return orNothing(() => JSON.parse(this.read(join('store', key))));
  }

  /** Waits until the snapshot is durable. */
  manifest(snapshotId) {
    return eventually(() => this.stored(keys.manifest(snapshotId)));
  }

  async snapshotOf(sandbox) {
    return (await recordedStatus(this.server.temporal, sandbox.sandboxId)).snapshot.id;
  }

  async manifestOfSandbox(sandbox) {
    return this.manifest(await this.snapshotOf(sandbox));
  }

  manifestOfTemplate(templateId) {
    return this.manifest(this.stored(keys.template(templateId)).tags[0].build.snapshot.id);
  }
}
