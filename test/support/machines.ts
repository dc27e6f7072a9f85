// Real machines for integration tests: `MachineRig.start()` in beforeAll, `rig.boot()` in a test, `rig.stop()` in afterAll.
import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdir, mkdtemp, readFile, realpath, symlink } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { AGENT_PORT } from '../../domain/guest.ts';
import type { Layer } from '../../domain/layer.ts';
import { FIRST_VMM_UID } from '../../domain/machine.ts';
import { AgentClient } from '../../host/agent/client.ts';
import type { Stack } from '../../host/layers/blocks.ts';
import { BlockDaemon } from '../../host/layers/daemon.ts';
import { HostNetwork, type HostNetworkOptions, type Slot } from '../../host/network/index.ts';
import type { Toolchain } from '../../host/setup/toolchain.ts';
import { placeCgroups } from '../../host/vmm/cgroup-parents.ts';
import type { DriverOptions } from '../../host/vmm/driver.ts';
import { createFirecrackerDriver } from '../../host/vmm/firecracker.ts';
import type { JailOptions } from '../../host/vmm/jail.ts';
import type { CaptureBasis, Machine, MachineDriver, MachineOptions } from '../../host/vmm/machine.ts';
import { createQemuDriver } from '../../host/vmm/qemu.ts';
import { QUICK_GUEST, toolchain } from './toolchain.ts';

export const MIB = 2 ** 20;

const logger = pino({ level: process.env.AENV_LOG_LEVEL ?? 'silent' });

export interface Shape {
  cpuCount: number;
  memoryMiB: number;
  disk: Stack;
  /** As under a kernel of the user's own. */
  withoutModules?: boolean;
  drives?: (Stack & { readOnly: boolean })[];
}

export interface Snapshot extends Shape {
  id: string;
  statePath: string;
  memory: Layer[];
  basis: CaptureBasis;
}

/** All that a VMM needs, before it is started. */
export interface MachineSlot extends Shape {
  name: string;
  slot: Slot;
  options: MachineOptions;
}

export interface Guest extends MachineSlot {
  machine: Machine;
  agent: AgentClient;
  /** The memory layers that a capture may be a difference from. */
  bases: Record<CaptureBasis, Layer[] | undefined>;
  /** Runs a script as root, and returns its trimmed output. Rejects if it fails. */
  sh(script: string): Promise<string>;
}

/** The lab has no set-up cache, and is handed its toolchain. */
export const machineToolchain = async (): Promise<Toolchain> =>
  process.env.AENV_LAB_TOOLCHAIN ? (JSON.parse(process.env.AENV_LAB_TOOLCHAIN) as Toolchain) : toolchain();

/** Firecracker if AENV_VMM asks for it, else QEMU. */
function createDriver(tools: Toolchain, blocks: BlockDaemon, changes?: Partial<DriverOptions>): Promise<MachineDriver> {
  const common = { kernel: tools.kernel, initramfs: tools.initramfs, jailer: tools.jailer, blocks, logger };
  if (process.env.AENV_VMM !== 'firecracker') return createQemuDriver({ ...common, program: tools.qemu, ...changes });
  if (!tools.firecracker) throw new Error('AENV_VMM=firecracker needs AENV_FIRECRACKER.');
  return createFirecrackerDriver({ ...common, program: tools.firecracker, ...changes });
}

async function shell(agent: AgentClient, script: string): Promise<string> {
  const output = { stdout: '', stderr: '', pty: '' };
  const { exitCode } = await agent.run({
    command: '/bin/sh',
    args: ['-ec', script],
    onOutput: (data, channel) => (output[channel] += data.toString()),
  });
  if (exitCode !== 0) throw new Error(`${script}\nended with ${exitCode}: ${output.stdout}${output.stderr}`);
  return output.stdout.trim();
}

/** `root` is cleared when the returned function is called, or when this process ends. */
function startJanitor(root: string): () => Promise<void> {
  const args = [join(import.meta.dirname, 'machine-janitor.ts'), root];
  const janitor = spawn(process.execPath, args, { detached: true, stdio: ['pipe', 'ignore', 'ignore'] });
  const ended = once(janitor, 'exit');
  return async () => {
    janitor.stdin.end();
    await ended;
    if (janitor.exitCode !== 0) throw new Error(`${root} could not be cleared.`);
  };
}

const NO_CGROUPS = "This machine's cgroups are left alone: run the suite in the lab, or set AENV_CGROUP_PARENT.";

interface Parts {
  clear: () => Promise<void>;
  directory: string;
  tools: Toolchain;
  blocks: BlockDaemon;
  network: HostNetwork;
  driver: MachineDriver;
  jail: JailOptions;
  cgroupProblem?: string;
}

export class MachineRig {
  /** Removed by `stop`. */
  readonly directory: string;
  readonly tools: Toolchain;
  readonly blocks: BlockDaemon;
  readonly network: HostNetwork;
  readonly driver: MachineDriver;
  readonly jail: JailOptions;
  /** Why machines here lack some limit, if they do. */
  readonly cgroupProblem?: string;
  readonly #clear: () => Promise<void>;
  readonly #held = new Map<string, MachineSlot | Guest>();

  private constructor(parts: Parts) {
    this.#clear = parts.clear;
    this.directory = parts.directory;
    this.tools = parts.tools;
    this.blocks = parts.blocks;
    this.network = parts.network;
    this.driver = parts.driver;
    this.jail = parts.jail;
    this.cgroupProblem = parts.cgroupProblem;
  }

  static async start(networkOptions: Partial<HostNetworkOptions> = {}): Promise<MachineRig> {
    if (/^\S+\t00000000\t/m.test(await readFile('/proc/net/route', 'utf8'))) {
      throw new Error('Machine tests change the firewall: use `npm test`, or a network namespace with no route out.');
    }
    const tools = await machineToolchain();
    const root = await mkdtemp(join(await realpath(tmpdir()), 'aenv-machines-'));
    const clear = startJanitor(root);
    // Too long for a socket's address, with characters that QEMU's options give a meaning.
    const directory = join(root, `a home, x=${'long'.repeat(25)}`);
    const layersDirectory = join(directory, 'layers');
    let blocks: BlockDaemon | undefined;
    try {
      await mkdir(layersDirectory, { recursive: true });
      for (const { path, layerId } of [tools.base, tools.modules]) await symlink(path, join(layersDirectory, layerId));
      const program = join(tools.nativeDir, 'aenv-blockd');
      blocks = await BlockDaemon.start({ program, directory: join(directory, 'blockd'), layersDirectory, logger });
      const vmm = process.env.AENV_VMM === 'firecracker' ? 'firecracker' : 'qemu';
      const { parents: cgroupParents, problem } = await placeCgroups(vmm, process.env.AENV_CGROUP_PARENT);
      const cgroupProblem = problem ?? (cgroupParents.length === 0 ? NO_CGROUPS : undefined);
      const jail = { nativeDir: tools.nativeDir, firstUid: FIRST_VMM_UID, cgroupParents };
      const driver = await createDriver(tools, blocks, { jail });
      const network = await HostNetwork.start({
        directory: join(directory, 'network'),
        nativeDir: tools.nativeDir,
        resolvers: [],
        logger,
        ...networkOptions,
      });
      return new MachineRig({ clear, directory, tools, blocks, network, driver, jail, cgroupProblem });
    } catch (error) {
      await blocks?.stop();
      await clear();
      throw error;
    }
  }

  /** Another driver of the same kind, as a new process would make. */
  newDriver(changes?: Partial<DriverOptions>): Promise<MachineDriver> {
    return createDriver(this.tools, this.blocks, { jail: this.jail, ...changes });
  }

  /** A folder, a disk and a network slot. By default: one CPU, 512 MiB and `base`. */
  async machineSlot(shape: Partial<Shape> = {}): Promise<MachineSlot> {
    const { layerId, diskMiB } = this.tools.base;
    const { cpuCount = 1, memoryMiB = 512, disk = { layers: [{ id: layerId }], bytes: diskMiB * MIB } } = shape;
    const name = `m${randomUUID().slice(0, 8)}`;
    const directory = join(this.directory, name);
    await mkdir(directory);
    const [slot, diskPath] = await Promise.all([this.network.acquire(), this.blocks.openDisk(name, disk)]);
    const { modules } = this.tools;
    const { withoutModules, drives = [] } = shape;
    const modulesPath = withoutModules
      ? undefined
      : await this.blocks.openMemory('modules', {
          layers: [{ id: modules.layerId }],
          bytes: modules.diskMiB * MIB,
        });
    const opened = drives.map(async ({ readOnly, ...stack }, index) => ({
      readOnly,
      path: await (readOnly
        ? this.blocks.openMemory(`drive-${stack.bytes}`, stack)
        : this.blocks.openDisk(`${name}.${index}`, stack)),
    }));
    const files = { diskPath, modulesPath, drives: await Promise.all(opened) };
    const options = { directory, cpuCount, memoryMiB, ...files, namespacePath: slot.namespacePath };
    const machineSlot = { name, slot, options, cpuCount, memoryMiB, disk, withoutModules, drives };
    this.#held.set(name, machineSlot);
    return machineSlot;
  }

  /** Resolves once the agent has answered. `through` gives another path for the disk's export. */
  async boot(shape: Partial<Shape> = {}, { driver = this.driver, through = (path) => path } = {}): Promise<Guest> {
    const machineSlot = await this.machineSlot(shape);
    machineSlot.options.diskPath = await through(machineSlot.options.diskPath);
    return this.#greet(
      machineSlot,
      await driver.boot({ ...machineSlot.options, kernelArguments: QUICK_GUEST }),
      undefined,
    );
  }

  async restore(snapshot: Snapshot, { spare = false, driver = this.driver } = {}): Promise<Guest> {
    const machineSlot = await this.machineSlot(snapshot);
    const files = { statePath: snapshot.statePath, memoryPath: await this.openMemory(snapshot) };
    // As a host does it.
    const vmm = spare ? await driver.spawnSpare(machineSlot.options) : driver;
    const machine = await vmm.restore({ ...machineSlot.options, ...files, paused: true });
    await machine.resume();
    return this.#greet(machineSlot, machine, snapshot.memory);
  }

  openMemory({ id, memory, memoryMiB }: Snapshot): Promise<string> {
    return this.blocks.openMemory(id, { layers: memory, bytes: memoryMiB * MIB });
  }

  /** Pauses the guest and saves it. It goes on afterwards, unless `stayPaused`. */
  async snapshot(guest: Guest, { previousUncertain = false, stayPaused = false } = {}): Promise<Snapshot> {
    const [id, diskLayerId, layerId] = [randomUUID(), randomUUID(), randomUUID()];
    const statePath = join(this.directory, `${id}.state`);
    await guest.machine.pause();
    await this.blocks.sealDisk(guest.name, diskLayerId);
    guest.disk = { ...guest.disk, layers: [...guest.disk.layers, { id: diskLayerId }] };
    guest.drives = await Promise.all(
      (guest.drives ?? []).map(async (drive, index) => {
        if (drive.readOnly) return drive;
        const top = { id: randomUUID() };
        await this.blocks.sealDisk(`${guest.name}.${index}`, top.id);
        return { ...drive, layers: [...drive.layers, top] };
      }),
    );
    const own = guest.bases['previous-capture']?.slice(guest.bases['restored-image']?.length) ?? [];
    const previous = previousUncertain ? [] : own.map((layer) => layer.id);
    const basis = await guest.machine.capture({ statePath, layerId, previousUncertain, previous });
    const below = guest.bases[basis];
    if (!below) throw new Error(`The capture builds on its ${basis}, which this machine does not have.`);
    const memory = [...below, { id: layerId }];
    guest.bases['previous-capture'] = memory;
    if (!stayPaused) await guest.machine.resume();
    const { disk, cpuCount, memoryMiB, withoutModules, drives } = guest;
    return { id, statePath, memory, basis, disk, cpuCount, memoryMiB, withoutModules, drives };
  }

  /** Ends the machine, and gives back all that it holds. */
  async end(held: MachineSlot | Guest): Promise<void> {
    if (!this.#held.delete(held.name)) return;
    await this.driver.reclaim(held.options.directory);
    if ('machine' in held) {
      held.agent.close();
      held.machine.detach();
    }
    this.network.release(held.slot);
    for (const name of [held.name, ...(held.drives ?? []).map((_drive, index) => `${held.name}.${index}`)]) {
      await this.blocks.closeDisk(name);
    }
  }

  async endAll(): Promise<void> {
    await Promise.all([...this.#held.values()].map((held) => this.end(held)));
  }

  async stop(): Promise<void> {
    try {
      await this.endAll();
    } finally {
      await Promise.all([this.network.stop(), this.blocks.stop()]);
      await this.#clear();
    }
  }

  async #greet(machineSlot: MachineSlot, machine: Machine, restored: Layer[] | undefined): Promise<Guest> {
    const agent = new AgentClient({ host: machineSlot.slot.address, port: AGENT_PORT });
    const bases = { nothing: [], 'restored-image': restored, 'previous-capture': undefined };
    const guest: Guest = { ...machineSlot, machine, agent, bases, sh: (script) => shell(agent, script) };
    this.#held.set(guest.name, guest);
    const died = machine.exited.then(({ detail }) => Promise.reject(new Error(detail)));
    await Promise.race([agent.initialize({ hostname: guest.name }), died]);
    return guest;
  }
}
