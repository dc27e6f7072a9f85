import { AenvError } from '../../domain/errors.ts';
import { type Route, route } from '../route.ts';
import type { Services } from '../services.ts';

const TIMEOUT_MS = 2_000;

export const healthRoutes = ({ client, fleet }: Services): Route[] =>
  route(
    'GET /health',
    { summary: 'Succeeds while Temporal answers and the fleet has a host', open: true },
    async () => {
      if ((await fleet.live()).length === 0) throw new AenvError('unavailable', 'No host has joined the fleet yet.');
      await client.withDeadline(Date.now() + TIMEOUT_MS, () => client.workflowService.getSystemInfo({}));
    },
  );
