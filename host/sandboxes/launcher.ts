import { readdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Logger } from 'pino';
import type { UnsealedEgress } from '../../domain/egress.ts';
import { AenvError } from '../../domain/errors.ts';
import { AGENT_PORT } from '../../domain/guest.ts';
import { randomId } from '../../domain/ids.ts';
import { type Disks, drivesOf, type Manifest, MIB, type ModulesDisk } from '../../domain/manifest.ts';
import type { VolumeMount } from '../../domain/volumes.ts';
import { privateFolder } from '../../store/files.ts';
import type { Timed } from '../../util/timed.ts';
import { AgentClient } from '../agent/client.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { HostNetwork, Slot } from '../network/index.ts';
import { Spares } from '../pools/spares.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import type { DriveFile, Machine, MachineDriver, MachineSize, SpareVmm } from '../vmm/machine.ts';
import type { VolumeService } from '../volumes/service.ts';
import { exportOf, isDriveOf, mountDrives, stackOf } from './drives.ts';
import type { MachineRecord } from './ledger.ts';
import { MemoryImages } from './memory-images.ts';
import { MountedVolumes } from './mounted-volumes.ts';

const KILL_TIMEOUT_MS = 1_000;

export interface LauncherOptions {
  directory: string;
  driver: MachineDriver;
  blocks: Blocks;
  network: HostNetwork;
  snapshots: LocalSnapshots;
  /** How many VMM processes to keep ready for a restore. @default 0 */
  spareVmms?: number;
  kernelArguments: string[];
  /** Those of the kernel that this host boots. */
  modules?: ModulesDisk;
  volumes?: VolumeService;
  timed: Timed;
  logger: Logger;
}

/** A network that was made ready before its machine, and that stays for a while after it. */
export interface LentSlot {
  slot: Slot;
  giveBack: () => void;
}

export interface LaunchOptions {
  /** For a boot, which sends at once. */
  egress?: UnsealedEgress;
  /** For a boot, after the host's own. */
  kernelArguments?: string[];
  lent?: LentSlot;
}

/** What a machine holds on the host. `name` is that of its folder and of its disk export. */
interface MachineResources {
  name: string;
  slot?: Slot;
  /** Called in place of the slot's release. */
  giveBack?: LentSlot['giveBack'];
  memoryImage?: string;
  modules?: ModulesDisk;
  /** The exports of its writable drives, and of its read-only ones. */
  ownDrives?: string[];
  sharedDrives?: string[];
}

export interface Guest extends MachineResources {
  slot: Slot;
  machine: Machine;
  agent: AgentClient;
  /** What it has booted with. A restored guest has its mounts in its memory. */
  booted?: Disks;
  /** A capture has given up on stopping it, and that stop is still under way. */
  isStalled?: boolean;
  /** Resolves once it has the authority of its header rules, if it has any. Traffic and captures wait for that. */
  trusted?: Promise<void>;
  volumes?: MountedVolumes;
}

interface Spare extends MachineResources {
  slot: Slot;
  vmm: SpareVmm;
  ended?: boolean;
}

const agentAt = (slot: Slot): AgentClient => new AgentClient({ host: slot.address, port: AGENT_PORT });

const modulesExport = ({ layers }: ModulesDisk): string => `modules_${layers[0]?.id}`;

/** The read-only disks that a machine shares with others. */
const sharedDisksOf = ({ modules, sharedDrives = [] }: MachineResources): string[] =>
  modules ? [modulesExport(modules), ...sharedDrives] : sharedDrives;

const imagesOf = (held: MachineResources): string[] =>
  [held.memoryImage, ...sharedDisksOf(held)].filter((name) => name !== undefined);

function drivesHeldBy(name: string, disks: Disks): Pick<MachineResources, 'ownDrives' | 'sharedDrives'> {
  const exports = (shared: boolean): string[] =>
    drivesOf(disks).flatMap((drive) => (drive.readOnly === shared ? exportOf(name, drive) : []));
  return { ownDrives: exports(false), sharedDrives: exports(true) };
}

/** Puts together the disk, memory, network and VMM of a machine, and takes them apart again. */
export class Launcher {
  readonly #options: LauncherOptions;
  readonly #memory: MemoryImages;
  readonly #spares: Spares<Spare>;

  constructor(options: LauncherOptions) {
    this.#options = options;
    this.#memory = new MemoryImages(options.blocks);
    this.#spares = new Spares<Spare>({
      count: options.spareVmms ?? 0,
      make: (size) => this.#spawnSpare(size),
      destroy: (spare) => spare.vmm.machine.kill().then(() => this.#release(spare)),
      isAlive: ({ ended }) => !ended,
      logger: options.logger,
    });
  }

  get spareCount(): number {
    return this.#spares.count;
  }

  /** Ends the spare VMMs, and keeps no more. */
  close(): Promise<void> {
    return this.#spares.close();
  }

  /** Restores `manifest` with its CPUs stopped, or boots it if it has no memory. A failure leaves nothing behind. */
  async launch(manifest: Manifest, signal: AbortSignal, { lent, ...atBoot }: LaunchOptions = {}): Promise<Guest> {
    const { driver, blocks, network, snapshots, timed } = this.#options;
    const { resources, memory } = manifest;
    const problem = memory && driver.incompatibility(memory.vmm);
    if (problem) {
      lent?.giveBack();
      throw new AenvError('failed', `Snapshot ${manifest.id} cannot be restored on this host: ${problem}`);
    }

    const kernelArguments = [...this.#options.kernelArguments, ...(atBoot.kernelArguments ?? [])];
    const spare = memory && !lent ? this.#spares.take(resources) : undefined;
    const { modules } = memory ?? this.#options;
    const name = spare?.name ?? randomId();
    const held: MachineResources = {
      name,
      memoryImage: memory && manifest.id,
      modules,
      ...drivesHeldBy(name, manifest),
      ...lent,
    };
    for (const image of imagesOf(held)) this.#memory.retain(image);
    const opening = this.#openDrives(name, manifest);
    const parts = [
      privateFolder(this.#directoryOf(held.name)),
      Promise.resolve((lent ?? spare)?.slot ?? network.acquire()).then((slot) => (held.slot = slot)),
      blocks.openDisk(held.name, { layers: manifest.disk, bytes: resources.diskMiB * MIB }),
      Promise.resolve(
        memory && this.#memory.open(manifest.id, { layers: memory.layers, bytes: resources.memoryMiB * MIB }),
      ),
      Promise.resolve(
        modules && this.#memory.open(modulesExport(modules), { layers: modules.layers, bytes: modules.diskMiB * MIB }),
      ),
      Promise.all(opening),
    ] as const;
    try {
      const [directory, slot, diskPath, memoryPath, modulesPath, drives] = await timed(
        'start',
        'prepare',
        Promise.all(parts),
      );
      if (!memory) await slot.enforce(atBoot.egress);
      const { namespacePath } = slot;
      const options = { ...resources, directory, diskPath, modulesPath, drives, namespacePath, signal };
      const starting = memoryPath
        ? (spare?.vmm ?? driver).restore({
            ...options,
            memoryPath,
            statePath: snapshots.statePath(manifest.id),
            paused: true,
          })
        : driver.boot({ ...options, kernelArguments });
      const machine = await timed('start', memoryPath ? 'restore' : 'boot', starting);
      return { ...held, slot, machine, agent: agentAt(slot), booted: memory ? undefined : manifest };
    } catch (error) {
      await Promise.allSettled([...parts, ...opening, Promise.resolve(spare?.vmm.machine.kill())]);
      await this.#release(held);
      throw error;
    }
  }

  /** Lets the guest reach these volumes until it is destroyed. */
  async grantVolumes(guest: Guest, mounts: VolumeMount[]): Promise<void> {
    const { slot, agent } = guest;
    guest.volumes = new MountedVolumes({ server: this.#options.volumes, address: slot.address, agent, mounts });
    await guest.volumes.grant();
  }

  /** Starts the CPUs, and waits until the guest has its clock, its entropy, that name and its drives. */
  async run({ name, machine, agent, booted }: Guest, hostname: string, signal: AbortSignal): Promise<void> {
    const died = machine.exited.then(({ detail }) => {
      throw new AenvError('failed', `The machine ended while it was starting: ${detail}`);
    });
    // The VMM's last words say more than a monitor that has closed.
    const resumed = machine.resume().catch(() => machine.kill().then(() => died));
    // For people who look at a VMM and wonder whose it is.
    const labelled = writeFile(join(this.#directoryOf(name), 'sandbox'), hostname);
    const mount = (): unknown => booted && mountDrives(agent, booted, { signal, logger: this.#options.logger });
    const answered = Promise.all([resumed, labelled, agent.initialize({ hostname }, signal).then(mount)]);
    await this.#options.timed('start', 'guest', Promise.race([answered, died]));
  }

  /** Takes over the machine of `record`, if it still runs. */
  async adopt(record: MachineRecord, egress: UnsealedEgress | undefined): Promise<Guest | undefined> {
    const { name } = record;
    const machine = await this.#options.driver.adopt(this.#directoryOf(name));
    if (!machine) return undefined;
    const slot = this.#options.network.adopt(record.slot, machine.pid, egress);
    const held = {
      name,
      memoryImage: record.restored?.snapshotId,
      modules: record.modules,
      ...drivesHeldBy(name, record),
    };
    for (const image of imagesOf(held)) this.#memory.retain(image);
    return { ...held, slot, machine, agent: agentAt(slot) };
  }

  /** Ends the VMM, and leaves the rest to `destroy`. */
  kill(guest: Guest): Promise<void> {
    guest.agent.close();
    return this.#hasten(guest, guest.machine.kill());
  }

  async destroy(guest: Guest): Promise<void> {
    await this.kill(guest);
    // The address goes to another sandbox next.
    await guest.agent.peersClosed;
    await guest.volumes?.revoke().catch((err: unknown) => this.#options.logger.warn({ err }, 'clean-up failed'));
    await this.#release(guest);
  }

  /** Ends the export of a snapshot's memory, unless a machine maps it. */
  closeIdleImage(snapshotId: string): Promise<void> {
    return this.#memory.closeIfUnused(snapshotId);
  }

  /** Removes what an earlier process left half made or half destroyed. */
  async reclaimAllBut(guests: Guest[]): Promise<void> {
    const { blocks, driver, directory } = this.#options;
    const owned = new Set(guests.flatMap(({ name, ownDrives = [] }) => [name, ...ownDrives]));
    const { disks, memories } = await blocks.list();
    for (const name of new Set([...(await readdir(await privateFolder(directory))), ...disks])) {
      if (owned.has(name)) continue;
      const held = { name, ownDrives: disks.filter((disk) => isDriveOf(name, disk)) };
      await this.#hasten(held, driver.reclaim(this.#directoryOf(name)));
      await this.#release(held);
    }
    for (const name of memories) await this.#memory.closeIfUnused(name);
  }

  #openDrives(machine: string, disks: Disks): Promise<DriveFile>[] {
    return drivesOf(disks).map(async (drive) => {
      const [name, stack, { readOnly }] = [exportOf(machine, drive), stackOf(drive), drive];
      const path = await (readOnly ? this.#memory.open(name, stack) : this.#options.blocks.openDisk(name, stack));
      return { path, readOnly };
    });
  }

  async #spawnSpare({ cpuCount, memoryMiB, drives }: MachineSize): Promise<Spare> {
    const { driver, network } = this.#options;
    const held = { name: randomId(), slot: await network.acquire() };
    try {
      const directory = await privateFolder(this.#directoryOf(held.name));
      const { namespacePath } = held.slot;
      const vmm = await driver.spawnSpare({ cpuCount, memoryMiB, drives, directory, namespacePath });
      const spare: Spare = { ...held, vmm };
      void vmm.machine.exited.then(() => (spare.ended = true));
      return spare;
    } catch (error) {
      await this.#release(held);
      throw error;
    }
  }

  /** On a block device, a VMM cannot end while a request waits for the store or for room. Closing the disk fails it. */
  #hasten(held: MachineResources, ending: Promise<void>): Promise<void> {
    const timer = setTimeout(() => void Promise.allSettled(this.#closeDisks(held)), KILL_TIMEOUT_MS);
    return ending.finally(() => clearTimeout(timer));
  }

  #closeDisks({ name, ownDrives = [] }: MachineResources): Promise<void>[] {
    return [name, ...ownDrives].map((disk) => this.#options.blocks.closeDisk(disk));
  }

  /** Never fails: what is left here, the next start reclaims. */
  async #release(held: MachineResources): Promise<void> {
    const { name, slot, giveBack, memoryImage } = held;
    const { network, logger } = this.#options;
    if (giveBack) giveBack();
    else if (slot) network.release(slot);
    const results = await Promise.allSettled([
      ...this.#closeDisks(held),
      rm(this.#directoryOf(name), { recursive: true, force: true }),
      Promise.resolve(memoryImage && this.#memory.release(memoryImage)),
      // An open export would keep another host's layers from being collected. Their chunks stay in the cache.
      ...sharedDisksOf(held).map((disk) => this.#memory.release(disk, { keep: false })),
    ]);
    for (const result of results) {
      if (result.status === 'rejected') logger.warn({ err: result.reason, machine: name }, 'clean-up failed');
    }
  }

  #directoryOf(name: string): string {
    return join(this.#options.directory, name);
  }
}
