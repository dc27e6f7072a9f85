import { addAbortListener } from 'node:events';
import { request } from 'node:http';
import type { Duplex } from 'node:stream';
import { connect as connectTls } from 'node:tls';
import { ACCESS_TOKEN_HEADER, type Ingress, maskedHost, TRAFFIC_TOKEN_HEADER } from '../../domain/network.ts';
import { secretsMatch } from '../../domain/secrets.ts';
import {
  type Headers,
  relayAnswer,
  type Relayed,
  relayUpgrade,
  requestHeaders,
  tieToClient,
} from '../../fleet/relay/index.ts';
import { messageOf } from '../../util/errors.ts';
import { sendJson } from '../../util/http.ts';
import { isAgentError } from '../agent/errors.ts';
import type { EnvdSandbox } from '../envd/index.ts';
import type { Recorded } from '../envd/steps.ts';
import { CodeStep } from './code-step.ts';
import { interpreterHeaders, VARIABLES_HEADER } from './interpreter.ts';

export interface PortSandbox extends Pick<EnvdSandbox, 'id' | 'agent' | 'accessToken' | 'env'>, Recorded {
  ingress?: Ingress;
}

/** E2B's words. */
const NOT_OPEN = 'The sandbox is running but port is not open';

function headersForGuest(relayed: Relayed, { accessToken, ingress }: PortSandbox, port: number): Headers {
  const mask = ingress?.maskRequestHost;
  const replaced = mask === undefined ? [] : ['host', 'x-forwarded-host'];
  const headers = requestHeaders(relayed, (name, value) => {
    // With another value, that header is the application's own.
    if (name === ACCESS_TOKEN_HEADER) return secretsMatch(value, accessToken);
    return name === TRAFFIC_TOKEN_HEADER || name === VARIABLES_HEADER || replaced.includes(name);
  });
  if (mask === undefined) return headers;
  return { Host: maskedHost(mask, port), ...headers, 'X-Forwarded-Host': relayed.req.headers.host ?? '' };
}

async function connectTo({ agent, ingress }: PortSandbox, port: number, signal: AbortSignal): Promise<Duplex> {
  const socket = await agent.connectPort(port, signal);
  if (!ingress?.httpsPorts?.includes(port)) return socket;
  // The agent's connection already decides which guest answers, so a certificate has nothing to prove.
  return connectTls({ socket, rejectUnauthorized: false });
}

/** Passes one request that has been let in to a port of the guest, on a connection of its own and with no deadline. */
export async function servePort(relayed: Relayed, sandbox: PortSandbox, port: number): Promise<void> {
  const { req, res, socket } = relayed;
  const refuse = (code: number, message: string): void => {
    if (res.headersSent || res.destroyed) res.destroy();
    else sendJson(res, code, { code, sandboxId: sandbox.id, port, message });
  };

  const over = new AbortController();
  const onGone = addAbortListener(sandbox.gone, () => {
    if (!res.writableEnded) res.destroy();
  });
  const end = (): void => over.abort();
  res.once('close', () => onGone[Symbol.dispose]()).once('close', end);

  let connection: Duplex;
  try {
    connection = await connectTo(sandbox, port, over.signal);
  } catch (error) {
    return refuse(502, isAgentError(error, 'refused') ? NOT_OPEN : `The port cannot be reached: ${messageOf(error)}`);
  }
  connection.on('error', () => connection.destroy());
  if (over.signal.aborted) return void connection.destroy();
  over.signal.addEventListener('abort', () => connection.destroy());

  const headers = { ...headersForGuest(relayed, sandbox, port), ...interpreterHeaders(req, sandbox, port) };
  const upstream = request({ method: req.method, path: req.url, headers, createConnection: () => connection });
  const untie = tieToClient(relayed, upstream);
  const step = sandbox.steps && !socket && VARIABLES_HEADER in headers ? new CodeStep(sandbox, req) : undefined;
  over.signal.addEventListener('abort', () => step?.close());
  let answered = false;
  const unanswered = (): void => {
    if (!answered) refuse(502, 'The port is open but gave no HTTP answer; if it speaks TLS, list it in httpsPorts.');
    answered = true;
  };
  upstream.on('error', unanswered).on('close', unanswered);
  upstream.once('response', (answer) => {
    answered = true;
    relayAnswer(answer, res, { through: step?.follow(answer) });
  });
  if (!socket) return void req.pipe(upstream);
  upstream.end().once('upgrade', (answer, tunnel, head) => {
    answered = true;
    untie();
    res.off('close', end);
    relayUpgrade(answer, tunnel, head, socket);
  });
}
