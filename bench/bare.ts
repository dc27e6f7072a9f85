import { randomUUID } from 'node:crypto';
import { constants, existsSync } from 'node:fs';
import { copyFile, link, mkdir, mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { pino } from 'pino';
import { AGENT_PORT } from '../domain/guest.ts';
import { layersOf, Manifest, MIB } from '../domain/manifest.ts';
import { AgentClient } from '../host/agent/client.ts';
import { BlockDaemon } from '../host/layers/daemon.ts';
import { HostNetwork } from '../host/network/index.ts';
import { createFirecrackerDriver } from '../host/vmm/firecracker.ts';
import { FirecrackerApi } from '../host/vmm/firecracker-api.ts';
import { FILES } from '../host/vmm/folder.ts';
import { connectWhenListening } from '../host/vmm/listening.ts';
import { createQemuDriver } from '../host/vmm/qemu.ts';
import { Qmp } from '../host/vmm/qmp.ts';
import { syncPath } from '../store/files.ts';
import { keys } from '../store/keys.ts';
import { toolchain } from '../test/support/toolchain.ts';

const logger = pino({ level: 'silent' });

const FULL_SNAPSHOT = {
  async qemu(socket) {
    const monitor = new Qmp(await connectWhenListening(socket, AbortSignal.timeout(60_000)));
    await monitor.execute('migrate-set-parameters', { 'max-bandwidth': 2 ** 40 });
    return async () => {
      await monitor.execute('stop');
      await monitor.execute('migrate', { uri: 'exec:cat > saved' });
      for (let status; (status = (await monitor.execute('query-migrate')).status) !== 'completed'; await sleep(2)) {
        if (status === 'failed') throw new Error('QEMU did not save the machine');
      }
    };
  },
  firecracker(socket) {
    const api = new FirecrackerApi(socket, AbortSignal.timeout(60_000));
    return async () => {
      await api.call('PATCH', '/vm', { state: 'Paused' });
      await api.call('PUT', '/snapshot/create', {
        snapshot_type: 'Full',
        snapshot_path: 'saved',
        mem_file_path: 'saved-memory',
      });
    };
  },
};

/**
 * The baseline: the server's VMM with the same arguments, restoring the same snapshot from plain files, with no
 * Temporal, HTTP, layers or FUSE. All but the VMM's own work is done before the clock starts.
 */
export class BareVmm {
  /** `home` is that of a server in which the snapshot is durable. */
  static async prepare(home, snapshotId) {
    const bare = new BareVmm();
    const root = (bare.root = await mkdtemp(join(tmpdir(), 'aenv-bare-')));
    const tools = await toolchain();
    const layersDirectory = join(root, 'layers');
    await mkdir(layersDirectory);
    const program = join(tools.nativeDir, 'aenv-blockd');
    const blocks = await BlockDaemon.start({ program, directory: join(root, 'blockd'), layersDirectory, logger });
    Object.assign(bare, { home, blocks });
    bare.snapshot = await bare.flatten(snapshotId);

    const { name } = bare.snapshot.vmm;
    const createDriver = name === 'qemu' ? createQemuDriver : createFirecrackerDriver;
    const driver = await createDriver({ ...tools, program: tools[name], blocks, logger });
    const network = await HostNetwork.start({ directory: join(root, 'network'), nativeDir: tools.nativeDir, logger });
    return Object.assign(bare, { driver, network });
  }

  /** A durable snapshot as plain files, which stay in the page cache. */
  async flatten(snapshotId) {
    const { blocks } = this;
    const stored = (key) => join(this.home, 'store', key);
    const manifest = Manifest.parse(JSON.parse(await readFile(stored(keys.manifest(snapshotId)), 'utf8')));
    const { resources, memory } = manifest;
    for (const { id } of layersOf(manifest)) {
      if (!existsSync(blocks.layerPath(id))) await link(stored(keys.layer(id)), blocks.layerPath(id));
    }
    const folder = await mkdtemp(join(this.root, 'snapshot-'));
    const files = {
      diskPath: join(folder, 'disk'),
      memoryPath: join(folder, 'memory'),
      statePath: join(folder, 'state'),
    };
    const disk = { layers: manifest.disk, bytes: resources.diskMiB * MIB };
    await blocks.flatten(disk, files.diskPath);
    await blocks.flatten({ layers: memory.layers, bytes: resources.memoryMiB * MIB }, files.memoryPath);
    if (memory.modules) {
      const { layers, diskMiB } = memory.modules;
      await blocks.flatten({ layers, bytes: diskMiB * MIB }, (files.modulesPath = join(folder, 'modules')));
    }
    await copyFile(stored(keys.vmmState(snapshotId)), files.statePath, constants.COPYFILE_FICLONE);
    await Promise.all(Object.values(files).map(syncPath));
    const remove = () => rm(folder, { recursive: true });
    return { vmm: memory.vmm, disk, machineOptions: { ...resources, ...files }, remove };
  }

  /** Gives `use` that many ready namespaces, each with the steps to time in it. */
  async withMachineSlots(count, use, options) {
    const machineSlots = [];
    while (machineSlots.length < count) machineSlots.push(await this.#machineSlot(options));
    await use(machineSlots);
    await Promise.all(machineSlots.map((machineSlot) => machineSlot.end()));
  }

  /**
   * Without `ownDisk`, machines share the disk file, and must not rely on what they write to it. With `spare`, the VMM
   * has been spawned beforehand, as a host's is.
   */
  async #machineSlot({ ownDisk = false, spare = false, snapshot = this.snapshot } = {}) {
    const directory = join(this.root, randomUUID());
    await mkdir(directory);
    const slot = await this.network.acquire();
    const options = { ...snapshot.machineOptions, directory, namespacePath: slot.namespacePath };
    if (ownDisk) {
      await this.blocks.flatten(snapshot.disk, (options.diskPath = join(directory, 'own')));
      await syncPath(options.diskPath);
    }
    const agent = new AgentClient({ host: slot.address, port: AGENT_PORT });
    const vmm = spare ? await this.driver.spawnSpare(options) : this.driver;
    let machine;
    return {
      address: slot.address,
      agent,
      restore: async () => {
        machine = await vmm.restore(options);
        await agent.initialize({ hostname: 'bare' });
      },
      async run(command) {
        const { exitCode } = await agent.run({ command: '/bin/bash', args: ['-l', '-c', command], user: 'user' });
        if (exitCode !== 0) throw new Error(`${command} ended with ${exitCode}`);
      },
      /** Takes the VMM's control socket, and gives the step that saves all of the machine in the VMM's own way. */
      fullSnapshot() {
        machine.detach();
        return FULL_SNAPSHOT[machine.vmm.name](join(directory, FILES.controlSocket));
      },
      end: async () => {
        agent.close();
        await machine?.kill();
        this.network.release(slot);
        await rm(directory, { recursive: true });
      },
    };
  }

  async stop() {
    await Promise.all([this.network.stop(), this.blocks.stop()]);
    await rm(this.root, { recursive: true, force: true });
  }
}
