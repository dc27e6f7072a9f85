import { join } from 'node:path';
import { busyboxLayer } from '../../support/image-systems.ts';
import { image } from '../../support/images.ts';
import { startRegistry } from '../../support/registry.ts';
import { TestServer } from '../../support/server.ts';
import { User } from './user.ts';

export const ROOT = join(import.meta.dirname, '../../..');

/** Each with its test's tags. The two make the same calls. */
export const PYTHON_FLAVOURS = [
  ['Sandbox', []],
  ['AsyncSandbox', ['full']],
];

/** A server, and a user who has only what `aenv env` prints. */
export class World extends User {
  async start(settings) {
    this.registry = await startRegistry();
    await this.registry.push('library/busybox:1', image([await busyboxLayer()]));
    this.server = await TestServer.withBase({ AENV_REGISTRY_MIRROR: this.registry.host, ...settings });
    this.env = this.server.env;
  }

  async stop() {
    await Promise.all([this.server?.destroy(), this.registry?.stop()]);
    super.stop();
  }
}
