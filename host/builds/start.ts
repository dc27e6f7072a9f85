import { setTimeout as sleep } from 'node:timers/promises';
import type { Command, StartPlan } from '../../domain/builds/plan.ts';
import { AenvError } from '../../domain/errors.ts';
import { START_COMMAND_TAG } from '../../domain/guest.ts';
import { messageOf } from '../../util/errors.ts';
import { runResultOf } from '../agent/client.ts';
import { isAgentError, UNRUNNABLE } from '../agent/errors.ts';
import { describeExit, ensureDirectory, optionsOf, shellCommand, type StepContext, warmUpShell } from './guest.ts';
import { acceptsConnections, builtInCheck, type ReadyCheck } from './ready.ts';

const READY_TIMEOUT_MINUTES = 10;
const FIRST_RETRY_MS = 100;
const LAST_RETRY_MS = 2_000;
/** What a start command gets when nothing says that it is ready. */
const UNCHECKED_START_MS = 20_000;
const MAX_READY_OUTPUT = 8192;

class StartFailure extends AenvError {}

interface Started {
  /** Resolves if the command succeeds, and rejects if it fails. */
  ended: Promise<void>;
  /** Leaves it running. */
  detach(): void;
}

const programOf = (command: Command): ReturnType<typeof shellCommand> =>
  typeof command === 'string' ? shellCommand(command) : { command: command[0] ?? '', args: command.slice(1) };

async function start({ agent, settings, log, signal }: StepContext, command: Command): Promise<Started> {
  const program = programOf(command);
  const label = JSON.stringify({ cmd: program.command, args: program.args });
  const process = await agent.processes
    .start({ ...program, ...optionsOf(settings), label, tag: START_COMMAND_TAG }, signal)
    .catch((cause: unknown) => {
      if (!UNRUNNABLE.some((code) => isAgentError(cause, code))) throw cause;
      throw new StartFailure('invalid', `the start command failed: ${messageOf(cause).replace(/\.$/, '')}`, { cause });
    });
  const output = log.output();
  const ended = process.wait(output.write).then((exit) => {
    if (exit.code === 0) return;
    throw new StartFailure('invalid', `the start command failed with ${describeExit(runResultOf(exit))}`);
  });
  ended.catch(() => undefined);
  return {
    ended,
    detach() {
      process.detach();
      output.end();
    },
  };
}

async function waitUntilReady(context: StepContext, { readyCommand, readyPort }: StartPlan): Promise<void> {
  const { agent, settings, log } = context;
  const deadline = AbortSignal.timeout(READY_TIMEOUT_MINUTES * 60_000);
  const signal = AbortSignal.any([context.signal, deadline]);
  let lastOutput = Buffer.alloc(0);
  const succeeds =
    (command: Command): ReadyCheck =>
    async () => {
      lastOutput = Buffer.alloc(0);
      const onOutput = (data: Buffer): unknown =>
        (lastOutput = Buffer.concat([lastOutput, data]).subarray(-MAX_READY_OUTPUT));
      return (await agent.run({ ...programOf(command), ...optionsOf(settings), onOutput, signal })).exitCode === 0;
    };
  const builtIn = typeof readyCommand === 'string' ? builtInCheck(readyCommand) : undefined;
  const checks = [
    ...(readyPort === undefined ? [] : [acceptsConnections(readyPort)]),
    ...(readyCommand === undefined ? [] : [builtIn ?? succeeds(readyCommand)]),
  ];
  try {
    for (const check of checks) {
      for (let delay = FIRST_RETRY_MS; !(await check({ agent, signal })); delay = Math.min(2 * delay, LAST_RETRY_MS)) {
        await sleep(delay, undefined, { signal });
      }
    }
  } catch (error) {
    if (!deadline.aborted) throw error;
    const output = log.output();
    output.write(lastOutput, 'stdout');
    output.end();
    throw new AenvError('invalid', `it was not ready after ${READY_TIMEOUT_MINUTES} minutes`);
  }
}

async function startAndWait(context: StepContext, plan: StartPlan): Promise<void> {
  const { log, signal } = context;
  if (plan.command !== undefined) log.write('Running the start command');
  const started = plan.command === undefined ? undefined : await start(context, plan.command);
  const finished = new AbortController();
  const waiting = { ...context, signal: AbortSignal.any([signal, finished.signal]) };
  try {
    if (plan.readyCommand !== undefined || plan.readyPort !== undefined) {
      log.write('Waiting until it is ready');
      const ready = waitUntilReady(waiting, plan);
      await Promise.race([ready, started?.ended.then(() => ready) ?? ready]);
    } else if (started) {
      log.write(`There is no ready command, so it gets ${UNCHECKED_START_MS / 1000} seconds`);
      await Promise.race([started.ended, sleep(UNCHECKED_START_MS, undefined, { signal: waiting.signal })]);
    }
  } finally {
    finished.abort();
    started?.detach();
  }
}

/** Leaves a machine as each sandbox of the template will find it. Returns whether that is without its start command. */
export async function startTemplate(context: StepContext, plan: StartPlan): Promise<boolean> {
  const { agent, settings, log, signal } = context;
  await agent.lookUpUser(settings.user, signal);
  if (settings.workdir !== undefined) await ensureDirectory(context, settings.workdir);

  let hasFailed = false;
  try {
    await startAndWait(context, plan);
  } catch (error) {
    if (!(error instanceof StartFailure && plan.mayFail)) throw error;
    hasFailed = true;
    log.write(`Warning: ${error.message}. It is the image's own command, so the template is saved without it.`, 'warn');
  }

  // Once in the snapshot's memory, the shell's files are shared by every sandbox.
  await warmUpShell(agent, settings, signal);
  await agent.volumes.prepare(signal);
  // So that the disk alone is whole, for builds that start from this template.
  await agent.sync(signal);
  return hasFailed;
}
