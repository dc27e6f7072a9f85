import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { totalmem } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { Settings } from '../config/settings/schema.ts';
import { readCertificates } from '../config/tls-files.ts';
import type { Vmm } from '../domain/machine.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { holdLayer } from '../fleet/gc/holds.ts';
import { privateFolder } from '../store/files.ts';
import { diskSpace } from '../store/disk-space.ts';
import { keys } from '../store/keys.ts';
import type { ObjectStore } from '../store/object-store.ts';
import { SandboxRecords } from '../store/sandbox-records.ts';
import { TeamSecrets } from '../store/team-secrets.ts';
import type { Cleanup } from '../util/cleanup.ts';
import { type Timed, untimed } from '../util/timed.ts';
import { ExtensionClient } from './extension/client.ts';
import { LifecycleHooks } from './extension/hooks.ts';
import { hostNameOf } from './identity.ts';
import { RegistryClient } from './images/index.ts';
import type { Blocks } from './layers/blocks.ts';
import { serveChunks } from './layers/chunks.ts';
import { BlockDaemon } from './layers/daemon.ts';
import { Authority } from './network/authority.ts';
import { HostNetwork } from './network/index.ts';
import { Interceptor } from './network/interceptor.ts';
import { Pool } from './pools/pool.ts';
import { Admission } from './sandboxes/admission.ts';
import { Capacity } from './sandboxes/capacity.ts';
import { keepBallast } from './sandboxes/ballast.ts';
import { Launcher } from './sandboxes/launcher.ts';
import { Ledger } from './sandboxes/ledger.ts';
import { bootProbe, runsMachineOn } from './sandboxes/probe.ts';
import { Supervisor } from './sandboxes/supervisor.ts';
import type { Toolchain } from './setup/toolchain.ts';
import { installLayer } from './snapshots/base.ts';
import { Evictor } from './snapshots/evictor.ts';
import { HostInventory } from './snapshots/inventory.ts';
import { layerReader } from './snapshots/layer-reader.ts';
import { LocalSnapshots } from './snapshots/local.ts';
import { Merger } from './snapshots/merger.ts';
import { Persister } from './snapshots/persister.ts';
import { ReadAhead } from './snapshots/read-ahead.ts';
import { removeUnsyncedLayers } from './snapshots/reboot.ts';
import { Timelines } from './timeline/index.ts';
import { Inspector } from './timeline/inspector.ts';
import { Recorder } from './timeline/recorder.ts';
import { placeCgroups } from './vmm/cgroup-parents.ts';
import { chooseDriver } from './vmm/choose.ts';
import type { MachineDriver } from './vmm/machine.ts';
import { openVolumes } from './volumes/index.ts';
import type { VolumeService } from './volumes/service.ts';

const SPARE_SLOTS = 8;
const POOL_SHARE = 0.05;
const LAST_FLUSH_MS = 3_000;

/** The parts of a host that need root and a VMM. */
export interface Platform {
  startBlocks: typeof BlockDaemon.start;
  startNetwork: typeof HostNetwork.start;
  chooseDriver: typeof chooseDriver;
}

const LINUX: Platform = {
  startBlocks: (options) => BlockDaemon.start(options),
  startNetwork: (options) => HostNetwork.start(options),
  chooseDriver,
};

export interface HostOptions {
  settings: Settings;
  toolchain: Toolchain;
  store: ObjectStore;
  secret: ClusterSecret;
  timed?: Timed;
  platform?: Platform;
  logger: Logger;
}

export interface Host {
  name: string;
  vmm: Vmm;
  driver: MachineDriver;
  blocks: Blocks;
  registry: RegistryClient;
  snapshots: LocalSnapshots;
  persister: Persister;
  admission: Admission;
  pool: Pool;
  supervisor: Supervisor;
  inventory: HostInventory;
  launcher: Launcher;
  network: HostNetwork;
  evictor: Evictor;
  recorder: Recorder;
  inspector: Inspector;
  /** Undefined on a host that has no extension. */
  hooks: LifecycleHooks | undefined;
  /** Undefined on a host that has no folder for them. */
  volumes: VolumeService | undefined;
}

function lackOfTools({ nativeDir, kernel, initramfs }: Toolchain): string | undefined {
  if ([join(nativeDir, 'aenv-jail'), kernel, initramfs].every((path) => existsSync(path))) return undefined;
  return 'What set-up put in AENV_CACHE_DIR is gone: run `aenv setup` on the host.';
}

/** Starts this host's parts, or takes over those that still run. `cleanup` gets what stops them. */
export async function openHost(options: HostOptions, cleanup: Cleanup): Promise<Host> {
  const { settings, toolchain, store, secret, timed = untimed, platform = LINUX, logger } = options;
  const directory = await privateFolder(settings.home, 'host');
  const folder = (name: string): string => join(directory, name);
  const name = await hostNameOf(directory);
  const extraAuthorities = settings.egressCa ? await readCertificates('AENV_EGRESS_CA', settings.egressCa) : [];
  const ledger = await Ledger.open(folder('ledger'), logger);
  // The daemon and the network stay for as long as any machine may need them.
  const machinesRemain = (): boolean => ledger.all().some(({ machine }) => machine);

  const registry = new RegistryClient({ env: process.env, mirror: settings.registryMirror });
  cleanup.add(() => registry.close());

  const readAhead = new ReadAhead({ store, read: layerReader({ store, registry, secret }), logger });
  // First, because a machine that is adopted may be waiting for a chunk.
  const chunks = await serveChunks({
    directory: folder('blockd'),
    read: readAhead.read,
    sizeOf: (id) => store.size(keys.layer(id)),
    logger,
  });
  cleanup.add(() => chunks.close());

  const blocks = await platform.startBlocks({
    program: join(toolchain.nativeDir, 'aenv-blockd'),
    directory: folder('blockd'),
    layersDirectory: await privateFolder(folder('layers')),
    cacheBytes: settings.cacheSize,
    diskExport: settings.diskExport,
    logger,
  });
  cleanup.add(() => (machinesRemain() ? blocks.detach() : blocks.stop()));

  const authority = new Authority(secret);
  const network = await platform.startNetwork({
    directory: folder('network'),
    nativeDir: toolchain.nativeDir,
    range: settings.networkRange,
    allowedRanges: settings.allowedRanges,
    resolvers: settings.dnsServers,
    interceptor: new Interceptor({ authority, secrets: new TeamSecrets(store, secret), extraAuthorities, logger }),
    spareSlots: SPARE_SLOTS,
    logger,
  });
  cleanup.add(() => (machinesRemain() ? network.detach() : network.stop()));

  const volumes = await openVolumes(settings, {
    nativeDir: toolchain.nativeDir,
    directory: folder('volumed'),
    address: network.address,
    logger,
  });
  cleanup.add(() => volumes?.stop());
  if (volumes) await network.routeVolumes(volumes.exports.port);

  const snapshots = await LocalSnapshots.open({
    directory: folder('snapshots'),
    blocks,
    store,
    isAwaited: chunks.isAwaited,
    logger,
  });
  const hasRebooted = await removeUnsyncedLayers(folder('boot-id'), folder('layers'), snapshots.usage);
  cleanup.add(() => snapshots.syncAll());

  const { base, modules } = toolchain;
  const installedLayers = [base, modules].flatMap((disk) => disk?.layerId ?? []);
  if (modules) await installLayer(blocks, modules);

  const launcherOf = (driver: MachineDriver, spareVmms?: number): Launcher =>
    new Launcher({
      directory: folder('machines'),
      driver,
      blocks,
      network,
      snapshots,
      spareVmms,
      volumes,
      timed,
      kernelArguments: settings.kernelArguments,
      modules: modules && { layers: [{ id: modules.layerId }], diskMiB: modules.diskMiB },
      logger,
    });
  const driver = await platform.chooseDriver({
    toolchain,
    preference: settings.vmm,
    directory,
    store,
    async jailFor(candidate) {
      const { parents: cgroupParents, problem } = await placeCgroups(candidate, settings.cgroupParent);
      if (problem) logger.warn(problem);
      return { nativeDir: toolchain.nativeDir, firstUid: settings.firstVmmUid, cgroupParents };
    },
    rateLimits: settings,
    blocks,
    async probe(candidate) {
      // A machine that still runs is proof enough, and a full disk must not keep it from being adopted.
      if (runsMachineOn(candidate.vmm.name, ledger, folder('machines'))) return;
      await bootProbe(launcherOf(candidate), { base, blocks, snapshots });
    },
    logger,
  });

  const { vmm } = driver;
  const { customExtensionUrl: url } = settings;
  const hooks = url
    ? new LifecycleHooks({ client: new ExtensionClient(url), network, snapshots, secret, logger })
    : undefined;
  cleanup.add(() => hooks?.close());
  const launcher = launcherOf(driver, settings.spareVmms);
  cleanup.add(() => launcher.close());
  const merger = new Merger({ blocks, snapshots, logger });
  const admission = new Admission(
    new Capacity(settings),
    () => blocks.problem ?? network.problem ?? lackOfTools(toolchain),
  );
  const pool = new Pool({
    launcher,
    snapshots,
    blocks,
    readAhead,
    budgetBytes: settings.poolMemory ?? totalmem() * POOL_SHARE,
    isOff: hooks !== undefined,
    logger,
  });
  pool.open(admission);
  await rm(folder('scratch'), { recursive: true, force: true });
  const persister = new Persister({
    snapshots,
    blocks,
    store,
    scratchDirectory: await privateFolder(folder('scratch')),
  });

  const space = { installedLayers, blocks, snapshots, merger, launcher };
  const folders = { layersDirectory: folder('layers'), linksDirectory: join(folder('blockd'), 'pins') };
  const inventory = new HostInventory({ ...space, ...folders, ledger, pool });
  const recorder = await Recorder.open(folder('records'), new SandboxRecords(store), logger);
  // What does not get there in time is on disk, for the next start.
  cleanup.add(() => Promise.race([recorder.flushAll(), sleep(LAST_FLUSH_MS, undefined, { ref: false })]));
  const timelines = new Timelines({
    recorder,
    persister,
    snapshots,
    store,
    discardLayers: (layers) => inventory.discard({ layers, snapshots: [] }),
    recordSteps: settings.recordSteps,
    logger,
  });
  await timelines.removeUnfinished();

  const supervisor = new Supervisor({
    timelines,
    launcher,
    ledger,
    admission,
    pool,
    blocks,
    snapshots,
    merger,
    diskSpace: () => diskSpace(directory),
    reboot: hasRebooted ? { host: name, at: Date.now() } : undefined,
    secret,
    authority,
    hooks,
    timed,
    logger,
  });
  cleanup.add(() => supervisor.detach());
  await supervisor.recover();
  const closed = new AbortController();
  cleanup.add(() => closed.abort());
  void ledger.pruneEnded(closed.signal);
  void keepBallast(directory, closed.signal, logger);
  void network.refill();

  const evictor = new Evictor({
    ...space,
    inventory,
    cacheBytes: settings.cacheSize,
    diskSpace: () => diskSpace(directory),
    logger,
  });
  void evictor.run();
  cleanup.add(() => evictor.stop());
  // Until this host has joined the fleet, its pins keep nothing.
  await Promise.all(installedLayers.map((id) => holdLayer(store, id)));
  return {
    name,
    vmm,
    driver,
    blocks,
    registry,
    snapshots,
    persister,
    admission,
    pool,
    supervisor,
    inventory,
    launcher,
    network,
    evictor,
    hooks,
    recorder,
    volumes,
    inspector: new Inspector({ ...space, vmm, program: join(toolchain.nativeDir, 'aenv-convert'), supervisor, logger }),
  };
}
