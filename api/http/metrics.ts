import type { ServerResponse } from 'node:http';
import type { RequestHandler } from 'express';
import { Counter, Gauge, Histogram, type Registry } from 'prom-client';
import { z } from 'zod';
import { isId, SANDBOX_WORKFLOW } from '../../domain/names.ts';
import type { SandboxState } from '../../domain/sandbox.ts';
import { SEARCH_ATTRIBUTES } from '../../domain/search-attributes.ts';
import { within } from '../../temporal/deadline.ts';
import { LATENCY_BUCKETS } from '../../util/timed.ts';
import type { Caller } from '../../domain/teams.ts';
import type { Services } from '../services.ts';

const COUNT_TIMEOUT_MS = 5_000;
const SETTLED_STATES: SandboxState[] = ['running', 'suspended', 'paused'];
/** What nginx logs for a client that left before its answer. */
const CLIENT_LEFT = 499;

const Matched = z.object({ path: z.string() });
const Created = z.object({ sandboxID: z.string() });

/** Measures and logs each call of the API. A line has the route's pattern and no URL, whose query may be signed. */
export function observeCalls({ metrics, logger }: Pick<Services, 'metrics' | 'logger'>): RequestHandler {
  const durations = new Histogram({
    name: 'aenv_api_duration_seconds',
    help: 'How long the API took to answer',
    labelNames: ['operation', 'status'],
    buckets: LATENCY_BUCKETS,
    registers: [metrics],
  });
  return (req, res, next) => {
    const end = durations.startTimer();
    let sandbox = /^(?:\/v\d)?\/sandboxes\/([^/]+)/.exec(req.path)?.[1];
    if (sandbox === undefined && req.method === 'POST') {
      const json = res.json.bind(res);
      res.json = (body: unknown) => {
        sandbox = Created.safeParse(body).data?.sandboxID;
        return json(body);
      };
    }
    res.once('close', () => {
      const route = Matched.safeParse(req.route).data?.path.replace(/:(\w+)/g, '{$1}');
      const operation = route ? `${req.method} ${route}` : 'none';
      const status = res.writableEnded ? res.statusCode : CLIENT_LEFT;
      const ms = Math.round(end({ operation, status }) * 1000);
      const key = (res.locals.caller as Caller | undefined)?.key;
      const line = { sandbox: sandbox && isId(sandbox) ? sandbox : undefined, operation, status, ms, key };
      logger[req.method === 'GET' || !route ? 'debug' : 'info'](line, 'answered a call');
    });
    next();
  };
}

/** Makes what counts a request to a sandbox once it has ended. */
export function countTraffic(metrics: Registry): (res: ServerResponse) => void {
  const requests = new Counter({
    name: 'aenv_sandbox_requests_total',
    help: "Requests to sandboxes' commands, files and ports. Tunnels and what got no answer have the status `none`",
    labelNames: ['status'],
    registers: [metrics],
  });
  return (res) =>
    void res.once('close', () =>
      requests.inc({ status: res.headersSent ? `${Math.floor(res.statusCode / 100)}xx` : 'none' }),
    );
}

/** What is true of the whole fleet, and so the same on every API server. A source that is down leaves a gap. */
export function addFleetMetrics({ metrics, client, fleet, index }: Services): void {
  const registers = [metrics];
  // The index has a sandbox only once it has started.
  const starting = `WorkflowType = '${SANDBOX_WORKFLOW}' AND ExecutionStatus = 'Running' AND ${SEARCH_ATTRIBUTES.state.name} = 'starting'`;

  new Gauge({
    name: 'aenv_sandboxes',
    help: "The fleet's sandboxes",
    labelNames: ['state'],
    registers,
    async collect() {
      const [counts, starts] = await Promise.all([
        index.counts().catch(() => undefined),
        within(client, COUNT_TIMEOUT_MS, () => client.workflow.count(starting)).catch(() => undefined),
      ]);
      this.reset();
      if (starts) this.set({ state: 'starting' }, starts.count);
      if (counts) for (const state of SETTLED_STATES) this.set({ state }, counts.get(state) ?? 0);
    },
  });

  new Gauge({
    name: 'aenv_hosts',
    help: "The fleet's hosts that are not lost",
    labelNames: ['state'],
    registers,
    async collect() {
      const hosts = await fleet.live().catch(() => undefined);
      this.reset();
      if (!hosts) return;
      const states = hosts.map(({ name, draining }) =>
        fleet.isSilent(name) ? 'unreachable' : draining ? 'draining' : 'ready',
      );
      for (const state of ['ready', 'draining', 'unreachable'])
        this.set({ state }, states.filter((other) => other === state).length);
    },
  });
}

export function addDatabaseMetrics({ metrics, database }: Services): void {
  const registers = [metrics];
  new Gauge({
    name: 'aenv_database_up',
    help: 'Whether the database answers this API server',
    registers,
    async collect() {
      this.set(
        await database.ping().then(
          () => 1,
          () => 0,
        ),
      );
    },
  });

  const queries = new Histogram({
    name: 'aenv_database_duration_seconds',
    help: 'How long calls to the database took, with their wait for a connection',
    labelNames: ['outcome'],
    buckets: LATENCY_BUCKETS,
    registers,
  });
  database.on('call', (seconds, outcome) => queries.observe({ outcome }, seconds));
}
