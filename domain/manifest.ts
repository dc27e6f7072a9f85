import { z } from 'zod';
import type { Drive } from './drives.ts';
import { Layer, LayerId } from './layer.ts';
import { Resources, Vmm } from './machine.ts';
import { HostName, SnapshotId } from './names.ts';
import { DRIVES_FORMAT, FORMAT, Format } from './record.ts';
import { TeamId } from './teams.ts';
import { VolumeMount } from './volumes.ts';

export const MIB = 1024 * 1024;

export const Environment = z.record(z.string(), z.string());
export type Environment = z.infer<typeof Environment>;

/** The image that a disk began as. */
export const Origin = z.object({
  /** The team that pulled it. No other learns its name. */
  teamId: TeamId.optional(),
  /** With the digest of its manifest. Absent unless it came from a registry. */
  image: z.string().optional(),
  /** The disk's layers up to this one hold the image, and nothing else. */
  topLayer: LayerId,
});
export type Origin = z.infer<typeof Origin>;

/** What a command gets unless it asks otherwise. */
export const GuestConfig = z.object({
  user: z.string(),
  workdir: z.string().optional(),
  /** The image's variables. */
  env: Environment,
  /** The variables that builds have set and those given at create, encrypted. They win over the image's. */
  sealedEnv: z.string().optional(),
  /** Once a sandbox has run: those of `sealedEnv` that builds have set, or empty text if there are none. */
  sealedBuildEnv: z.string().optional(),
  /** `sealedBuildEnv` lacks those that release 0.1.0 had mixed with a sandbox's own. */
  lacksBuildEnv: z.literal(true).optional(),
  /** The image's `ContainerSettings` as builds have changed them, encrypted. */
  sealedSettings: z.string().optional(),
  origin: Origin.optional(),
  /** Its init is the image's systemd, which a boot starts again. */
  init: z.literal(true).optional(),
  /** The template was saved although its image's own command had failed. */
  startFailed: z.literal(true).optional(),
});
export type GuestConfig = z.infer<typeof GuestConfig>;

/** The read-only disk of a kernel's modules. It goes with the memory, since only the kernel in there can load them. */
export const ModulesDisk = z.object({ layers: z.array(Layer).length(1), diskMiB: z.int().positive() });
export type ModulesDisk = z.infer<typeof ModulesDisk>;

/** A template, a snapshot, a paused sandbox or a fork point. Layers are listed bottom first. */
export const Manifest = z.object({
  format: Format,
  id: SnapshotId,
  createdAt: z.iso.datetime(),
  resources: Resources,
  guest: GuestConfig,
  disk: z.array(Layer),
  /** The layers of each of `resources.drives`. */
  drives: z.array(z.array(Layer)).optional(),
  /** Without it, starting is a boot. With it, the VMM's state is stored beside the manifest. */
  memory: z
    .object({
      layers: z.array(Layer),
      vmm: Vmm,
      stateSha256: z.hex().length(64),
      modules: ModulesDisk.optional(),
      /** What its kernel has mounted. Empty if it once had some, whose files may still be open. */
      volumes: z.array(VolumeMount).optional(),
      /** The guest's agent did not answer just before, so it may never. */
      unresponsive: z.literal(true).optional(),
    })
    .optional(),
});
export type Manifest = z.infer<typeof Manifest>;

/** What a manifest and a running machine's record both have. */
export type Disks = Pick<Manifest, 'resources' | 'disk' | 'drives'>;

export const formatOf = ({ drives }: Pick<Disks, 'drives'>): Format => (drives ? DRIVES_FORMAT : FORMAT);

export interface LayeredDrive extends Drive {
  /** Its place among the machine's drives. */
  index: number;
  layers: Layer[];
}

export const drivesOf = ({ resources, drives }: Disks): LayeredDrive[] =>
  (resources.drives ?? []).map((drive, index) => ({ ...drive, index, layers: drives?.[index] ?? [] }));

export const writableDrivesOf = (disks: Disks): LayeredDrive[] => drivesOf(disks).filter(({ readOnly }) => !readOnly);

/** The chains that a guest writes, with `change` applied to each. */
export const mapWritable = (disks: Disks, change: (chain: Layer[]) => Layer[]): Pick<Disks, 'disk' | 'drives'> => ({
  disk: change(disks.disk),
  drives: disks.drives && drivesOf(disks).map(({ readOnly, layers }) => (readOnly ? layers : change(layers))),
});

export const layersOf = ({ disk, drives = [], memory }: Manifest): Layer[] => [
  ...disk,
  ...drives.flat(),
  ...(memory?.layers ?? []),
  ...(memory?.modules?.layers ?? []),
];

/** Undefined if release 0.1.0 has mixed a sandbox's own variables with them, in a snapshot or a template built on one. */
export function sealedBuildEnvOf({ guest, disk }: Manifest): string | undefined {
  const mayBeMixed = guest.sealedEnv !== undefined && disk.some(({ owner }) => owner !== undefined);
  return guest.sealedBuildEnv ?? (mayBeMixed ? undefined : (guest.sealedEnv ?? ''));
}

/** The manifest with `change` applied to each of its chains. */
export async function mapChains(manifest: Manifest, change: (chain: Layer[]) => Promise<Layer[]>): Promise<Manifest> {
  const { disk, drives, memory } = manifest;
  return {
    ...manifest,
    disk: await change(disk),
    drives: drives && (await Promise.all(drives.map(change))),
    memory: memory && {
      ...memory,
      layers: await change(memory.layers),
      modules: memory.modules && { ...memory.modules, layers: await change(memory.modules.layers) },
    },
  };
}

/** A snapshot, and the host that made it. Until it is durable, only that host can start it. */
export const SnapshotRef = z.object({ id: SnapshotId, host: HostName });
export type SnapshotRef = z.infer<typeof SnapshotRef>;
