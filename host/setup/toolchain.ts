import type { LayerId } from '../../domain/layer.ts';

/** A disk as one sealed layer. The id changes whenever the content does. */
export interface InstalledDisk {
  layerId: LayerId;
  path: string;
  diskMiB: number;
}

/** What set-up provides and serving needs. Every value is an absolute path unless it says otherwise. */
export interface Toolchain {
  temporal: string;
  /** The folder of the host's native programs, such as `aenv-blockd`. */
  nativeDir: string;
  qemu: string;
  /** Present when a setting names one, or the CPU offers virtualisation. The host then uses it, or does not start. */
  firecracker?: string;
  jailer?: string;
  /** An uncompressed `vmlinux`. */
  kernel: string;
  /** Holds the guest agent as `/init`, and the modules that it loads at boot. */
  initramfs: string;
  /** All of the kernel's modules. A kernel other than Debian's has none. */
  modules?: InstalledDisk;
  /** The file system of the `base` template. */
  base: InstalledDisk;
}
