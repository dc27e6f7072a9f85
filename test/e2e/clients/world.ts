import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { execa } from 'execa';
import { busyboxLayer } from '../../support/image-systems.ts';
import { image } from '../../support/images.ts';
import { startRegistry } from '../../support/registry.ts';
import { TestServer } from '../../support/server.ts';
import { pythonWithSdk } from '../../support/toolchain.ts';

export const ROOT = join(import.meta.dirname, '../../..');

/** Each with its test's tags. The two make the same calls. */
export const PYTHON_FLAVOURS = [
  ['Sandbox', []],
  ['AsyncSandbox', ['full']],
];

/** A server, and a user who has only what `aenv env` prints. */
export class World {
  home = mkdtempSync(join(tmpdir(), 'aenv-user-'));

  async start() {
    this.registry = await startRegistry();
    await this.registry.push('library/busybox:1', image([await busyboxLayer()]));
    this.server = await TestServer.withBase({ AENV_REGISTRY_MIRROR: this.registry.host });
  }

  async stop() {
    await Promise.all([this.server?.destroy(), this.registry?.stop()]);
    rmSync(this.home, { recursive: true });
  }

  #run(program, args, { env, ...options } = {}) {
    const own = { HOME: this.home, PATH: process.env.PATH, ...this.server.env, ...env };
    const input = options.input === undefined ? { stdin: 'ignore' } : {};
    return execa(program, args, { cwd: this.home, env: own, extendEnv: false, ...input, ...options });
  }

  node(args, options) {
    return this.#run(process.execPath, args, options);
  }

  async python(args, options) {
    return this.#run(await pythonWithSdk(), args, options);
  }
}
