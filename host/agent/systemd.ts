// Boots the systemd of a guest's image, in a machine whose agent has so far been its init.
import { setTimeout as sleep } from 'node:timers/promises';
import { AenvError } from '../../domain/errors.ts';
import type { AgentClient } from './client.ts';
import { isAgentError, UNRUNNABLE } from './errors.ts';

const PROGRAMS = ['/usr/lib/systemd/systemd', '/lib/systemd/systemd'];
/** The first that works with cgroup v2 alone. */
const OLDEST = 233;
const HAND_OVER_SECONDS = 120;
/** A client is waiting, and gives up after a minute. */
const RESUME_SECONDS = 20;
const POLL_MS = 500;
const MAX_OUTPUT = 4096;
const STILL_BOOTING = /^(initializing|starting|Failed to )/m;

export type Systemd = { program: string } | { problem: 'absent' } | { problem: 'unusable'; reason: string };

/** Undefined if there is no such program, or it is not one. */
async function outputOf(
  agent: AgentClient,
  [command = '', ...args]: string[],
  signal: AbortSignal,
): Promise<string | undefined> {
  let output = '';
  const onOutput = (data: Buffer): unknown => (output = (output + data.toString()).slice(0, MAX_OUTPUT));
  try {
    await agent.run({ command, args, user: '0', cwd: '/', onOutput, signal });
  } catch (error) {
    if (UNRUNNABLE.some((code) => isAgentError(error, code))) return undefined;
    throw error;
  }
  return output.trim();
}

export async function findSystemd(agent: AgentClient, signal: AbortSignal): Promise<Systemd> {
  for (const program of PROGRAMS) {
    const output = await outputOf(agent, [program, '--version'], signal);
    if (output === undefined) continue;
    if (Number(/^systemd (\d+)/.exec(output)?.[1]) >= OLDEST) return { program };
    const reason = `it needs systemd ${OLDEST} or newer, and ${program} says ${JSON.stringify(output.split('\n')[0])}`;
    return { problem: 'unusable', reason };
  }
  return { problem: 'absent' };
}

/** Resolves once the agent answers again, as a service. Safe to repeat. */
export async function startSystemd(agent: AgentClient, program: string, signal: AbortSignal): Promise<void> {
  const deadline = AbortSignal.timeout(HAND_OVER_SECONDS * 1000);
  try {
    await agent.startInit(program, AbortSignal.any([signal, deadline]));
  } catch (error) {
    if (!deadline.aborted) throw error;
    throw new AenvError('invalid', `systemd did not start the guest agent within ${HAND_OVER_SECONDS} seconds`);
  }
}

/** Waits for the enabled services, but for no more than `seconds`. Returns what a user should hear of, if anything. */
export async function awaitServices(
  agent: AgentClient,
  seconds: number,
  signal: AbortSignal,
): Promise<string | undefined> {
  const systemctl = (args: string[], until = signal): Promise<string> =>
    outputOf(agent, ['systemctl', ...args], until).then((output) => output ?? '');
  // A line begins with its unit, or with a job's number and then the unit.
  const units = async (...args: string[]): Promise<string> =>
    (await systemctl([...args, '--plain', '--no-legend']))
      .split('\n')
      .flatMap((line) => /\S+\.[a-z]+/.exec(line) ?? [])
      .join(', ');
  const deadline = AbortSignal.timeout(seconds * 1000);
  const waiting = AbortSignal.any([signal, deadline]);
  try {
    for (;;) {
      const state = await systemctl(['is-system-running', '--wait'], waiting);
      if (state === 'running') return undefined;
      if (state === 'degraded') return `These units failed: ${await units('list-units', '--failed')}`;
      if (state === 'maintenance') return 'systemd is in its emergency mode, and has started no services';
      // Some images have a stand-in for it, or none.
      if (!STILL_BOOTING.test(state)) return 'systemctl does not say whether the services have started';
      await sleep(POLL_MS, undefined, { signal: waiting });
    }
  } catch (error) {
    if (!deadline.aborted) throw error;
    return `These units have not started after ${seconds} seconds: ${await units('list-jobs')}`;
  }
}

/** For a sandbox that has booted from its disk. If its user has removed systemd, it runs without. */
export async function resumeSystemd(agent: AgentClient, signal: AbortSignal): Promise<void> {
  const systemd = await findSystemd(agent, signal);
  if ('problem' in systemd) return;
  await startSystemd(agent, systemd.program, signal);
  await awaitServices(agent, RESUME_SECONDS, signal);
}
