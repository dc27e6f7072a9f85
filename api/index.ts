import { isIPv6 } from 'node:net';
import { AenvError } from '../domain/errors.ts';
import { SAMPLE_SECONDS } from '../domain/telemetry.ts';
import { ORPHAN_INTERVAL_MS, searchForOrphans } from '../fleet/orphans.ts';
import type { Relayed } from '../fleet/relay/index.ts';
import { sampleFleet } from '../fleet/sampler.ts';
import type { TemporalEndpoint } from '../temporal/connection.ts';
import type { TemporalWorkers } from '../temporal/workers.ts';
import { repeat } from '../util/timers.ts';
import { CONSOLE_PATH } from './console/index.ts';
import { createApp } from './http/app.ts';
import { explainUnreadable, limitConnections } from './http/connections.ts';
import { sendError } from './http/errors.ts';
import { createListener, listenAt } from './http/listener.ts';
import { addDatabaseMetrics, addFleetMetrics, countTraffic } from './http/metrics.ts';
import { acceptUpgrades } from './http/upgrades.ts';
import { SandboxProxy } from './proxy/index.ts';
import { targetOf } from './proxy/target.ts';
import { RENEW_MS } from './sandboxes/quotas.ts';
import { createServices, type ServiceOptions } from './services.ts';
import { measureVolumes, METER_INTERVAL_MS } from './volumes/meter.ts';
import { DISPATCH_INTERVAL_MS, dispatchEvents } from './webhooks/dispatcher.ts';
import { startWorkflowWorker } from './workflow-worker.ts';

export interface ApiServer {
  url: string;
  consoleUrl: string;
  listen(): Promise<void>;
  /** Starts the Temporal worker that runs the workflows. The caller stops it, before Temporal and the database go. */
  runWorkflows(endpoint: TemporalEndpoint): Promise<TemporalWorkers>;
  /** Until this is called, and again after `refuse`, every request gets a 503. */
  admit(): Promise<void>;
  refuse(reason: string): void;
  close(): void;
}

export function createApiServer(options: ServiceOptions): ApiServer {
  const { settings, tls, logger } = options;
  const { bind, port } = settings;
  const services = createServices(options);
  const { fleet, indexer, keyring, locator } = services;
  const app = createApp(services);
  addFleetMetrics(services);
  addDatabaseMetrics(services);
  const count = countTraffic(options.metrics);
  const proxy = new SandboxProxy({ locator, channel: fleet.channel, keyring, secret: options.secret });
  let refusal: string | undefined = 'The server is starting; try again shortly.';

  const serve = (relayed: Relayed): void => {
    const { req, res } = relayed;
    const crowded = refusalOf(req.socket);
    if (crowded) return sendError(res.setHeader('connection', 'close'), crowded, logger);
    if (refusal !== undefined) return sendError(res, new AenvError('unavailable', refusal), logger);
    // Sandbox traffic comes before Express, whose body parser and key check are not for it.
    const target = targetOf(req);
    if (!target) return void app(req, res);
    count(res);
    proxy
      .handle(relayed, target)
      .catch((error: unknown) => sendError(res, error, logger.child({ sandbox: target.id?.slice(0, 64) })));
  };
  const server = createListener(tls, (req, res) => serve({ req, res })).on('clientError', explainUnreadable);
  const refusalOf = limitConnections(server, settings.maxConnections, tls.identity !== undefined);
  const cutTunnels = acceptUpgrades(server, serve);
  const stopRefreshing = fleet.keepFresh();
  const closed = new AbortController();
  const keepDoing = (what: string, restMs: number, round: () => Promise<unknown>): void =>
    void repeat(restMs, closed.signal, () =>
      round().catch((err: unknown) => logger.debug({ err }, `could not ${what}`)),
    );

  const urlAt = (address: string): string =>
    `${tls.identity ? 'https' : 'http'}://${isIPv6(address) ? `[${address}]` : address}:${port}`;

  return {
    url: urlAt(bind),
    // Browsers refuse the addresses that stand for all.
    consoleUrl: urlAt(['0.0.0.0', '::'].includes(bind) ? '127.0.0.1' : bind) + CONSOLE_PATH,
    listen: () => listenAt(server, settings),
    runWorkflows: (endpoint) => startWorkflowWorker(services, endpoint),
    async admit() {
      await Promise.all([fleet.read(), keyring.start(), indexer.build()]);
      indexer.watch();
      keepDoing('search for orphans', ORPHAN_INTERVAL_MS, () => searchForOrphans(services));
      keepDoing('dispatch events, or complete the audit log', DISPATCH_INTERVAL_MS, () =>
        Promise.all([dispatchEvents(services), services.audit.flush()]),
      );
      keepDoing('record the load', SAMPLE_SECONDS * 1000, () => services.load.sample());
      keepDoing('sample the fleet', SAMPLE_SECONDS * 1000, () => sampleFleet(services));
      keepDoing('renew the reservations', RENEW_MS, () => services.quotas.tend());
      keepDoing('measure the volumes', METER_INTERVAL_MS, () => measureVolumes(services));
      refusal = undefined;
    },
    refuse: (reason) => void (refusal = reason),
    close() {
      server.close().closeAllConnections();
      cutTunnels();
      keyring.stop();
      stopRefreshing();
      indexer.stop();
      closed.abort();
      fleet.channel.close();
    },
  };
}
