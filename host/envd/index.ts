// E2B's in-sandbox protocol, served on the host over the guest agent.
import './base64.ts';
import { addAbortListener, setMaxListeners } from 'node:events';
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Logger } from 'pino';
import { STEP_INTERRUPTED } from '../../domain/timeline/steps.ts';
import { answerOpenRequest } from '../../fleet/relay/access.ts';
import { parseUrl } from '../../fleet/relay/signed-url.ts';
import { sendJson } from '../../util/http.ts';
import { isAgentError } from '../agent/errors.ts';
import { authenticate, queryUser } from './auth.ts';
import { download } from './download.ts';
import { Path } from './entries.ts';
import { EnvdError, STOPPED, toEnvdError } from './errors.ts';
import { bodyOf, type EnvdSandbox, type Exchange, parse, type Route, write } from './exchange.ts';
import { filesystemRoutes } from './filesystem-service.ts';
import { processRoutes } from './process-service.ts';
import { asStep } from './steps.ts';
import { compose, upload } from './upload.ts';

export type { EnvdSandbox };

export type Envd = (req: IncomingMessage, res: ServerResponse, sandbox: EnvdSandbox) => void;

const FINISHED = new EnvdError('canceled', 'The request is over.');

const plain = (serve: (exchange: Exchange) => Promise<void> | void): Route => ({
  async serve(exchange) {
    authenticate(exchange);
    await serve(exchange);
  },
  fail({ res }, { status, message }) {
    // A download that fails halfway must not look complete.
    if (res.headersSent) res.destroy();
    else sendJson(res, status, { code: status, message });
  },
});

async function metrics({ res, sandbox, signal }: Exchange): Promise<void> {
  const sample = await sandbox.agent.metrics(signal);
  sendJson(res, 200, {
    ts: Math.floor(Date.now() / 1000),
    cpu_count: sample.cpuCount,
    cpu_used_pct: sample.cpuUsedPct,
    mem_total: sample.memTotal,
    mem_used: sample.memUsed,
    mem_cache: sample.memCache,
    disk_used: sample.diskUsed,
    disk_total: sample.diskTotal,
  });
}

function variables({ res, sandbox }: Exchange): void {
  sendJson(res, 200, sandbox.env);
}

/** Not E2B's: a tar out of a path or into a folder, which keeps modes and links in an image that has no `tar`. */
async function archive(exchange: Exchange): Promise<void> {
  const { req, res, url, sandbox, signal } = exchange;
  const at = { path: parse(Path.min(1), url.searchParams.get('path')), user: queryUser(exchange), signal };
  res.setHeader('Content-Type', 'application/x-tar');
  if (req.method === 'POST') {
    const extract = (): Promise<void> => sandbox.agent.extractTar({ ...at, owner: at.user, tar: bodyOf(exchange) });
    await asStep(sandbox, { kind: 'write', paths: [at.path], user: at.user }, extract);
  } else {
    for await (const bytes of await sandbox.agent.createTar(at)) await write(exchange, bytes as Buffer);
  }
  res.end();
}

const ROUTES = new Map<string, Route>([
  ['GET /files', plain(download)],
  ['POST /files', plain(upload)],
  ['POST /files/compose', plain(compose)],
  ['GET /files/archive', plain(archive)],
  ['POST /files/archive', plain(archive)],
  ['GET /metrics', plain(metrics)],
  ['GET /envs', plain(variables)],
  ...processRoutes,
  ...filesystemRoutes,
]);

// Not a 404, which clients read as a missing file.
const UNKNOWN = plain(({ req, url }) => {
  throw new EnvdError('unimplemented', `This server does not support ${req.method ?? ''} ${url.pathname}.`);
});

async function serve(route: Route, exchange: Exchange): Promise<void> {
  const { req, res, signal, explain } = exchange;
  try {
    await route.serve(exchange);
  } catch (error) {
    if (signal.aborted) return;
    const failure = explain(error);
    if (!res.writableEnded) route.fail(exchange, failure);
  } finally {
    // Some clients read the answer only once they have sent everything.
    req.unpipe().resume();
  }
}

/** The server that calls this must have no request timeout, and must not have read the body. */
export function createEnvd({ logger }: { logger: Logger }): Envd {
  return (req, res, sandbox) => {
    const url = parseUrl(req.url ?? '/') ?? new URL('http://sandbox/');
    if (sandbox.gone.aborted || res.destroyed) {
      res.destroy();
      return;
    }
    if (answerOpenRequest(req, res)) return;

    const over = new AbortController();
    const route = ROUTES.get(`${req.method ?? ''} ${url.pathname}`) ?? UNKNOWN;
    function explain(error: unknown): EnvdError {
      if (sandbox.checkpoints && isAgentError(error, 'disconnected'))
        return new EnvdError('internal', STEP_INTERRUPTED);
      const known = toEnvdError(error);
      if (!known && !over.signal.aborted) {
        logger.error({ err: error, sandboxId: sandbox.id, path: url.pathname }, 'a sandbox request failed');
      }
      return known ?? new EnvdError('internal', 'The server failed; see its log.');
    }

    setMaxListeners(0, sandbox.gone);
    // However the answer ends, the SDKs ask /health, and report that.
    const onGone = addAbortListener(sandbox.gone, () => {
      // The agent counts this output as received, and a broken connection would drop what is still on its way.
      if (route.relaysOutput && sandbox.agent.processes.outputHeld) return over.abort(STOPPED);
      if (!res.writableEnded) res.destroy();
      over.abort(FINISHED);
    });
    res.once('close', () => {
      onGone[Symbol.dispose]();
      over.abort(FINISHED);
    });
    serve(route, { req, res, url, sandbox, signal: over.signal, explain }).catch((error: unknown) => {
      logger.error({ err: error, sandboxId: sandbox.id }, 'could not answer a sandbox request');
      res.destroy();
    });
  };
}
