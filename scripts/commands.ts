import { join } from 'node:path';
import { runAttached } from '../bin/lib/attached.js';
import { root } from '../bin/lib/launch.js';

export interface CommandOptions {
  cwd?: string;
  env?: Record<string, string>;
  /** In a new network namespace, where only loopback is up. */
  isolated?: boolean;
  onOutput?: (text: string) => void;
}

const ISOLATE = ['unshare', '--net', '--', 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh'];

/** Runs a program on this terminal and gives its exit status. If it was interrupted, the task ends with it. */
export async function command(words: string[], options: CommandOptions = {}): Promise<number> {
  const [program, ...args] = options.isolated ? [...ISOLATE, ...words] : words;
  // No proxy can be reached from the namespace, and some clients would send it even their loopback requests.
  const inherited = Object.entries(process.env).filter(([name]) => !(options.isolated && /_proxy$/i.test(name)));
  const env = { ...Object.fromEntries(inherited), ...options.env };
  const { status, interrupted } = await runAttached(program, args, { cwd: root, ...options, env });
  if (interrupted) process.exit(status || 1);
  return status;
}

/** The command for a program of an npm package, under this Node. */
export const packageProgram = (name: string): string[] => [process.execPath, join(root, 'node_modules/.bin', name)];
