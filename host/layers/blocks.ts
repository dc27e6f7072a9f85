import type { Layer, LayerId } from '../../domain/layer.ts';

/** Layers bottom first, and the size of the disk or memory image that they make. No layers at all read as zeros. */
export interface Stack {
  layers: Layer[];
  bytes: number;
}

export type ByteRange = [start: number, end: number];

export interface MemoryCapture {
  pid: number;
  address: bigint;
  bytes: number;
  layerId: LayerId;
  /** The top layers of the chain that the new one will lie on. It leaves out the pages that they already have. */
  previous?: LayerId[];
}

export const DUMP_SUFFIX = '.dump';
export const dumpOf = (name: string): string => name + DUMP_SUFFIX;

/**
 * The block daemon's operations. Each is safe to repeat, also after the daemon or this process has died: one that
 * makes a layer succeeds at once if that layer exists. A layer appears under its name only when it is whole.
 * Returned paths are for other processes to open; this one never opens them. Opening a name that is open on other
 * layers is a `conflict`. Nothing is synced: a file survives the death of any process, but not yet that of the host.
 */
export interface Blocks {
  /** Why calls are not being served, as a sentence, or undefined if they are. It is as fresh as the last call. */
  readonly problem: string | undefined;
  /**
   * The file of a layer that this host holds: `<layers folder>/<id>`, raw, compressed or wrapped. Deleting it harms no
   * open export, also across a restart of the daemon; its space comes back when the last of them is closed. Whatever is
   * read from it is verified, and a damaged file is replaced from the store.
   */
  layerPath(id: LayerId): string;
  /**
   * Exports `stack` under a new writable layer, and returns the export's path: a FUSE file or a block device, which
   * `isUblkPath` tells apart. Its writes wait while the host's disk is full. `asFile` is for tools: a file on any
   * host, whose writes then fail.
   */
  openDisk(name: string, stack: Stack, options?: { asFile?: boolean }): Promise<string>;
  /** Turns all that was written since the last seal, flushed or not, into a layer. It copies none. The disk stays open. */
  sealDisk(name: string, layerId: LayerId): Promise<void>;
  /**
   * Discards the blocks that `findFree` names, but none that is written while it looks. That is not called if the disk
   * has little unsealed data.
   */
  trimDisk(name: string, findFree: () => Promise<ByteRange[]>): Promise<void>;
  /** As `trimDisk`, however little was written. Then nothing that has been discarded is left in the next layer's file. */
  wipeDisk(name: string, findFree: () => Promise<ByteRange[]>): Promise<void>;
  /**
   * Exports an empty file for the VMM of that machine to dump memory into, under `dumpOf(name)`. Each seal makes a
   * layer of what it has written, in which pages of zeros take no room. `list` shows it under `name`.
   */
  openDump(name: string, bytes: number): Promise<string>;
  /** Ends the export and discards what was not sealed. */
  closeDisk(name: string): Promise<void>;
  /** Exports a memory image, and returns its path. One name is one inode, so its users share the page cache. */
  openMemory(name: string, stack: Stack): Promise<string>;
  /** Ends the export. Pages that are not cached can no longer be read, so its machines must have ended. */
  closeMemory(name: string): Promise<void>;
  /** The names of what is open. */
  list(): Promise<{ disks: string[]; memories: string[] }>;
  /** The layers, local or remote, that open exports stand on or have sealed. The store must keep the remote ones. */
  layersInUse(): Promise<LayerId[]>;
  /** How many stored bytes of each remote layer are cached. Layer files are not counted. Cheap enough to poll. */
  cached(): Promise<Map<LayerId, number>>;
  /** Sets how many bytes of chunks are kept. */
  limitCache(bytes: number): Promise<void>;
  /** Drops the cached chunks of these layers, but not their files. An open export fetches what it needs again. */
  forget(layerIds: readonly LayerId[]): Promise<void>;
  /** Makes a layer of the pages that a stopped process has written in its private mapping at `address`. */
  captureMemory(options: MemoryCapture): Promise<void>;
  /** Makes a layer of a sparse file. Holes become gaps; zeros that were written hide the layers below. */
  importFile(path: string, layerId: LayerId): Promise<void>;
  /** Writes a layer to `path` in the compressed and checksummed form. An id alone must be on this host. */
  compress(layer: LayerId | Layer, path: string): Promise<void>;
  /**
   * Makes one layer that equals all of `stack`'s, which may be any run of a chain, local or remote. `bottom` says that
   * nothing will ever lie below it.
   */
  merge(stack: Stack, layerId: LayerId, options: { bottom: boolean }): Promise<void>;
  /** Ascending ranges that cover all that these layers have written, and perhaps more. */
  ranges(stack: Stack): Promise<ByteRange[]>;
  /** Writes what `stack` reads as to a plain sparse file. */
  flatten(stack: Stack, path: string): Promise<void>;
}

/** As `ranges`. A daemon that an earlier release started cannot tell, which makes a comparison slower but not wrong. */
export const writtenBy = (blocks: Blocks, stack: Stack): Promise<ByteRange[]> =>
  blocks.ranges(stack).catch(() => [[0, stack.bytes]]);
