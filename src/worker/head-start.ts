import { Router } from 'express';
import { type Started, ExpectRequest, StartRequest } from '../domain/host-requests.ts';
import { sandboxWorkflowId } from '../domain/names.ts';
import type { RecentChanges } from '../fleet/recent-changes.ts';
import type { Host } from '../host/host.ts';

/** What lets a machine's restore overlap the round trips through Temporal, and a front door answer once it runs. */
export function headStartRoutes({ supervisor }: Host, recent: RecentChanges): Router {
  const witness = ({ id, revision = 0 }: StartRequest): Started => {
    recent.add({ id, revision });
    return { revision };
  };

  return (
    Router()
      // The machine is kept for as long as this request is open. The answer is null unless that very call started it.
      .post('/expect', async (req, res) => {
        const gone = new AbortController();
        res.once('close', () => gone.abort());
        const request = await supervisor.expect(ExpectRequest.parse(req.body), gone.signal);
        res.json(request ? witness(request) : null);
      })
      // Only once the workflow's start is durable, and with the request that the workflow will repeat.
      .post('/start', async (req, res) => {
        const request = StartRequest.parse(req.body);
        const started = supervisor.start(sandboxWorkflowId(request.id), request);
        res.json(
          await started.then(
            () => witness(request),
            () => null,
          ),
        );
      })
  );
}
