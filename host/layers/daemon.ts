import { randomUUID } from 'node:crypto';
import type { Socket } from 'node:net';
import { join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { LayerId, type Layer } from '../../domain/layer.ts';
import { messageOf } from '../../util/errors.ts';
import { endProcess, identifyProcess, isAlive, type ProcessId } from '../../util/process.ts';
import { type Blocks, type ByteRange, DUMP_SUFFIX, dumpOf, type MemoryCapture, type Stack } from './blocks.ts';
import { ConnectionLost, ControlConnection, NoAnswer, type ControlRequest } from './control.ts';
import { chooseDiskExport, type DiskExportSetting } from './disk-export.ts';
import { connectToKeeper, daemonLogPath, ensureKeeper, type KeeperOptions } from './keeper.ts';

export interface BlockDaemonOptions extends KeeperOptions {
  /** Bounds the chunks of remote layers kept in `<directory>/cache`. @default the last value given, or 10 GiB */
  cacheBytes?: number;
  /** For the disks that are opened from now on. With `auto`, one that gets no ublk device is a file. @default auto */
  diskExport?: DiskExportSetting;
  logger: Logger;
}

export interface DaemonProcesses {
  /** Export paths lead through this process. Its death ends every export, and so every machine's I/O. */
  keeper: ProcessId;
  server: ProcessId;
}

const PROTOCOL_VERSION = 1;
const START_TIMEOUT_MS = 20_000;
const WAIT_WHILE_DOWN_MS = 1_000;
/** A request that itself kills the serving process must not do so for ever. */
const MAX_ATTEMPTS = 20;
/** Keeps a request well within the daemon's limit on a line. */
const MAX_IDS_PER_REQUEST = 10_000;

const Greeting = z.object({ protocol: z.int(), keeperPid: z.int(), serverPid: z.int(), resend: z.boolean() });
const OpenExports = z.object({ disks: z.array(z.string()), memories: z.array(z.string()) });
const CachedBytes = z.record(LayerId, z.int());

/** The client of `aenv-blockd`. Calls wait and repeat themselves while the daemon restarts. */
export class BlockDaemon implements Blocks {
  readonly #options: BlockDaemonOptions;
  readonly #disksVia: DiskExportSetting;
  readonly #released = new AbortController();
  #connection: ControlConnection | undefined;
  #connecting: Promise<ControlConnection> | undefined;
  #processes: DaemonProcesses | undefined;
  /** Why a call was last given up, until the daemon answers again. */
  #failure: AenvError | undefined;

  private constructor(options: BlockDaemonOptions) {
    const { directory, layersDirectory, diskExport = 'auto', logger } = options;
    const { name, reason } = chooseDiskExport(diskExport);
    logger.info(`Disks are ${name === 'ublk' ? 'ublk devices' : 'FUSE files'}, because ${reason}.`);
    this.#disksVia = name === 'ublk' ? diskExport : 'fuse';
    this.#options = { ...options, directory: resolve(directory), layersDirectory: resolve(layersDirectory) };
  }

  /** Adopts the daemon that runs for `directory`, or starts one that outlives this process. */
  static async start(options: BlockDaemonOptions): Promise<BlockDaemon> {
    const daemon = new BlockDaemon(options);
    await daemon.processes();
    return daemon;
  }

  get problem(): string | undefined {
    return (this.#connection?.isSilent ? this.#unavailable('does not answer') : this.#failure)?.message;
  }

  layerPath(id: LayerId): string {
    return join(this.#options.layersDirectory, id.toLowerCase());
  }

  async openDisk(name: string, stack: Stack, { asFile = false } = {}): Promise<string> {
    const via = asFile ? 'fuse' : this.#disksVia;
    return z.string().parse(await this.#call({ op: 'open', kind: 'disk', name, stack, via, impatient: asFile }));
  }

  async sealDisk(name: string, layerId: LayerId): Promise<void> {
    await this.#call({ op: 'seal', name, layerId });
  }

  async trimDisk(name: string, findFree: () => Promise<ByteRange[]>): Promise<void> {
    const trimId = randomUUID();
    if (!z.boolean().parse(await this.#call({ op: 'beginTrim', name, trimId }))) return;
    await this.#call({ op: 'trim', name, trimId, free: await findFree() });
  }

  async wipeDisk(name: string, findFree: () => Promise<ByteRange[]>): Promise<void> {
    const trimId = randomUUID();
    await this.#call({ op: 'beginWipe', name, trimId }).catch((error: unknown) => {
      if (!messageOf(error).includes('unknown variant')) throw error;
      const remedy = 'stop `aenv serve` once, or drain and restart the worker';
      throw new AenvError('unsupported', `this host still runs the block daemon of an earlier release; ${remedy}.`);
    });
    await this.#call({ op: 'wipe', name, trimId, free: await findFree() });
  }

  async openDump(name: string, bytes: number): Promise<string> {
    const dump = { name: dumpOf(name), stack: { layers: [], bytes }, via: 'fuse', impatient: true, dump: true };
    return z.string().parse(await this.#call({ op: 'open', kind: 'disk', ...dump }));
  }

  async closeDisk(name: string): Promise<void> {
    await this.#call({ op: 'close', kind: 'disk', name });
  }

  async openMemory(name: string, stack: Stack): Promise<string> {
    return z.string().parse(await this.#call({ op: 'open', kind: 'memory', name, stack }));
  }

  async closeMemory(name: string): Promise<void> {
    await this.#call({ op: 'close', kind: 'memory', name });
  }

  async list(): Promise<{ disks: string[]; memories: string[] }> {
    const { disks, memories } = OpenExports.parse(await this.#call({ op: 'list' }));
    return { disks: [...new Set(disks.map((name) => name.replace(DUMP_SUFFIX, '')))], memories };
  }

  async layersInUse(): Promise<LayerId[]> {
    return z.array(LayerId).parse(await this.#call({ op: 'layersInUse' }));
  }

  async cached(): Promise<Map<LayerId, number>> {
    return new Map(Object.entries(CachedBytes.parse(await this.#call({ op: 'cached' }))));
  }

  async limitCache(bytes: number): Promise<void> {
    this.#options.cacheBytes = bytes;
    await this.#call({ op: 'hello', cacheBytes: bytes });
  }

  async forget(layerIds: readonly LayerId[]): Promise<void> {
    for (let start = 0; start < layerIds.length; start += MAX_IDS_PER_REQUEST) {
      await this.#call({ op: 'forget', layerIds: layerIds.slice(start, start + MAX_IDS_PER_REQUEST) });
    }
  }

  async captureMemory({ pid, address, bytes, layerId, previous }: MemoryCapture): Promise<void> {
    await this.#call({ op: 'capture', pid, address: address.toString(), bytes, layerId, previous });
  }

  async importFile(path: string, layerId: LayerId): Promise<void> {
    await this.#call({ op: 'import', path: resolve(path), layerId });
  }

  async compress(layer: LayerId | Layer, path: string): Promise<void> {
    await this.#call({ op: 'compress', layer: typeof layer === 'string' ? { id: layer } : layer, path: resolve(path) });
  }

  async merge(stack: Stack, layerId: LayerId, { bottom }: { bottom: boolean }): Promise<void> {
    await this.#call({ op: 'merge', stack, layerId, bottom });
  }

  async ranges(stack: Stack): Promise<ByteRange[]> {
    return z.array(z.tuple([z.int(), z.int()])).parse(await this.#call({ op: 'ranges', stack }));
  }

  async flatten(stack: Stack, path: string): Promise<void> {
    await this.#call({ op: 'flatten', stack, path: resolve(path) });
  }

  /** The processes that serve now. Like any call, this starts a daemon if none runs. */
  async processes(): Promise<DaemonProcesses> {
    await this.list();
    if (!this.#processes) throw this.#unavailable('did not name its processes');
    return this.#processes;
  }

  /** Ends the daemon and every export, and resolves when its processes are gone. Safe to repeat. */
  async stop(): Promise<void> {
    // A keeper that was killed has left its devices, which only another can remove. A call starts one.
    if (this.#disksVia !== 'fuse') await this.list().catch(() => undefined);
    this.detach();
    await this.#connecting?.catch(() => undefined);
    // Since our last call the processes may have been replaced.
    const socket = await connectToKeeper(this.#options.directory);
    if (socket) {
      await this.#greet(socket).catch(() => undefined);
      socket.destroy();
    }
    if (!this.#processes) return;
    this.#continueKeeper();
    await endProcess(this.#processes.keeper, 'SIGTERM');
    await endProcess(this.#processes.server);
  }

  /** Leaves the daemon running. Calls that are under way, and later ones, fail as `unavailable`. */
  detach(): void {
    this.#released.abort(new AenvError('unavailable', 'This host is shutting down: try again shortly.'));
    // A greeting goes on, so that `stop` learns which processes to end.
    if (!this.#connecting) this.#connection?.close();
  }

  async #call(request: ControlRequest): Promise<unknown> {
    for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
      this.#released.signal.throwIfAborted();
      try {
        const connection = await this.#connected();
        const result = await connection.request(request);
        this.#failure = undefined;
        return result;
      } catch (error) {
        if (error instanceof NoAnswer) throw (this.#failure = this.#unavailable('does not answer'));
        if (!(error instanceof ConnectionLost)) throw error;
      }
    }
    throw (this.#failure = this.#unavailable('keeps restarting'));
  }

  async #connected(): Promise<ControlConnection> {
    if (!this.#connecting && this.#connection?.isOpen) return this.#connection;
    this.#connecting ??= this.#connect().finally(() => (this.#connecting = undefined));
    const failure = this.#failure;
    if (!failure) return this.#connecting;
    // One operation makes several calls, which must not each wait out the whole timeout.
    const connection = await Promise.race([this.#connecting, sleep(WAIT_WHILE_DOWN_MS, undefined, { ref: false })]);
    if (!connection) throw failure;
    return connection;
  }

  async #connect(): Promise<ControlConnection> {
    // Not cut short by `detach`: `stop` must learn of a keeper that is being started.
    const deadline = AbortSignal.timeout(START_TIMEOUT_MS);
    let socket: Socket;
    try {
      socket = await ensureKeeper(this.#options, deadline);
    } catch (error) {
      const reason = deadline.aborted ? 'does not start' : `cannot be reached (${messageOf(error)})`;
      throw (this.#failure = error instanceof AenvError ? error : this.#unavailable(reason));
    }
    const connection = await this.#greet(socket);
    this.#failure = undefined;
    if (this.#released.signal.aborted) connection.close();
    return connection;
  }

  async #greet(socket: Socket): Promise<ControlConnection> {
    const connection = (this.#connection = new ControlConnection(socket, () => this.#continueKeeper()));
    try {
      this.#note(Greeting.parse(await connection.request({ op: 'hello', cacheBytes: this.#options.cacheBytes })));
      return connection;
    } catch (error) {
      connection.close();
      throw error;
    }
  }

  /** The keeper replaces a serving process that hangs, unless it has been stopped itself. */
  #continueKeeper(): void {
    const keeper = this.#processes?.keeper;
    try {
      if (keeper && isAlive(keeper)) process.kill(keeper.pid, 'SIGCONT');
    } catch (err) {
      this.#options.logger.debug({ err }, "cannot signal the block daemon's keeper");
    }
  }

  #note({ protocol, keeperPid, serverPid, resend }: z.infer<typeof Greeting>): void {
    const [keeper, server] = [identifyProcess(keeperPid), identifyProcess(serverPid)];
    if (!keeper || !server) throw new ConnectionLost();
    if (protocol !== PROTOCOL_VERSION) {
      const remedy = `pause this host's sandboxes, then end process ${keeperPid}`;
      throw new AenvError('unsupported', `The running block daemon is from an incompatible release: ${remedy}.`);
    }
    const { logger } = this.#options;
    const before = this.#processes;
    this.#processes = { keeper, server };
    if (!before && !resend) {
      logger.warn('before Linux 6.9, a crash of the block daemon fails the disk and memory requests it was serving');
    } else if (before && before.keeper.pid !== keeperPid) {
      logger.error({ keeperPid }, 'the block daemon was replaced, and its exports are lost');
    } else if (before && before.server.pid !== serverPid) {
      logger.warn({ serverPid }, 'the block daemon restarted, and kept its exports');
    }
  }

  #unavailable(problem: string): AenvError {
    return new AenvError('unavailable', `The block daemon ${problem}: see ${daemonLogPath(this.#options.directory)}.`);
  }
}
