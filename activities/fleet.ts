import type { Client } from '@temporalio/client';
import pLimit from 'p-limit';
import type { Need, Placed } from '../domain/hosts/placement.ts';
import { HOST_LOST_SIGNAL, SANDBOX_WORKFLOW } from '../domain/names.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import type { DurableSnapshots } from '../fleet/durable-snapshots.ts';
import type { Placement } from '../fleet/placement.ts';
import type { HostRegistry } from '../fleet/registry.ts';
import { signalIfOpen } from '../temporal/open-workflows.ts';
import { activity } from './define.ts';

const UPLOAD_TIMEOUT_MS = 600_000;
const PARALLEL_SIGNALS = 16;

export interface FleetActivities {
  /** A local activity. */
  chooseHost(need: Need): Promise<Placed>;
  awaitHost(need: Need): Promise<Placed>;
  isHostLost(request: { host: string }): Promise<boolean>;
  isHostBack(request: { host: string }): Promise<boolean>;
  isDurable(request: { snapshotId: string }): Promise<boolean>;
  registerHost(request: { host: string }): Promise<void>;
  markHostLost(request: { host: string }): Promise<void>;
  announceLoss(request: { host: string }): Promise<{ sandboxesTold: number }>;
}

export interface FleetActivityOptions {
  client: Client;
  registry: HostRegistry;
  leaseMs: number;
  placement: Placement;
  durable: DurableSnapshots;
}

export const createFleetActivities = ({
  client,
  registry,
  placement,
  durable,
  leaseMs,
}: FleetActivityOptions): FleetActivities => ({
  chooseHost: (need) => placement.choose(need),

  awaitHost: activity((need, { cancellationSignal }) =>
    placement.wait(need, UPLOAD_TIMEOUT_MS, { signal: cancellationSignal }),
  ),

  // Not while the host may still hold its lease.
  isHostLost: activity(async ({ host }) => {
    const known = await registry.confirm(host);
    return !known || (known.lostAt !== undefined && Date.parse(known.lostAt) + leaseMs < Date.now());
  }),

  isHostBack: activity(async ({ host }) => {
    const known = await registry.confirm(host);
    return known !== undefined && known.lostAt === undefined;
  }),

  isDurable: activity(async ({ snapshotId }) => (await durable.manifestOf(snapshotId)) !== undefined),

  registerHost: activity(({ host }) => registry.register(host)),

  markHostLost: activity(({ host }) => registry.markLost(host)),

  announceLoss: activity(async ({ host }) => {
    const query = `WorkflowType = '${SANDBOX_WORKFLOW}' AND ExecutionStatus = 'Running' AND ${SEARCH_ATTRIBUTES.host.name} = '${host}'`;
    // Twice, because a workflow that continues as new changes its place in the list.
    const ids = new Set<string>();
    for (let pass = 0; pass < 2; pass++) {
      for await (const { workflowId } of client.workflow.list({ query })) ids.add(workflowId);
    }
    await pLimit(PARALLEL_SIGNALS).map(ids, (id) =>
      signalIfOpen(client.workflow.getHandle(id), HOST_LOST_SIGNAL, { host }),
    );
    return { sandboxesTold: ids.size };
  }),
});
