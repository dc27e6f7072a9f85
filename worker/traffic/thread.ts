// A traffic thread. It listens on the worker's port beside the others, and has its own connections to guests.
import { once } from 'node:events';
import { request, type RequestListener } from 'node:http';
import { pipeline } from 'node:stream';
import { parentPort, workerData } from 'node:worker_threads';
import { createLogger } from '../../config/logger.ts';
import type { TlsIdentity } from '../../config/tls.ts';
import { AGENT_PORT } from '../../domain/guest.ts';
import { tieToClient } from '../../fleet/relay/index.ts';
import { AgentClient } from '../../host/agent/client.ts';
import type { StepCalls } from '../../host/timeline/steps.ts';
import { BACKLOG, hostServer } from '../server.ts';
import type { Denial, Entry, Gate } from './gate.ts';
import type { FromThread, ThreadData, ToThread } from './messages.ts';
import { type ServedSandbox, serveTraffic } from './serve.ts';

const { host, port, key, identity, rpcPath } = workerData as ThreadData;
const post = (message: FromThread): void => parentPort?.postMessage(message);

const machines = new Map<number, { sandbox: ServedSandbox; gone: AbortController }>();
const knocking = new Map<number, (answer: Entry<ServedSandbox> | Denial) => void>();
const stepping = new Map<number, (failure: string | undefined) => void>();
let lastRequest = 0;
let onIdentity: ((identity: TlsIdentity) => void) | undefined;

const gate: Gate<ServedSandbox> = (knock) =>
  new Promise((resolve) => {
    knocking.set(++lastRequest, resolve);
    post({ type: 'knock', request: lastRequest, knock });
  });

const rpc: RequestListener = (req, res) => {
  const { method, url: path, headers } = req;
  const call = request({ socketPath: rpcPath, method, path, headers }, (answer) => {
    pipeline(answer, res.writeHead(answer.statusCode ?? 500, answer.headers), () => undefined);
  });
  // A call that stays open holds a reservation until its caller hangs up.
  tieToClient({ req, res }, call);
  // An upload's first byte may be late.
  if (headers['transfer-encoding']) call.flushHeaders();
  req.pipe(call.on('error', () => res.destroy()));
};

/** The main thread keeps the record. Only a checkpoint is worth waiting for. */
function stepsOf(machine: number, checkpoints: boolean | undefined): StepCalls {
  const tell =
    (method: keyof StepCalls) =>
    (...args: unknown[]): void =>
      post({ type: 'step', machine, method, args });
  const ask =
    (method: keyof StepCalls) =>
    async (...args: unknown[]): Promise<void> => {
      if (!checkpoints) return post({ type: 'step', machine, method, args });
      const failure = await new Promise<string | undefined>((resolve) => {
        stepping.set(++lastRequest, resolve);
        post({ type: 'step', machine, method, args, call: lastRequest });
      });
      if (failure !== undefined) throw new Error(failure);
    };
  return {
    begin: tell('begin'),
    started: tell('started'),
    attached: tell('attached'),
    detached: tell('detached'),
    end: ask('end'),
    exited: ask('exited'),
    checkpoint: ask('checkpoint'),
  };
}

function add({ machine, description, isOutputHeld, hasSteps }: Extract<ToThread, { type: 'add' }>): void {
  const [agent, gone] = [new AgentClient({ host: description.address, port: AGENT_PORT }), new AbortController()];
  agent.processes.setOutputHeld(isOutputHeld);
  const steps = hasSteps ? stepsOf(machine, description.checkpoints) : undefined;
  machines.set(machine, { sandbox: { ...description, agent, gone: gone.signal, steps }, gone });
}

function answer(number: number, entry: Entry<ServedSandbox> | Denial): void {
  knocking.get(number)?.(entry);
  knocking.delete(number);
}

async function receive(message: ToThread): Promise<void> {
  if (message.type === 'identity') return onIdentity?.(message.identity);
  if (message.type === 'denied') return answer(message.request, message.denial);
  if (message.type === 'add') return add(message);
  if (message.type === 'stepped') {
    stepping.get(message.call)?.(message.failure);
    return void stepping.delete(message.call);
  }
  const { sandbox, gone } = machines.get(message.machine) ?? {};
  if (message.type === 'entered') {
    const leave = (): void => post({ type: 'leave', request: message.request });
    return answer(message.request, sandbox ? { sandbox, leave } : { denied: 'absent' });
  }
  if (message.type === 'env') {
    if (sandbox) sandbox.env = message.env;
    return;
  }
  if (message.type === 'releaseOutput') return sandbox?.agent.releaseOutput();
  if (message.type === 'holdOutput') {
    await sandbox?.agent.holdOutput();
  } else {
    machines.delete(message.machine);
    gone?.abort();
    sandbox?.agent.close();
  }
  post({ type: 'done', call: message.call });
}

const server = hostServer(Buffer.from(key), {
  identity: identity && { current: identity, onChange: (listener) => void (onIdentity = listener) },
});
// The main thread's logger knows the secrets to hide, and the level.
const logger = createLogger({ logLevel: 'warn' }, [], { write: (line) => post({ type: 'log', line }) });
serveTraffic(server, { gate, rpc, logger });
parentPort?.on('message', (message: ToThread) => void receive(message));
await once(server.listen({ host, port, backlog: BACKLOG, reusePort: true }), 'listening');
post({ type: 'done', call: 0 });
