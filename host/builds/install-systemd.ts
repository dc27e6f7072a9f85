// Hosted E2B adds systemd to every image, so templates rely on it for the services that their packages enable.
// Here only a build that enables one pays for it, and needs a package archive for it.
import { posix } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { findSystemd } from '../agent/systemd.ts';
import { asRoot, type GuestAccess, isDirectory, runLogged, stat, type StepContext } from './guest.ts';

const ENABLED = '/etc/systemd/system/multi-user.target.wants';
const APT = '/usr/bin/apt-get';
const APT_CALLS = [['update'], ['install', '--yes', '--no-install-recommends', 'systemd']];
const APT_TIMEOUT_MS = 600_000;

async function enabledServices(guest: GuestAccess): Promise<string[]> {
  if (!isDirectory(await stat(guest, ENABLED))) return [];
  const entries = await guest.agent.files.list(asRoot(ENABLED), 1, guest.signal);
  return entries.map(({ path }) => posix.basename(path)).filter((name) => name.endsWith('.service'));
}

/** Returns why it could not, if so. */
async function install(context: StepContext): Promise<string | undefined> {
  if (!(await stat(context, APT))) return 'it has no apt-get';
  const env = { ...context.settings.env, DEBIAN_FRONTEND: 'noninteractive' };
  try {
    for (const args of APT_CALLS) {
      await runLogged(context, { command: APT, args, env, user: 'root', cwd: '/', timeoutMs: APT_TIMEOUT_MS });
    }
  } catch (error) {
    if (!(error instanceof AenvError) || error.kind !== 'invalid') throw error;
    return `apt-get failed with ${error.message}`;
  }
  return undefined;
}

/** Runs a step's command, and installs systemd if that has enabled a service in an image without it. */
export async function installingSystemd(context: StepContext, command: () => Promise<void>): Promise<void> {
  const { agent, log, signal } = context;
  const before = await enabledServices(context);
  await command();
  const added = (await enabledServices(context)).filter((name) => !before.includes(name)).join(', ');
  if (!added) return;
  const systemd = await findSystemd(agent, signal);
  if (!('problem' in systemd && systemd.problem === 'absent')) return;

  log.write(`Installing systemd, to run ${added}`);
  const problem = await install(context);
  if (problem) log.write(`Warning: ${added} will not run, because the image has no systemd and ${problem}.`, 'warn');
}
