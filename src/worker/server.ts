import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';
import express, { type Express } from 'express';
import type { Logger } from 'pino';
import { z } from 'zod';
import { ENVD_PORT } from '../domain/guest.ts';
import { HOST_HEADERS, type HostedSandbox, notRunningBody } from '../domain/host.ts';
import { sendJson, SERVER_OPTIONS } from '../domain/http.ts';
import { type ClusterSecret, secretsMatch } from '../domain/secrets.ts';
import { createEnvd, signatureMatches } from '../host/envd/index.ts';
import type { RunningSandbox, Supervisor } from '../host/sandboxes/supervisor.ts';

const SignedRequest = z.object({ url: z.string(), method: z.string() });

export interface HostServerOptions {
  supervisor: Supervisor;
  secret: ClusterSecret;
  logger: Logger;
}

function questions(supervisor: Supervisor): Express {
  const answer = (res: ServerResponse, sandbox: RunningSandbox | undefined): void => {
    if (sandbox) sendJson(res, 200, { id: sandbox.id, epoch: sandbox.epoch } satisfies HostedSandbox);
    else res.writeHead(404).end();
  };
  return express()
    .get('/sandboxes/:id', (req, res) => answer(res, supervisor.find(req.params.id)))
    .get('/signer', (req, res) => {
      const { url, method } = SignedRequest.parse(req.query);
      const signer = supervisor.running().find(({ accessToken }) => signatureMatches(url, method, accessToken));
      answer(res, signer);
    });
}

/** The host's own HTTP server, for front doors only: sandbox traffic, and questions about what runs here. */
export function createHostServer({ supervisor, secret, logger }: HostServerOptions): Server {
  const envd = createEnvd({ logger });
  const app = questions(supervisor);
  const { hostToken } = secret;

  function serveTraffic(req: IncomingMessage, res: ServerResponse, id: string): void {
    const sandbox = supervisor.find(id);
    if (!sandbox) return sendJson(res, 502, notRunningBody(id), { [HOST_HEADERS.absent]: '1' });
    if (Number(req.headers[HOST_HEADERS.port]) !== ENVD_PORT) {
      return sendJson(res, 501, { code: 501, message: 'Traffic to the ports of a sandbox is not supported yet.' });
    }
    if (sandbox.unsecured) req.headers['x-access-token'] = sandbox.accessToken;
    envd(req, res, sandbox);
  }

  return createServer(SERVER_OPTIONS, (req, res) => {
    const id = req.headers[HOST_HEADERS.sandbox];
    if (!secretsMatch(String(req.headers[HOST_HEADERS.token]), hostToken)) {
      sendJson(res, 401, { code: 401, message: 'This port is for front doors.' });
    } else if (typeof id === 'string') {
      serveTraffic(req, res, id);
    } else {
      app(req, res);
    }
  });
}
