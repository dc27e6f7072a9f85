// A host's exporter, with the real block daemon and converter. Its snapshots have no memory, so it boots nothing.
import { randomUUID } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { execa } from 'execa';
import { pino } from 'pino';
import { expect } from 'vitest';
import { randomId } from '../../../../domain/ids.ts';
import { MIB } from '../../../../domain/manifest.ts';
import { FORMAT } from '../../../../domain/record.ts';
import { ClusterSecret } from '../../../../domain/secrets.ts';
import { DEFAULT_TEAM } from '../../../../domain/teams.ts';
import { Exporter } from '../../../../host/exports/exporter.ts';
import { RegistryClient, resizeDisk } from '../../../../host/images/index.ts';
import { withWorkDisk } from '../../../../host/images/work-disk.ts';
import { searchPath } from '../../../../host/setup/programs.ts';
import { LocalSnapshots } from '../../../../host/snapshots/local.ts';
import { Inspector } from '../../../../host/timeline/inspector.ts';
import { DirectoryStore } from '../../../../store/directory-store.ts';
import { Exports } from '../../../../store/exports.ts';
import { keys } from '../../../../store/keys.ts';
import { Pullers } from '../../../../store/pullers.ts';
import { startImageDisks } from '../../../support/image-disks.ts';
import { NO_LOGINS } from '../../../support/image-server.ts';
import { startRegistry } from '../../../support/registry.ts';
import { pythonWithVenv } from '../../../support/toolchain.ts';
import { openArchive } from '../../../support/unpack.ts';

export const CREATED_AT = '2026-01-02T03:04:05.000Z';
const DISK_MIB = 512;
const logger = pino({ level: 'silent' });

export const tool = (name, args, options) => execa(name, args, { env: { PATH: searchPath() }, ...options });

/** A change to a disk, in the commands of debugfs. */
export const debugfs =
  (...commands) =>
  (disk) =>
    tool('debugfs', ['-w', '-f', '-', disk], { input: commands.join('\n') });

async function tree(command, root, input) {
  const script = join(import.meta.dirname, 'tree.py');
  return (await execa(await pythonWithVenv(), [script, command, root], { input: JSON.stringify(input) ?? '' })).stdout;
}
export const changeTree = (root, changes) => tree('change', root, changes);
export const describeTree = async (root) => JSON.parse(await tree('describe', root));

export class Rig {
  secret = new ClusterSecret('for the tests');
  /** That of the host. */
  env = { ...NO_LOGINS };

  async start() {
    [this.disks, this.registry] = await Promise.all([startImageDisks(), startRegistry()]);
    const { folder, blocks } = this.disks;
    this.store = new DirectoryStore(join(folder, 'store'));
    this.records = new Exports(this.store);
    this.client = new RegistryClient({ env: this.env, retry: { firstDelayMs: 1 } });
    const directory = join(folder, 'snapshots');
    this.snapshots = await LocalSnapshots.open({ directory, blocks, store: this.store, logger });
    await mkdir((this.scratch = join(folder, 'scratch')));
  }

  async stop() {
    await Promise.all([this.client?.close(), this.registry?.stop(), this.disks?.stop()]);
  }

  /** Pushes and converts an image, and shrinks its disk as a pull does. */
  async pull(image, registry = this.registry) {
    const { blocks, program } = this.disks;
    const name = await registry.push(`source-${randomId()}`, image);
    const converted = await this.disks.convert(image.layers);
    const stack = await resizeDisk({ blocks, program, stack: converted, layerId: randomUUID(), diskMiB: DISK_MIB });
    const origin = { image: name.replace(':latest', `@${image.digest}`), topLayer: converted.layers.at(-1).id };
    return { stack, origin };
  }

  /** Each change is the entries of a layer, or is called with the disk's path. Returns the snapshot's id. */
  async snapshot({ stack, origin }, changes = [], guest = {}, drives = undefined) {
    const { blocks } = this.disks;
    for (const change of changes) {
      if (Array.isArray(change)) {
        stack = await this.disks.convert([change], { parent: stack });
        continue;
      }
      const layerId = randomUUID();
      await withWorkDisk({ blocks, stack, layerId }, (disk) => change(disk.path).then(disk.seal));
      stack = { ...stack, layers: [...stack.layers, { id: layerId }] };
    }
    const sandbox = randomId();
    await this.snapshots.save({
      format: FORMAT,
      id: `${sandbox}-1`,
      createdAt: CREATED_AT,
      resources: { cpuCount: 1, memoryMiB: 256, diskMiB: stack.bytes / MIB, drives },
      drives: drives?.map(() => stack.layers),
      guest: { user: 'root', workdir: '/', env: {}, origin, ...guest },
      disk: stack.layers.with(-1, { ...stack.layers.at(-1), owner: sandbox }),
    });
    return `${sandbox}-1`;
  }

  /** One attempt, which must leave nothing open and nothing in the scratch folder, however it ends. */
  async export(
    snapshotId,
    { logins = {}, limits = {}, signal = new AbortController().signal, report = () => {}, ...request },
  ) {
    const { blocks, program } = this.disks;
    const { store, secret, snapshots, records } = this;
    const tools = { store, secret, blocks, program, snapshots, records, limits, logger };
    const more = { registry: this.client, pullers: new Pullers(store), scratchDirectory: this.scratch };
    const exporter = new Exporter({ ...tools, ...more, inspector: new Inspector(tools) });
    const { id } = await records.add(DEFAULT_TEAM.id, {
      ...{ id: randomId(), snapshotName: 'name', snapshot: { id: snapshotId, host: 'host' }, templateId: randomId() },
      ...{
        toArchive: false,
        force: false,
        state: 'running',
        createdAt: CREATED_AT,
        sealedLogins: secret.encrypt(logins),
      },
      ...request,
    });
    try {
      const { result, archive } = await exporter.export({ id }, { signal, report });
      return { ...result, path: archive && join(this.disks.folder, 'store', keys.archive(id, archive.id)), archive };
    } finally {
      await records.removeTeam(DEFAULT_TEAM.id);
      expect([...readdirSync(this.scratch), ...(await blocks.list()).disks]).toEqual([]);
    }
  }

  async archive(snapshotId, options) {
    const result = await this.export(snapshotId, { image: 'localhost/app:1', toArchive: true, ...options });
    const opened = await openArchive(result.path, this.disks.folder);
    expect(opened.digest).toBe(result.digest);
    return { ...result, ...opened };
  }
}
