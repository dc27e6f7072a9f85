import { readFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { z } from 'zod';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { MIB } from '../../domain/manifest.ts';
import { dumpOf } from '../layers/blocks.ts';
import { type CaptureRequest, type ControlContext, initialBasis, type VmmControl } from './control.ts';
import { FirecrackerApi, type Method } from './firecracker-api.ts';
import { driveFile, FILES } from './folder.ts';
import { keepsHolesByPage } from './holes.ts';
import { KERNEL_ARGUMENTS } from './kernel-arguments.ts';
import type { CaptureBasis, MachineOptions, MachineSize, RestoreOptions } from './machine.ts';
import { diskLimiter, networkLimiters } from './rate-limits.ts';
import { takeFile } from './vmm-output.ts';

const InstanceInfo = z.object({ state: z.string() });

/** Firecracker writes the console to the log itself, also while no process of ours is there to trim it. */
const CONSOLE_LIMIT = { rate_limiter: { size: 256 * 1024, refill_time: 24 * 60 * 60 * 1000 } };

/** Firecracker ends when the guest resets through the keyboard controller. */
const BOOT_ARGUMENTS = [...KERNEL_ARGUMENTS, 'reboot=k'];

/** Each virtio-mmio device takes one of 19 interrupts. Every machine has four, and two more go to ACPI's devices. */
const MAX_MMIO_DRIVES = 13;

export const needsPci = ({ drives = [] }: MachineSize): boolean => drives.length > MAX_MMIO_DRIVES;

/** Its id is the name of its file. */
const blockDevice = (name: string, readOnly: boolean, limiter = {}): Record<string, object> => ({
  [`/drives/${name}`]: {
    drive_id: name,
    path_on_host: name,
    is_root_device: false, // The agent mounts it, not the kernel.
    is_read_only: readOnly,
    cache_type: readOnly ? undefined : 'Writeback', // The default ignores the guest's flushes.
    io_engine: 'Sync', // No request is in flight once a pause has been answered.
    ...limiter,
  },
});

/** The most that a difference holds: a page that the guest has written is the process's own, in memory or in swap. */
async function writtenBytes(pid: number): Promise<number> {
  const status = await readFile(`/proc/${pid}/status`, 'utf8');
  const sizes = [...status.matchAll(/^(?:RssAnon|VmSwap):\s+(\d+) kB/gm)];
  return sizes.reduce((sum, [, kiB]) => sum + Number(kiB) * 1024, 0);
}

export class FirecrackerControl implements VmmControl {
  readonly #context: ControlContext;
  readonly #api: FirecrackerApi;

  constructor(context: ControlContext) {
    this.#context = context;
    this.#api = new FirecrackerApi(join(context.workFolder, FILES.controlSocket), context.signal);
  }

  async boot(machine: MachineOptions): Promise<void> {
    const { cpuCount, memoryMiB, modulesPath, drives = [], kernelArguments = [] } = machine;
    const { rateLimits } = this.#context;
    const limiter = diskLimiter(rateLimits);
    // udev would name a PCI network card after its slot.
    const names = needsPci(machine) ? ['net.ifnames=0'] : [];
    const configuration = {
      '/serial': CONSOLE_LIMIT,
      '/machine-config': { vcpu_count: cpuCount, mem_size_mib: memoryMiB, track_dirty_pages: true },
      '/boot-source': {
        kernel_image_path: FILES.kernel,
        initrd_path: FILES.initramfs,
        boot_args: [...BOOT_ARGUMENTS, ...names, ...kernelArguments].join(' '),
      },
      ...blockDevice(FILES.disk, false, limiter),
      ...((modulesPath !== undefined || drives.length > 0) && blockDevice(FILES.modules, true)),
      ...Object.fromEntries(
        drives.flatMap(({ readOnly }, index) => Object.entries(blockDevice(driveFile(index), readOnly, limiter))),
      ),
      '/network-interfaces/net': {
        iface_id: 'net',
        host_dev_name: GUEST_NETWORK.tap,
        guest_mac: GUEST_NETWORK.mac,
        ...networkLimiters(rateLimits),
      },
      '/balloon': { amount_mib: 0, deflate_on_oom: true, free_page_reporting: true },
    };
    for (const [path, body] of Object.entries(configuration)) await this.#call('PUT', path, body);
    await this.#call('PUT', '/actions', { action_type: 'InstanceStart' });
  }

  /** A snapshot lacks the console's limit and the tracking of dirty pages, and has the rate limits of its first host. */
  async restore({ paused, drives = [] }: RestoreOptions): Promise<void> {
    await this.#call('PUT', '/serial', CONSOLE_LIMIT);
    await this.#call('PUT', '/snapshot/load', {
      snapshot_path: FILES.state,
      mem_backend: { backend_type: 'File', backend_path: FILES.memory },
      track_dirty_pages: true,
    });
    const { rateLimits } = this.#context;
    for (const name of [FILES.disk, ...drives.map((_drive, index) => driveFile(index))]) {
      await this.#call('PATCH', `/drives/${name}`, { drive_id: name, ...diskLimiter(rateLimits) });
    }
    await this.#call('PATCH', '/network-interfaces/net', { iface_id: 'net', ...networkLimiters(rateLimits) });
    if (!paused) await this.resume();
  }

  async pause(): Promise<void> {
    await this.#call('PATCH', '/vm', { state: 'Paused' });
  }

  async resume(): Promise<void> {
    await this.#call('PATCH', '/vm', { state: 'Resumed' });
  }

  async isPaused(): Promise<boolean> {
    return InstanceInfo.parse(await this.#call('GET', '/')).state === 'Paused';
  }

  /**
   * Firecracker writes the pages straight into a layer, through the block daemon. Each snapshot clears its dirty bitmap,
   * whether or not they arrive, so after one that may be lost only a full snapshot is right.
   */
  async capture({ record, layerId, previousUncertain, stateFile, scratchFile }: CaptureRequest): Promise<CaptureBasis> {
    const { directory, workFolder, blocks, dumpRoom, pid } = this.#context;
    const scratchPath = join(directory, scratchFile);
    const showsPages = record.hasDump === true || (await keepsHolesByPage(scratchPath));
    const full = previousUncertain || record.lastCapture?.finished === false || !showsPages;
    await dumpRoom.during(directory, full ? record.memoryMiB * MIB : await writtenBytes(pid), () =>
      this.#call('PUT', '/snapshot/create', {
        snapshot_type: full ? 'Full' : 'Diff',
        snapshot_path: stateFile,
        mem_file_path: record.hasDump ? FILES.dump : scratchFile,
      }),
    );
    if (record.hasDump) {
      await blocks.sealDisk(dumpOf(basename(directory)), layerId);
    } else {
      // An earlier release started it, and a jail takes no files once its guest has run.
      await takeFile(join(workFolder, scratchFile), scratchPath);
      await blocks.importFile(scratchPath, layerId);
    }
    if (full) return 'nothing';
    return record.lastCapture ? 'previous-capture' : initialBasis(record);
  }

  #call(method: Method, path: string, body?: object): Promise<unknown> {
    return this.#context.answer(this.#api.call(method, path, body));
  }
}
