import type { LayerId } from '../../domain/layer.ts';
import type { Vmm } from '../../domain/machine.ts';

export interface MachineSize {
  cpuCount: number;
  memoryMiB: number;
  /** A VMM is spawned with a device for each. */
  drives?: readonly unknown[];
}

export interface DriveFile {
  path: string;
  readOnly: boolean;
}

export interface SpawnOptions extends MachineSize {
  /** An empty folder for this machine's sockets, logs and records. It is all that `adopt` gets. */
  directory: string;
  /** A file that names the network namespace to run in, which holds the tap device. */
  namespacePath: string;
  /** For a boot: what the guest's kernel is told after our own arguments. */
  kernelArguments?: string[];
}

export interface MachineOptions extends SpawnOptions {
  /** The writable root disk. The guest sees it as `/dev/vda`. */
  diskPath: string;
  /** The read-only disk of the kernel's modules, `/dev/vdb`. A restore needs the one that the machine booted with. */
  modulesPath?: string;
  /** `/dev/vdc` and on. A restore needs as many as the machine booted with, and the same ones read-only. */
  drives?: DriveFile[];
  /** Gives up on starting, and ends the VMM. */
  signal?: AbortSignal;
}

export interface RestoreOptions extends MachineOptions {
  /** The VMM state that a capture wrote. */
  statePath: string;
  /** The memory image, which is mapped privately and never changed. */
  memoryPath: string;
  /** Leaves the CPUs stopped until `resume`. The state may then still be loading, and its failure is the VMM's end. */
  paused?: boolean;
}

export interface CaptureOptions {
  /** Where to write the VMM's state. */
  statePath: string;
  /** The memory layer to make. Every attempt needs a new id, because an earlier one may have left a layer. */
  layerId: LayerId;
  /** The previous capture may have been lost, so this one must not build on it. */
  previousUncertain: boolean;
  /** The layers that this machine's earlier captures have put on top of its restored image. */
  previous?: LayerId[];
}

/** The memory image that a captured layer is a difference from. */
export type CaptureBasis = 'nothing' | 'restored-image' | 'previous-capture';

export interface MachineExit {
  /** For people: the exit status where it is known, and the last lines of the console. */
  detail: string;
}

/** A VMM process. It is not our child in any way that matters: it keeps running when this process dies. */
export interface Machine {
  readonly pid: number;
  /** What runs this machine and writes its captures. For an adopted one it may differ from the driver's. */
  readonly vmm: Vmm;
  /** Resolves within a second or two of the VMM's end, whatever the cause. Never rejects. */
  readonly exited: Promise<MachineExit>;
  /** Stops the guest's CPUs and waits for its disk requests to finish. Safe to repeat. */
  pause(): Promise<void>;
  /** Safe to repeat. */
  resume(): Promise<void>;
  /** Saves a paused machine, which stays paused. */
  capture(options: CaptureOptions): Promise<CaptureBasis>;
  /** Resolves once the process is gone. Safe to repeat. */
  kill(): Promise<void>;
  /** Lets go of sockets and timers, and leaves the VMM as it is. */
  detach(): void;
}

/** A VMM process that has done all that it can without a snapshot. */
export interface SpareVmm {
  readonly machine: Machine;
  /** As the driver's, with the options that it was spawned with. */
  restore(options: RestoreOptions): Promise<Machine>;
}

export interface MachineDriver {
  readonly vmm: Vmm;
  /** Why a snapshot that `saved` wrote cannot be restored here, or undefined if it can. */
  incompatibility(saved: Vmm): string | undefined;
  /** Resolves once the CPUs run; the guest agent answers later. A failure leaves no process. */
  boot(options: MachineOptions): Promise<Machine>;
  /** Resolves once the CPUs run. A failure leaves no process. */
  restore(options: RestoreOptions): Promise<Machine>;
  spawnSpare(options: SpawnOptions): Promise<SpareVmm>;
  /** Takes over the machine that another process started in `directory`, running or paused; undefined if it is gone. */
  adopt(directory: string): Promise<Machine | undefined>;
  /** Ends whatever VMM was started in `directory`, however far that got. */
  reclaim(directory: string): Promise<void>;
}
