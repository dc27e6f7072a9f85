import { randomUUID } from 'node:crypto';
import { constants } from 'node:fs';
import { copyFile, link, mkdir, mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { AGENT_PORT } from '../src/domain/guest.ts';
import { layersOf, Manifest, MIB } from '../src/domain/manifest.ts';
import { AgentClient } from '../src/host/agent/client.ts';
import { BlockDaemon } from '../src/host/layers/daemon.ts';
import { createFirecrackerDriver } from '../src/host/machines/firecracker.ts';
import { createQemuDriver } from '../src/host/machines/qemu.ts';
import { HostNetwork } from '../src/host/network/index.ts';
import { syncPath } from '../src/store/files.ts';
import { keys } from '../src/store/keys.ts';
import { toolchain } from '../test/support/toolchain.ts';

const logger = pino({ level: 'silent' });

/**
 * The baseline: the server's VMM with the same arguments, restoring the same snapshot from plain files, with no
 * Temporal, HTTP, layers or FUSE. All but the VMM's own work is done before the clock starts.
 */
export class BareVmm {
  /** `home` is that of a server in which the snapshot is durable. */
  static async prepare(home, snapshotId) {
    const bare = new BareVmm();
    const root = (bare.root = await mkdtemp(join(tmpdir(), 'aenv-bare-')));
    const stored = (key) => join(home, 'store', key);
    const manifest = Manifest.parse(JSON.parse(await readFile(stored(keys.manifest(snapshotId)), 'utf8')));
    const { resources, memory, disk } = manifest;
    const tools = await toolchain();

    const layersDirectory = join(root, 'layers');
    await mkdir(layersDirectory);
    for (const { id } of layersOf(manifest)) await link(stored(keys.layer(id)), join(layersDirectory, id));
    const program = join(tools.nativeDir, 'aenv-blockd');
    const blocks = await BlockDaemon.start({ program, directory: join(root, 'blockd'), layersDirectory, logger });
    const files = { diskPath: join(root, 'disk'), memoryPath: join(root, 'memory'), statePath: join(root, 'state') };
    await blocks.flatten({ layers: disk, bytes: resources.diskMiB * MIB }, files.diskPath);
    await blocks.flatten({ layers: memory.layers, bytes: resources.memoryMiB * MIB }, files.memoryPath);
    await copyFile(stored(keys.vmmState(snapshotId)), files.statePath, constants.COPYFILE_FICLONE);
    await Promise.all(Object.values(files).map(syncPath));

    const createDriver = memory.vmm.name === 'qemu' ? createQemuDriver : createFirecrackerDriver;
    const driver = await createDriver({ ...tools, program: tools[memory.vmm.name], blocks, logger });
    const network = await HostNetwork.start({ directory: join(root, 'network'), logger });
    return Object.assign(bare, { blocks, driver, network, machineOptions: { ...resources, ...files } });
  }

  /** A ready namespace, and the steps to time in it. Machines share the disk file, which `echo` does not change. */
  async berth() {
    const directory = join(this.root, randomUUID());
    await mkdir(directory);
    const slot = await this.network.acquire();
    const agent = new AgentClient({ host: slot.address, port: AGENT_PORT });
    let machine;
    return {
      restore: async () => {
        machine = await this.driver.restore({ ...this.machineOptions, directory, namespacePath: slot.namespacePath });
        await agent.initialize({ hostname: 'bare' });
      },
      async echo() {
        const { exitCode } = await agent.run({ command: '/bin/bash', args: ['-l', '-c', 'echo hello'], user: 'user' });
        if (exitCode !== 0) throw new Error(`echo ended with ${exitCode}`);
      },
      /** Saves the VMM's state and the pages that the guest has written, and ends the VMM. */
      async save() {
        await machine.pause();
        await machine.capture({ statePath: join(directory, 'saved'), layerId: randomUUID(), previousUncertain: false });
        await machine.kill();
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
