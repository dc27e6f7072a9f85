import type { Response } from 'express';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import type { HostRecord, HostReport } from '../../domain/hosts/host.ts';
import { NodeDetail, type NodeState, NodeView } from '../../domain/hosts/nodes.ts';
import { HostName, hostWorkflowId, REMOVE_HOST_SIGNAL } from '../../domain/names.ts';
import { signalIfOpen } from '../../temporal/open-workflows.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { paged, Paging } from './paging.ts';

export const NodesQuery = z.object({
  limit: Paging.shape.limit.unwrap().optional().describe('By default all'),
  nextToken: HostName.optional(),
});

/** In the order of their names. */
export function pageOfHosts(res: Response, all: HostRecord[], query: z.infer<typeof NodesQuery>): HostRecord[] {
  const { limit = Infinity, nextToken = '' } = query;
  const rest = all.filter(({ name }) => name >= nextToken).sort((a, b) => (a.name < b.name ? -1 : 1));
  return paged(res, rest.slice(0, limit), rest[limit]?.name);
}

const RemoveQuery = z.object({
  force: z.stringbool('must be true or false').default(false).describe('Also if it answers and is not empty'),
});

function stateOf({ lostAt, draining }: HostRecord, report: HostReport | undefined): NodeState {
  if (lostAt) return 'lost';
  if (!report) return 'unreachable';
  if (!draining) return 'ready';
  return report.drain && report.drain.waitingFor === undefined ? 'drained' : 'draining';
}

const viewOf = (host: HostRecord, report: HostReport | undefined): NodeView => ({
  id: host.name,
  state: stateOf(host, report),
  url: host.url,
  vmm: `${host.vmm.name} ${host.vmm.version}`,
  problem: report?.problem,
  load: report && {
    sandboxCount: report.load.sandboxCount,
    cpuCount: report.load.cpuCount,
    allocatedCpuCount: report.load.allocatedCpuCount,
    memoryMB: report.load.memoryMiB,
    allocatedMemoryMB: report.load.allocatedMemoryMiB,
    warmCount: report.warmCount,
    localSnapshotCount: report.localSnapshotCount,
    memory: report.memory,
    disk: report.disk,
  },
});

const nodeNotFound = (name: string): AenvError =>
  new AenvError('not-found', `Node ${name.slice(0, 64)} was not found; \`aenv node ls\` lists the nodes.`);

/** The routes that show, drain and remove hosts. */
export function nodeRoutes({ client, fleet, registry }: Services): Route[] {
  const reportOf = async (host: HostRecord): Promise<HostReport | undefined> =>
    host.lostAt ? undefined : fleet.tryCall(host, 'report', {});

  async function detailOf(host: HostRecord): Promise<NodeDetail> {
    const report = await reportOf(host);
    return { ...viewOf(host, report), sandboxIDs: report?.sandboxIds ?? [], waitingFor: report?.drain?.waitingFor };
  }

  async function setDraining(id: string, draining: boolean): Promise<NodeDetail> {
    const host = HostName.safeParse(id).success ? await registry.setDraining(id, draining) : undefined;
    if (!host) throw nodeNotFound(id);
    // If this does not arrive, the host sees the record within seconds.
    if (!host.lostAt) await fleet.tryCall(host, 'refresh', {});
    return detailOf(host);
  }

  return [
    route(
      'GET /nodes',
      { summary: 'List the hosts', admin: 'fleet', query: NodesQuery, answer: z.array(NodeView), paged: true },
      async ({ query, res }) => {
        const hosts = pageOfHosts(res, await fleet.read(), query);
        return Promise.all(hosts.map(async (host) => viewOf(host, await reportOf(host))));
      },
    ),

    route(
      'GET /nodes/{id}',
      { summary: 'Describe a host', admin: 'fleet', answer: NodeDetail },
      async ({ params: { id } }) => {
        const host = (await fleet.read()).find(({ name }) => name === id);
        if (!host) throw nodeNotFound(id);
        return detailOf(host);
      },
    ),

    route(
      'DELETE /nodes/{id}',
      {
        summary: 'Declare a host lost, without waiting for its silence to last',
        admin: 'fleet',
        query: RemoveQuery,
        status: 202,
        answer: NodeDetail,
      },
      async ({ params: { id }, query: { force } }) => {
        const host = (await fleet.read()).find(({ name }) => name === id);
        if (!host) throw nodeNotFound(id);
        const report = force ? undefined : await reportOf(host);
        if (report && report.load.sandboxCount + report.localSnapshotCount > 0) {
          const remedy = 'drain it, or with force end its machines and lose what is not durable';
          throw new AenvError('conflict', `Node ${id} answers, and has machines or snapshots of its own; ${remedy}.`);
        }
        // If it is alive after all, it stops its machines and joins again, and must then take no more.
        const draining = (await registry.setDraining(id, true)) ?? host;
        await signalIfOpen(client.workflow.getHandle(hostWorkflowId(id)), REMOVE_HOST_SIGNAL);
        return { ...viewOf(draining, undefined), sandboxIDs: [] };
      },
    ),

    route(
      'POST /nodes/{id}/drain',
      { summary: "Begin to move a host's sandboxes to other hosts", admin: 'fleet', status: 202, answer: NodeDetail },
      ({ params }) => setDraining(params.id, true),
    ),

    route(
      'DELETE /nodes/{id}/drain',
      { summary: 'Let a host take sandboxes again', admin: 'fleet', answer: NodeDetail },
      ({ params }) => setDraining(params.id, false),
    ),
  ].flat();
}
