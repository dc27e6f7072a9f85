import { type RequestHandler, Router } from 'express';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import type { NodeDetail, NodeState, NodeView } from '../../domain/fleet-api.ts';
import { type HostRecord, HostReport } from '../../domain/host.ts';
import { updateHost } from '../../store/hosts.ts';
import type { Services } from '../services.ts';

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
  load: report && {
    sandboxCount: report.load.sandboxCount,
    cpuCount: report.load.cpuCount,
    allocatedCpuCount: report.load.allocatedCpuCount,
    memoryMB: report.load.memoryMiB,
    allocatedMemoryMB: report.load.allocatedMemoryMiB,
    warmCount: report.warmCount,
    localSnapshotCount: report.localSnapshotCount,
  },
});

const nodeNotFound = (name: string): AenvError =>
  new AenvError('not-found', `Node ${name.slice(0, 64)} was not found; \`aenv node ls\` lists the nodes.`);

/** The routes that show and drain hosts. */
export function nodeRoutes({ fleet, store }: Services): Router {
  const reportOf = async (host: HostRecord): Promise<HostReport | undefined> =>
    host.lostAt ? undefined : fleet.tryAsk(host, '/report', HostReport);

  async function detailOf(host: HostRecord): Promise<NodeDetail> {
    const report = await reportOf(host);
    return { ...viewOf(host, report), sandboxIDs: report?.sandboxIds ?? [], waitingFor: report?.drain?.waitingFor };
  }

  const setDraining =
    (draining: boolean): RequestHandler<{ id: string }> =>
    async ({ params: { id } }, res) => {
      const host = await updateHost(store, id, (known) => known && { ...known, draining: draining || undefined });
      if (!host) throw nodeNotFound(id);
      // If this does not arrive, the host sees the record within seconds.
      if (!host.lostAt) await fleet.tryAsk(host, '/refresh', z.null(), {});
      res.status(draining ? 202 : 200).json(await detailOf(host));
    };

  return Router()
    .get('/nodes', async (_req, res) => {
      const hosts = (await fleet.read()).toSorted((a, b) => a.name.localeCompare(b.name));
      res.json(await Promise.all(hosts.map(async (host) => viewOf(host, await reportOf(host)))));
    })
    .get('/nodes/:id', async (req, res) => {
      const host = (await fleet.read()).find(({ name }) => name === req.params.id);
      if (!host) throw nodeNotFound(req.params.id);
      res.json(await detailOf(host));
    })
    .post('/nodes/:id/drain', setDraining(true))
    .delete('/nodes/:id/drain', setDraining(false));
}
