// Hosts' volume servers on loopback, which share one folder.
import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pino } from 'pino';
import { expect, onTestFinished } from 'vitest';
import { ensureNative } from '../../host/setup/native.ts';
import { startVolumeServer } from '../../host/volumes/index.ts';
import { NfsClient } from './nfs.ts';
import { setupOptions } from './toolchain.ts';

/** What each name costs. */
export const NAME = 4096;

export const serverOptions = async (directory, logger = pino({ level: 'silent' })) => ({
  nativeDir: dirname(await ensureNative(setupOptions, 'volumed')),
  directory,
  address: '127.0.0.1',
  logger,
});

export class VolumeServers {
  scratch = mkdtempSync(join(tmpdir(), 'aenv-volumes-'));
  hosts = [];
  /** What they have logged. */
  log = [];
  #guests = 0;

  async start(count, folder = join(this.scratch, 'shared')) {
    this.folder = folder;
    const logger = pino({}, { write: (line) => this.log.push(JSON.parse(line).msg) });
    const start = async (_, at) => startVolumeServer(folder, await serverOptions(join(this.scratch, `${at}`), logger));
    return (this.hosts = await Promise.all(Array.from({ length: count }, start)));
  }

  async stop() {
    await Promise.all(this.hosts.map((host) => host.stop()));
    rmSync(this.scratch, { recursive: true });
  }

  pathOf = (id, ...names) => join(this.folder, 'data', id, ...names);

  async volume(limitBytes = 2 ** 26) {
    const id = randomUUID();
    await this.hosts[0].folders.create(id, limitBytes);
    return id;
  }

  used = async (id) => (await this.hosts[0].folders.usage(id)).usedBytes;

  /** What its count should be. */
  measure(id) {
    const found = execFileSync('find', [this.pathOf(id, 'files'), '-mindepth', '1', '-printf', '%y %i %s\n']);
    const names = found.toString().split('\n').filter(Boolean);
    const files = new Set(names.filter((line) => line.startsWith('f')));
    return [...files].reduce((sum, line) => sum + Number(line.split(' ')[2]), names.length * NAME);
  }

  /** A guest with an address of its own, which has mounted the first of these volumes at `root`. */
  async guest(host, ...mounts) {
    const address = `127.1.0.${++this.#guests}`;
    const granted = mounts.map((mount) => (typeof mount === 'string' ? { volumeId: mount } : mount));
    await host.exports.grant(address, granted);
    const client = await reach(host, address);
    return Object.assign(client, { root: await client.mount(`/${granted[0].volumeId}`) });
  }
}

export async function reach(host, address) {
  const client = await NfsClient.connect(host.exports.port, address);
  onTestFinished(() => client.close());
  return Object.assign(client, { address });
}

/** Resolves once the next program serves. */
export async function crash(host) {
  const { pid } = host.exports;
  process.kill(pid, 'SIGKILL');
  await expect.poll(() => host.exports.pid).not.toBe(pid);
  await host.exports.requireRunning();
}

export const upload = (host, id, path, data, creation = {}) =>
  host.files.write(id, path, Readable.from([Buffer.from(data)]), creation);

export const download = async (host, id, path) => text((await host.files.read(id, path)).content);
