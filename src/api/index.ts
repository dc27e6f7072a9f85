import { once } from 'node:events';
import { createServer } from 'node:http';
import { isIPv6 } from 'node:net';
import { AenvError, hasCode } from '../domain/errors.ts';
import { SERVER_OPTIONS } from '../domain/http.ts';
import type { Relayed } from '../domain/relay.ts';
import { createApp } from './app.ts';
import { AutoResume } from './auto-resume.ts';
import { sendError } from './errors.ts';
import { SandboxProxy } from './proxy.ts';
import { createServices, type ServiceOptions } from './services.ts';
import { targetOf } from './target.ts';
import { acceptUpgrades } from './upgrades.ts';

export interface FrontDoorOptions extends ServiceOptions {
  apiKey: string;
}

export interface FrontDoor {
  url: string;
  /** Until this is called, and again after `refuse`, every request gets a 503. */
  admit(): Promise<void>;
  refuse(reason: string): void;
  close(): void;
}

export async function startFrontDoor(options: FrontDoorOptions): Promise<FrontDoor> {
  const { settings, apiKey, logger } = options;
  const { bind, port } = settings;
  const services = createServices(options);
  const { fleet, locator } = services;
  const app = createApp(services, apiKey);
  const autoResume = new AutoResume(services.sandboxes, options.secret);
  const proxy = new SandboxProxy({ locator, channel: fleet.channel, autoResume, apiKey });
  let refusal: string | undefined = 'The server is starting; try again shortly.';

  const serve = (relayed: Relayed): void => {
    const { req, res } = relayed;
    if (refusal !== undefined) return sendError(res, new AenvError('unavailable', refusal), logger);
    // Sandbox traffic comes before Express, whose body parser and key check are not for it.
    const target = targetOf(req);
    if (target) proxy.handle(relayed, target).catch((error: unknown) => sendError(res, error, logger));
    else app(req, res);
  };
  const server = createServer(SERVER_OPTIONS, (req, res) => serve({ req, res }));
  const cutTunnels = acceptUpgrades(server, serve);
  await once(server.listen({ port, host: bind, backlog: 4096 }), 'listening').catch((error: unknown) => {
    if (hasCode(error, 'EADDRNOTAVAIL')) throw new AenvError('invalid', `AENV_BIND: ${bind} is not this machine's.`);
    if (!hasCode(error, 'EADDRINUSE')) throw error;
    throw new AenvError('conflict', `Port ${port} is in use; stop what listens there, or set AENV_PORT.`);
  });

  return {
    url: `http://${isIPv6(bind) ? `[${bind}]` : bind}:${port}`,
    async admit() {
      await fleet.read();
      refusal = undefined;
    },
    refuse: (reason) => void (refusal = reason),
    close() {
      server.close().closeAllConnections();
      cutTunnels();
      fleet.channel.close();
    },
  };
}
