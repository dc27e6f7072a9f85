// The RPC contract of a host. `Channel.call` is its client, and `worker/rpc.ts` its server.
import { z } from 'zod';
import { ERROR_KINDS } from '../domain/errors.ts';
import { HostedSandbox, HostHealth, HostReport, Offer, OfferRequest } from '../domain/hosts/host.ts';
import { AwaitedCall, DiffRequest, Done, FileRequest, ReserveRequest, StartRequest } from '../domain/hosts/requests.ts';
import { Origin } from '../domain/manifest.ts';
import { Id, SnapshotId } from '../domain/names.ts';
import { Metric } from '../domain/telemetry.ts';
import { Diff, FilePart, Folder } from '../domain/timeline/changes.ts';
import { Entry } from '../domain/timeline/record.ts';
import { ChangeRequest, CreationRequest, PathRequest, VolumeLimit } from '../domain/volume-requests.ts';
import { VolumeEntry, VolumeId, VolumeUsage } from '../domain/volumes.ts';
import { HostCopy, InventoryPage, InventoryRequest, References } from './gc/schemas.ts';

export interface MethodSpec {
  request: z.ZodType;
  response: z.ZodType;
  /** The call stays open after its response, until either end closes it. */
  staysOpen?: true;
}

const Empty = z.object({});
/** The id is as a user gave it. One that is malformed is just unknown. */
const SandboxRef = z.object({ id: z.string() });

export const HOST_RPC = {
  health: { request: Empty, response: HostHealth },
  report: { request: Empty, response: HostReport },
  /** Has the host read its own record now, as after a change to `draining`. */
  refresh: { request: Empty, response: z.null() },
  /** Gives the sandboxes that the index has as running there. The host then looks for orphans among its other machines. */
  compareMachines: { request: z.object({ ids: z.array(Id) }), response: z.null() },
  offer: { request: OfferRequest, response: Offer },

  // The head start: a restore overlaps the round trips through Temporal, and an API server replies once the host is done.

  /** Responds at once. Unless it refuses, the room and a prepared machine are kept while the call is open. */
  reserve: { request: ReserveRequest, response: z.object({ refusal: z.string().optional() }), staysOpen: true },
  /** Only once the workflow's start is durable, and with the request that the workflow will repeat. Null if it fails. */
  start: { request: StartRequest, response: Done.nullable() },
  /** Reserves as `reserve` does, for a resume. Null unless that very call started the machine. */
  expect: { request: AwaitedCall, response: Done.nullable() },
  /** Waits for the sandbox's next start or stop. Null unless that very call caused it. */
  outcome: { request: AwaitedCall, response: Done.nullable() },
  /** As `outcome`, for a pause with memory. The host saves the machine meanwhile. */
  expectPause: { request: AwaitedCall, response: Done.nullable() },

  // Routing.

  /** Null unless the sandbox runs here. */
  findSandbox: { request: SandboxRef, response: HostedSandbox.nullable() },
  /** The sandbox whose token signed that file URL, if it runs or last paused here. */
  findSigner: { request: z.object({ url: z.string(), method: z.string() }), response: HostedSandbox.nullable() },

  // The record and the timeline.

  /** The entries that the store may not have yet. With `sample`, a running guest is sampled first. */
  pendingRecord: { request: SandboxRef.extend({ sample: z.boolean() }), response: z.array(Entry) },
  latestMetrics: {
    request: z.object({ ids: z.array(z.string()) }),
    response: z.array(SandboxRef.extend({ metric: Metric })),
  },
  diff: { request: DiffRequest, response: Diff },
  readFile: { request: FileRequest, response: FilePart },
  listFolder: { request: FileRequest, response: Folder },
  /** The TCP ports on which a running guest listens. This does not count as its traffic. */
  listeningPorts: { request: SandboxRef, response: z.array(z.int()) },

  /** Null also if this host did not make the snapshot. */
  snapshotOrigin: { request: z.object({ id: SnapshotId }), response: Origin.nullable() },

  // Volumes. Every host that serves them has the same folder.

  createVolume: { request: VolumeLimit, response: z.null() },
  limitVolumes: { request: z.object({ limits: z.array(VolumeLimit) }), response: z.null() },
  removeVolume: { request: z.object({ id: VolumeId }), response: z.null() },
  /** One that has no folder is left out. */
  volumeUsage: { request: z.object({ ids: z.array(VolumeId) }), response: z.array(VolumeUsage) },
  listVolumes: { request: z.object({ after: VolumeId.optional(), limit: z.int() }), response: z.array(VolumeUsage) },
  statInVolume: { request: PathRequest, response: VolumeEntry },
  changeInVolume: { request: ChangeRequest, response: VolumeEntry },
  removeInVolume: { request: PathRequest, response: z.null() },
  listInVolume: { request: PathRequest.extend({ depth: z.int() }), response: z.array(VolumeEntry) },
  makeFolderInVolume: { request: CreationRequest, response: VolumeEntry },
  /** Through `Channel.download`. */
  readInVolume: { request: PathRequest, response: z.null() },
  /** Through `Channel.upload`. */
  writeInVolume: { request: CreationRequest, response: VolumeEntry },

  // Garbage collection.

  pins: { request: Empty, response: References },
  snapshotCopy: { request: z.object({ id: SnapshotId }), response: HostCopy },
  inventory: { request: InventoryRequest, response: InventoryPage },
  /** Responds with how many it deleted. */
  discard: { request: References, response: z.int() },
} as const satisfies Record<string, MethodSpec>;

export type RpcMethod = keyof typeof HOST_RPC;
export type RpcRequest<M extends RpcMethod> = z.infer<(typeof HOST_RPC)[M]['request']>;
export type RpcResponse<M extends RpcMethod> = z.infer<(typeof HOST_RPC)[M]['response']>;

/** A call is a POST of JSON to this path and the method's name. The response is one line of JSON. */
export const RPC_PATH = '/rpc/';
export const MAX_REQUEST_BYTES = 2 ** 20;
/** Holds the request, as JSON in base64, of a call whose body is bytes. */
export const REQUEST_HEADER = 'x-aenv-request';

/** The body with any status but 200. An `AenvError` has a `kind`. */
export const RpcFailure = z.object({ message: z.string(), kind: z.enum(ERROR_KINDS).optional() });
export type RpcFailure = z.infer<typeof RpcFailure>;
