import { createSocket } from 'node:dgram';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import type { IncomingMessage, RequestListener, ServerResponse } from 'node:http';
import { createServer, type Server } from 'node:https';
import { type AddressInfo, isIPv6 } from 'node:net';
import type { Logger } from 'pino';
import { AenvError, hasCode, messageOf } from '../domain/errors.ts';
import { ENVD_PORT } from '../domain/guest.ts';
import { HOST_HEADERS, notRunningBody } from '../domain/host.ts';
import { sendJson, SERVER_OPTIONS } from '../domain/http.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { hostTlsOptions } from '../fleet/channel.ts';
import { createEnvd } from '../host/envd/index.ts';
import type { Supervisor } from '../host/sandboxes/supervisor.ts';
import type { Membership } from './membership.ts';

export interface Listening {
  server: Server;
  url: string;
}

/** This machine's address on the way to `address`. Connecting a UDP socket sends nothing. */
export async function addressTowards(address: string): Promise<string> {
  const { hostname } = new URL(`tcp://${address}`);
  const peer = await lookup(hostname.replace(/^\[|\]$/g, ''), { order: 'ipv4first' });
  const socket = createSocket(peer.family === 6 ? 'udp6' : 'udp4');
  try {
    socket.connect(1, peer.address);
    await once(socket, 'connect');
    return socket.address().address;
  } finally {
    socket.close();
  }
}

/** The host's own server, which only holders of the cluster secret can connect to. */
export async function listen(name: string, secret: ClusterSecret, address: string, port: number): Promise<Listening> {
  const server = createServer({ ...SERVER_OPTIONS, ...hostTlsOptions(secret, name), noDelay: true });
  await once(server.listen({ host: address, port, backlog: 4096 }), 'listening').catch((error: unknown) => {
    const remedy = hasCode(error, 'EADDRINUSE')
      ? 'AENV_WORKER_PORT'
      : 'AENV_WORKER_ADDRESS to an address of this machine';
    throw new AenvError('conflict', `Cannot listen on ${address}:${port} (${messageOf(error)}); set ${remedy}.`);
  });
  const url = `https://${isIPv6(address) ? `[${address}]` : address}:${(server.address() as AddressInfo).port}`;
  return { server, url };
}

export interface HostServerOptions {
  supervisor: Supervisor;
  membership: Pick<Membership, 'holdsLease' | 'require'>;
  questions: RequestListener;
  logger: Logger;
}

/** Serves sandbox traffic and the fleet's questions, for as long as the host holds its lease. */
export function serveHost(server: Server, { supervisor, membership, questions, logger }: HostServerOptions): void {
  const envd = createEnvd({ logger });

  function route(req: IncomingMessage, res: ServerResponse): void {
    const id = req.headers[HOST_HEADERS.sandbox];
    if (typeof id !== 'string') return questions(req, res);
    const sandbox = supervisor.find(id);
    if (!sandbox) return sendJson(res, 502, notRunningBody(id), { [HOST_HEADERS.absent]: '1' });
    // The front door holds the body back until now, so that it can still send it to another host.
    res.writeContinue();
    sandbox.traffic.watch(res);
    if (Number(req.headers[HOST_HEADERS.port]) !== ENVD_PORT) {
      return sendJson(res, 501, { code: 501, message: 'Traffic to the ports of a sandbox is not supported yet.' });
    }
    if (sandbox.unsecured) req.headers['x-access-token'] = sandbox.accessToken;
    envd(req, res, sandbox);
  }

  function serve(req: IncomingMessage, res: ServerResponse): void {
    if (membership.holdsLease) return route(req, res);
    membership
      .require()
      .then(() => route(req, res))
      .catch((error: unknown) => sendJson(res, 503, { code: 503, message: messageOf(error) }));
  }

  server.on('request', serve).on('checkContinue', serve);
}
