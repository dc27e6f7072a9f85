import type { MessageInitShape } from '@bufbuild/protobuf';
import { z } from 'zod';
import { messageOf } from '../../util/errors.ts';
import { isAgentError } from '../agent/errors.ts';
import {
  type AttachedProcess,
  type ListedProcess,
  type ProcessExit,
  type ProcessSelector,
  statusOf,
} from '../agent/processes.ts';
import { OutputTail } from '../timeline/output-tail.ts';
import { type Rpc, rpcOf, serviceRoutes, withKeepalives } from './connect.ts';
import { deadlineExceeded, EnvdError } from './errors.ts';
import { type EnvdSandbox, parse } from './exchange.ts';
import {
  type EventResponseSchema,
  type Input,
  Process,
  type ProcessRequest,
  type Selector,
  Signal,
  type StartRequest,
} from './proto/process_pb.ts';
import { beforeAnswer, beginStep, failStep } from './steps.ts';

type Event = MessageInitShape<typeof EventResponseSchema>;

const KEEPALIVE: Event = { event: { kind: { case: 'keepalive', value: {} } } };

const Text = z.string().refine((text) => !text.includes('\0'), 'it holds a NUL byte');
const Config = z.object({
  cmd: Text.min(1),
  args: z.array(Text).default([]),
  envs: z.record(z.string().regex(/^[^=\0]+$/), Text).default({}),
  cwd: Text.optional(),
});
const Length = z.int().max(65_535);
const Pty = z.object({ size: z.object({ cols: Length, rows: Length }).default({ cols: 80, rows: 24 }) });
const Start = z.object({ process: Config, pty: Pty.optional() });
const Update = z.object({ pty: Pty.optional() });
const SendSignal = z.object({
  signal: z.literal([Signal.SIGKILL, Signal.SIGTERM], 'expected SIGNAL_SIGKILL or SIGNAL_SIGTERM'),
});

function selectorOf({ process }: { process?: Selector }): ProcessSelector {
  if (process?.by.case === 'pid') return { pid: process.by.value };
  if (process?.by.case === 'tag') return { tag: process.by.value };
  throw new EnvdError('invalid_argument', "Invalid 'process': expected a pid or a tag.");
}

function bytesOf({ input }: { input?: Input }): Uint8Array {
  if (!input) throw new EnvdError('invalid_argument', "Invalid 'input': expected stdin or pty.");
  return input.channel.value ?? new Uint8Array();
}

function endEvent(exit: ProcessExit): Event {
  const { code } = exit;
  const status = statusOf(exit);
  const value = { exitCode: code ?? -1, exited: code !== null, status, error: code === 0 ? undefined : status };
  return { event: { kind: { case: 'end', value } } };
}

async function* relayOutput(process: AttachedProcess, sandbox: EnvdSandbox): AsyncGenerator<Event, ProcessExit> {
  const { pid, droppedBytes } = process;
  const { steps, recordOutput } = sandbox;
  const tail = new OutputTail();
  let exit: ProcessExit | undefined;
  try {
    yield { event: { kind: { case: 'start', value: { pid, droppedBytes: droppedBytes || undefined } } } };
    let next;
    while ('data' in (next = await process.read())) {
      // Standard error may say that the disk is full.
      if (recordOutput || next.channel === 'stderr') tail.add(next.data, next.channel);
      yield { event: { kind: { case: 'data', value: { channel: { case: next.channel, value: next.data } } } } };
    }
    exit = next;
  } finally {
    process.detach();
    if (!exit) steps?.detached(pid, tail.text);
  }
  await beforeAnswer(sandbox, steps?.exited(pid, exit, tail.text));
  return exit;
}

/** As its user wrote it. The SDKs hand each command to a login shell. */
function commandOf({ cmd, args }: z.infer<typeof Config>): string {
  const isWrapped = cmd === '/bin/bash' && args.length === 3 && args[0] === '-l' && args[1] === '-c';
  return (isWrapped ? args.slice(2) : [cmd, ...args]).join(' ');
}

/** The label comes back from the guest, and a process that the platform started has none. */
function configOf({ label }: ListedProcess): z.infer<typeof Config> {
  try {
    return Config.parse(JSON.parse(label ?? ''));
  } catch {
    return { cmd: '', args: [], envs: {} };
  }
}

/** Without it, a shell's line editor mangles all but ASCII. */
const TERMINAL_ENV = { LANG: 'C.UTF-8' };

async function* start(request: StartRequest, { sandbox, user, timeoutMs, signal }: Rpc): AsyncGenerator<Event> {
  const { process: config, pty } = parse(Start, request);
  const key = beginStep(sandbox, { kind: pty ? 'terminal' : 'command', command: commandOf(config), user });
  const startIn = (cwd?: string): Promise<AttachedProcess> =>
    sandbox.agent.processes.start(
      {
        command: config.cmd,
        args: config.args,
        env: { ...(pty && TERMINAL_ENV), ...sandbox.env, ...config.envs },
        cwd,
        terminal: pty?.size,
        label: JSON.stringify(config),
        user,
        stdin: request.stdin ?? true,
        tag: request.tag,
        timeoutMs,
      },
      signal,
    );
  const starting = startIn(config.cwd || sandbox.workdir || undefined).catch((error: unknown) => {
    // Once the image's working directory is gone, commands start at the user's home. One of them may bring it back.
    if (!config.cwd && isAgentError(error, 'invalid') && messageOf(error).startsWith("cwd '")) return startIn();
    throw error;
  });
  const process = await starting.catch((error: unknown) => failStep(sandbox, key, error));
  sandbox.steps?.started(key, process.pid);
  const exit = yield* relayOutput(process, sandbox);
  if (exit.cause === 'deadline') throw deadlineExceeded();
  yield endEvent(exit);
}

async function* connect(request: ProcessRequest, { sandbox, signal }: Rpc): AsyncGenerator<Event> {
  const process = await sandbox.agent.processes.attach(selectorOf(request), signal);
  sandbox.steps?.attached(process.pid);
  yield endEvent(yield* relayOutput(process, sandbox));
}

export const processRoutes = serviceRoutes(
  Process,
  {
    start(request, context) {
      const rpc = rpcOf(context);
      return withKeepalives(start(request, rpc), KEEPALIVE, rpc);
    },

    connect(request, context) {
      const rpc = rpcOf(context);
      return withKeepalives(connect(request, rpc), KEEPALIVE, rpc);
    },

    async list(_request, context) {
      const { sandbox, signal } = rpcOf(context);
      const listed = await sandbox.agent.processes.list(signal);
      return { processes: listed.map((one) => ({ pid: one.pid, tag: one.tag ?? undefined, config: configOf(one) })) };
    },

    async sendInput(request, context) {
      const { sandbox, signal } = rpcOf(context);
      await sandbox.agent.processes.input(selectorOf(request), [bytesOf(request)], signal);
      return {};
    },

    async streamInput(requests, context) {
      const { sandbox, signal } = rpcOf(context);
      const events = requests[Symbol.asyncIterator]();
      const first = await events.next();
      if (first.done || first.value.event.case !== 'start') {
        throw new EnvdError('invalid_argument', 'The first message must name the process.');
      }
      async function* input(): AsyncGenerator<Uint8Array> {
        for await (const { event } of { [Symbol.asyncIterator]: () => events }) {
          if (event.case === 'start')
            throw new EnvdError('invalid_argument', 'Only the first message may name the process.');
          if (event.case === 'data') yield bytesOf(event.value);
        }
      }
      await sandbox.agent.processes.input(selectorOf(first.value.event.value), input(), signal);
      return {};
    },

    async closeStdin(request, context) {
      const { sandbox, signal } = rpcOf(context);
      await sandbox.agent.processes.closeInput(selectorOf(request), signal);
      return {};
    },

    async sendSignal(request, context) {
      const { sandbox, signal } = rpcOf(context);
      // The whole group, because the pid is often only the shell around the program that the caller means.
      await sandbox.agent.processes.kill(
        selectorOf(request),
        { ...parse(SendSignal, request), scope: 'group' },
        signal,
      );
      await beforeAnswer(sandbox, sandbox.steps?.checkpoint());
      return {};
    },

    async update(request, context) {
      const { sandbox, signal } = rpcOf(context);
      const [process, { pty }] = [selectorOf(request), parse(Update, request)];
      if (pty) await sandbox.agent.processes.resize(process, pty.size, signal);
      return {};
    },
  },
  [Process.method.start, Process.method.connect],
);
