import { totalmem } from 'node:os';
import { AenvError } from '../domain/errors.ts';
import type { HostedSandbox, HostHealth, HostReport } from '../domain/hosts/host.ts';
import type { Done } from '../domain/hosts/requests.ts';
import { sandboxWorkflowId } from '../domain/names.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { signatureMatches } from '../fleet/relay/signed-url.ts';
import type { Host } from '../host/index.ts';
import { listeningPorts } from '../host/ports/listening.ts';
import type { Outcome } from '../host/sandboxes/supervisor.ts';
import { diskSpace } from '../store/disk-space.ts';
import { messageOf } from '../util/errors.ts';
import type { Drain } from './drain.ts';
import type { FailedUploads } from './failed-uploads.ts';
import type { Membership } from './membership.ts';
import { makeOffer } from './offers.ts';
import type { OrphanReclaimer } from './orphans.ts';
import type { RpcHandlers } from './rpc.ts';
import type { Sampler } from './sampler.ts';
import { volumeHandlers } from './volume-handlers.ts';

export interface RpcHandlerOptions {
  host: Host;
  membership: Pick<Membership, 'refresh'>;
  drain: Drain;
  orphans: Pick<OrphanReclaimer, 'compare'>;
  sampler: Sampler;
  secret: ClusterSecret;
  failedUploads: FailedUploads;
  home: string;
}

const hosted = (sandbox: HostedSandbox | undefined): HostedSandbox | null => (sandbox ? { id: sandbox.id } : null);

function done(outcome: Outcome | undefined): Done | null {
  const { intent, at, snapshotId, unresponsive } = outcome ?? {};
  return intent && at && snapshotId ? { intent, at, snapshotId, unresponsive } : null;
}

/** What a host does for each method of `fleet/rpc.ts`. */
export function rpcHandlers(options: RpcHandlerOptions): RpcHandlers {
  const { host, membership, drain, orphans, sampler, secret, failedUploads, home } = options;
  const { admission, supervisor, snapshots, inventory, recorder, inspector } = host;

  function health(): HostHealth {
    const isDiskFull = admission.load().spareDiskMiB < 0;
    return {
      problem:
        admission.problem ?? (isDiskFull ? "The host's disk is full: kill sandboxes, or free space." : undefined),
    };
  }

  async function report(): Promise<HostReport> {
    const local = await snapshots.notDurable();
    const localSnapshotCount = local.length;
    const { totalBytes, freeBytes } = diskSpace(home);
    const sandboxIds = supervisor.running().map(({ id }) => id);
    return {
      ...health(),
      load: admission.load(),
      sandboxIds,
      warmCount: host.pool.warmCount,
      localSnapshotCount,
      drain: drain.progress(localSnapshotCount),
      memory: { totalBytes: totalmem(), freeBytes: process.availableMemory() },
      disk: { totalBytes, freeBytes },
      failedUploads: failedUploads.among(local),
    };
  }

  return {
    health,
    report,
    refresh: () => membership.refresh().then(() => null),
    compareMachines({ ids }) {
      void orphans.compare(ids);
      return null;
    },
    offer: (request) => makeOffer(host, request),

    reserve(request, call) {
      try {
        call.keepOpen(supervisor.reserve(request, call.whileOpen()));
        return {};
      } catch (error) {
        return { refusal: messageOf(error) };
      }
    },
    start: (request) =>
      supervisor.start(sandboxWorkflowId(request.id), request).then(
        (at) => done({ ...request, at }),
        () => null,
      ),
    expect: async (request, call) => done(await supervisor.expect(request, call.whileOpen())),
    outcome: async (request, call) => done(await supervisor.outcomeOf(request, call.whileOpen())),
    expectPause: async (request, call) => done(await supervisor.expectPause(request, call.whileOpen())),

    findSandbox: ({ id }) => hosted(supervisor.find(id)),
    findSigner({ url, method }) {
      const known = supervisor.entries().filter(({ machine, pausedAs, suspended }) => machine ?? pausedAs ?? suspended);
      return hosted(known.find(({ id }) => signatureMatches(url, method, secret.accessToken(id))));
    },

    async pendingRecord({ id, sample }) {
      if (sample) await sampler.refresh(id);
      return recorder.pending(id);
    },
    async latestMetrics({ ids }) {
      const latest = ids.map(async (id) => {
        const metric = await sampler.refresh(id);
        return metric ? [{ id, metric }] : [];
      });
      return (await Promise.all(latest)).flat();
    },
    diff: (request, call) => inspector.diff(request, call.whileOpen()),
    readFile: (request, call) => inspector.read(request, call.whileOpen()),
    listFolder: (request, call) => inspector.list(request, call.whileOpen()),
    listeningPorts({ id }) {
      const sandbox = supervisor.find(id);
      if (!sandbox) throw new AenvError('unavailable', `Sandbox ${id} has just stopped or moved; try again.`);
      return listeningPorts(sandbox).catch((cause: unknown) => {
        throw new AenvError('unavailable', `Sandbox ${id} did not tell its ports: ${messageOf(cause)}`, { cause });
      });
    },

    snapshotOrigin: async ({ id }) => (await snapshots.find(id))?.guest.origin ?? null,

    ...volumeHandlers(host),

    pins: () => inventory.pins(),
    snapshotCopy: ({ id }) => snapshots.copyOf(id),
    inventory: (request) => inventory.page(request),
    discard: (garbage) => inventory.discard(garbage),
  };
}
