import { z } from 'zod';
import { Layer } from '../layer.ts';
import { Size, Vmm } from '../machine.ts';
import { HostName, Id, SnapshotId } from '../names.ts';
import { Format } from '../record.ts';

export const HostRecord = z.object({
  name: HostName,
  url: z.url(),
  vmm: Vmm,
  maxSandboxes: z.int().optional(),
  /** The memory that it may promise to guests. */
  memoryMiB: z.int().optional(),
  /** Present if it serves volumes: the id of their folder, which is the same on every host of a fleet. */
  volumesId: z.string().optional(),
  /** It calls an extension's hooks. */
  hasHooks: z.boolean().optional(),
  /** It takes no sandboxes, and hands its own to other hosts. */
  draining: z.boolean().optional(),
  /** Since then its machines have counted as dead. */
  lostAt: z.iso.datetime().optional(),
});
export type HostRecord = z.infer<typeof HostRecord>;

export const isLargeEnough = (host: HostRecord, { memoryMiB }: Size): boolean =>
  memoryMiB <= (host.memoryMiB ?? Infinity);

/** `revision` orders the copies that go to the database. */
export const StoredHost = HostRecord.extend({ format: Format, revision: z.int() });
export type StoredHost = z.infer<typeof StoredHost>;

/** Says which fleet the store belongs to. */
export const FleetRecord = z.object({
  format: Format,
  /** Derived from the cluster secret, which tells a process that was given another one. */
  secretCheck: z.string(),
  /** Where the sandboxes' workflows are. A process that used another would take them all for ended. */
  namespace: z.object({ id: z.string(), name: z.string() }).optional(),
  /** The id of the volumes' folder. A host that used another would serve a second copy of each volume. */
  volumesId: z.string().optional(),
  /** Only release 0.1.0 adds any. */
  hosts: z.array(HostRecord),
});
export type FleetRecord = z.infer<typeof FleetRecord>;

/** A host's answer about one sandbox that it runs. */
export const HostedSandbox = z.object({ id: Id });
export type HostedSandbox = z.infer<typeof HostedSandbox>;

export const HostLoad = z.object({
  sandboxCount: z.int(),
  maxSandboxes: z.int(),
  /** Of `sandboxCount`, those whose machine is still starting. */
  starting: z.int(),
  cpuCount: z.int(),
  allocatedCpuCount: z.int(),
  /** The share of the CPUs that has been idle lately. */
  idleCpu: z.number(),
  /** The memory that the host may promise to guests, and what it has promised. */
  memoryMiB: z.int(),
  allocatedMemoryMiB: z.int(),
  /** The share of its real memory that is free. */
  freeMemory: z.number(),
  /** The room on its disk before it takes no more sandboxes. Negative once it is past that. */
  spareDiskMiB: z.int().default(0),
});
export type HostLoad = z.infer<typeof HostLoad>;

/** Asks a host whether it would start a machine. `vmm` and `layers` are given once the snapshot is durable. */
export const OfferRequest = z.object({
  resources: Size,
  snapshotId: SnapshotId.optional(),
  vmm: Vmm.optional(),
  layers: z.array(Layer).optional(),
  /** For a sandbox's last host, which may have room reserved for it. One that is `waking` claims the next room. */
  sandbox: z.object({ id: Id, waking: z.boolean().optional() }).optional(),
});
export type OfferRequest = z.infer<typeof OfferRequest>;

/** It reserves nothing: the host may still refuse the start. `unfit` means that a part of the host is not working. */
export const Offer = z.discriminatedUnion('verdict', [
  /** `cached` is the share of the snapshot that needs no download. */
  z.object({ verdict: z.literal('room'), load: HostLoad, cached: z.number() }),
  z.object({ verdict: z.enum(['full', 'unfit', 'too-large', 'incompatible', 'lacks-snapshot']), reason: z.string() }),
]);
export type Offer = z.infer<typeof Offer>;

/** `problem` says why the host can start no machine, however few it has. */
export const HostHealth = z.object({ problem: z.string().optional() });
export type HostHealth = z.infer<typeof HostHealth>;

export const Space = z.object({ totalBytes: z.int(), freeBytes: z.int() });
export type Space = z.infer<typeof Space>;

export const MAX_REPORTED_FAILURES = 100;

/** `at` is in milliseconds since 1970. */
export const FailedUpload = z.object({ snapshotId: SnapshotId, error: z.string(), at: z.int() });
export type FailedUpload = z.infer<typeof FailedUpload>;

export const HostReport = HostHealth.extend({
  load: HostLoad,
  sandboxIds: z.array(Id),
  warmCount: z.int(),
  localSnapshotCount: z.int(),
  /** Present while the host drains. Without `waitingFor` the drain has ended. */
  drain: z.object({ waitingFor: z.string().optional() }).optional(),
  /** Its real memory, and the disk of its home. A worker of an earlier release tells none of these three. */
  memory: Space.optional(),
  disk: Space.optional(),
  failedUploads: z.array(FailedUpload).optional(),
});
export type HostReport = z.infer<typeof HostReport>;

/** Headers between an API server and a host. None reaches a guest. */
export const HOST_HEADERS = {
  sandbox: 'x-aenv-sandbox',
  port: 'x-aenv-port',
  /** In an answer: the host does not run that sandbox, so the API server's route is out of date. */
  absent: 'x-aenv-absent',
} as const;

/** The body of a 502. The SDKs look for the words `was not found`. */
export const notRunningBody = (sandboxId: string): object => ({
  code: 502,
  sandboxId,
  message: 'The sandbox was not found',
});
