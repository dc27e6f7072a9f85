import { z } from 'zod';

const MAX_BYTES = 256 << 10;

/** What a container runtime reads in an image's config, and a sandbox does not. It is kept for exports. */
export const ContainerSettings = z.strictObject({
  entrypoint: z.array(z.string()).optional(),
  cmd: z.array(z.string()).optional(),
  /** Such as `80/tcp` or `6000-6010/udp`. */
  exposedPorts: z.array(z.string()).optional(),
  volumes: z.array(z.string()).optional(),
  labels: z.record(z.string(), z.string()).optional(),
  stopSignal: z.string().optional(),
});
export type ContainerSettings = z.infer<typeof ContainerSettings>;

/** An image's settings are copied into histories and manifests. */
export const isSmallEnough = (settings: object): boolean =>
  new TextEncoder().encode(JSON.stringify(settings)).length <= MAX_BYTES;

const union = (a: string[] | undefined, b: string[] | undefined): string[] | undefined =>
  a && b ? [...new Set([...a, ...b])] : (a ?? b);

/** By a Dockerfile's rules: ports, volumes and labels add up, and the rest replaces. */
export const withChanges = (base: ContainerSettings, changes: ContainerSettings): ContainerSettings => ({
  entrypoint: changes.entrypoint ?? base.entrypoint,
  cmd: changes.cmd ?? base.cmd,
  exposedPorts: union(base.exposedPorts, changes.exposedPorts),
  volumes: union(base.volumes, changes.volumes),
  labels: (base.labels ?? changes.labels) && { ...base.labels, ...changes.labels },
  stopSignal: changes.stopSignal ?? base.stopSignal,
});
