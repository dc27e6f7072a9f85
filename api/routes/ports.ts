import { domainOf } from '../../config/domain-names.ts';
import { AenvError } from '../../domain/errors.ts';
import { isPrivate, OpenPorts } from '../../domain/network.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

export const portRoutes = ({ fleet, sandboxes, settings }: Services): Route[] =>
  route(
    'GET /sandboxes/{id}/ports',
    { summary: 'List the TCP ports on which a sandbox listens, without waking it', answer: OpenPorts },
    async ({ params: { id } }) => {
      const { facts, status } = await sandboxes.get(id);
      const host = status.state === 'running' ? await fleet.find(status.host) : undefined;
      if (!host) throw new AenvError('conflict', `Sandbox ${id} has no machine now, and so no open port.`);
      const ports = await fleet.channel.call(host, 'listeningPorts', { id });
      return {
        public: !isPrivate(facts.ingress),
        ports: ports.map((port) => ({ port, host: `${port}-${id}.${domainOf(settings)}` })),
      };
    },
  );
