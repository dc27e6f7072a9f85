import { posix } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import type { Environment } from '../../domain/manifest.ts';
import { collect } from '../../util/streams.ts';
import type { AgentClient, RunOptions, RunResult } from '../agent/client.ts';
import { isAgentError } from '../agent/errors.ts';
import type { Entry } from '../agent/files.ts';
import type { StepLog } from './log.ts';

const MAX_TEXT_BYTES = 16 << 20;
const FILE_TYPE = 0o170000;
const DIRECTORY = 0o040000;

const CAUSES = {
  deadline: 'it ran out of time',
  'out-of-memory': 'the machine ran out of memory; give the template more',
  'too-many-processes': 'it started too many processes',
};

/** What a step's commands get, and what a step may change. */
export interface Settings {
  user: string;
  workdir?: string;
  env: Environment;
}

/** What a step works with. */
export interface StepContext {
  agent: AgentClient;
  settings: Settings;
  log: StepLog;
  /** Aborts when the machine ends. */
  signal: AbortSignal;
}

export type GuestAccess = Pick<StepContext, 'agent' | 'signal'>;

export const asRoot = (path: string): { path: string; user: string } => ({ path, user: 'root' });

export async function unlessAbsent<T>(call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (isAgentError(error, 'not-found')) return undefined;
    throw error;
  }
}

export const stat = ({ agent, signal }: GuestAccess, path: string): Promise<Entry | undefined> =>
  unlessAbsent(agent.files.stat(asRoot(path), signal));

/** A link counts as what it leads to. */
export const isDirectory = (entry: Entry | undefined): boolean =>
  ((entry?.link?.mode ?? entry?.mode ?? 0) & FILE_TYPE) === DIRECTORY;

export async function readText({ agent, signal }: GuestAccess, path: string): Promise<string | undefined> {
  const file = await unlessAbsent(agent.files.read(asRoot(path), {}, signal));
  if (!file) return undefined;
  const bytes = await collect(file.content, MAX_TEXT_BYTES);
  if (!bytes) throw new AenvError('invalid', `${path} is larger than 16 MiB.`);
  // Any bytes survive being read and written back in this encoding.
  return bytes.toString('latin1');
}

/** Returns whether it had to be made. */
export async function ensureDirectory(guest: GuestAccess, path: string, user = 'root'): Promise<boolean> {
  if (isDirectory(await stat(guest, path))) return false;
  await guest.agent.files.makeDirectory({ path, user }, guest.signal);
  return true;
}

/** A relative path starts at the working directory, or else at the user's home. */
export async function absolutePath({ agent, settings, signal }: StepContext, path: string): Promise<string> {
  if (posix.isAbsolute(path)) return posix.resolve(path);
  return posix.resolve(settings.workdir ?? (await agent.lookUpUser(settings.user, signal)).home, path);
}

/** How a sandbox's commands are run. */
export const shellCommand = (command: string): Pick<RunOptions, 'command' | 'args'> => ({
  command: '/bin/bash',
  args: ['-l', '-c', command],
});

export const optionsOf = ({ user, workdir, env }: Settings): Pick<RunOptions, 'user' | 'cwd' | 'env'> => ({
  user,
  cwd: workdir,
  env,
});

/** Runs the shell that commands get, and nothing in it. An image need not have one. */
export async function warmUpShell(agent: AgentClient, settings: Settings, signal: AbortSignal): Promise<void> {
  await agent
    .run({ ...shellCommand(':'), ...optionsOf(settings), timeoutMs: 10_000, signal })
    .catch((error: unknown) => {
      if (isAgentError(error, 'disconnected')) throw error;
    });
}

export const describeExit = ({ exitCode, cause }: RunResult): string =>
  `exit status ${exitCode}${cause ? ` (${CAUSES[cause]})` : ''}`;

/** Runs a command with its output in the log, and fails if it does. */
export async function runLogged({ agent, settings, log, signal }: StepContext, options: RunOptions): Promise<void> {
  const output = log.output();
  const result = await agent
    .run({ ...optionsOf(settings), ...options, onOutput: output.write, signal })
    .finally(output.end);
  if (result.exitCode !== 0) throw new AenvError('invalid', describeExit(result));
}

/** What commands can leave in a machine without writing it to the disk. */
export async function residueOf(guest: GuestAccess): Promise<string> {
  const parts = await Promise.all([
    readText(guest, '/sys/fs/cgroup/commands/cgroup.events'),
    readText(guest, '/proc/1/mounts'),
    unlessAbsent(guest.agent.files.list(asRoot('/dev/shm'), 1, guest.signal)).then((entries) => entries?.length),
  ]);
  return parts.join('\n');
}
