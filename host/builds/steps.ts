import type { DockerStep } from '../../domain/builds/docker.ts';
import type { E2bStep, StepAction } from '../../domain/builds/plan.ts';
import { expandVariables } from '../../domain/builds/variables.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Environment } from '../../domain/manifest.ts';
import { isAgentError } from '../agent/errors.ts';
import { E2B_USER, ensureAccount, provision } from './accounts.ts';
import { copyFromStage, copyUpload, sourceOfPattern } from './copy.ts';
import { absolutePath, ensureDirectory, runLogged, shellCommand, type StepContext } from './guest.ts';
import { startInit } from './init.ts';
import { installingSystemd } from './install-systemd.ts';
import { type Mounted, type StepInputs, withMounts } from './mounts.ts';

const DEFAULT_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const MAX_QUOTED_COMMAND = 200;

export interface StepEffect {
  /** Whether the disk may have changed. */
  wrote: boolean;
  /** The disk's free blocks may hold what was mounted. */
  hadMounts?: boolean;
  /** The machine's memory may hold a secret. */
  sawSecret?: boolean;
  user?: string;
  /** Null stands for the user's home. */
  workdir?: string | null;
  variables?: Environment;
}

const WROTE: StepEffect = { wrote: true };

/** A working directory that is missing is made for the command, as under Docker. */
async function ensureWorkdir(context: StepContext): Promise<void> {
  if (context.settings.workdir !== undefined) await ensureDirectory(context, context.settings.workdir);
}

async function changeDirectory(context: StepContext, path: string): Promise<StepEffect> {
  const workdir = await absolutePath(context, path);
  return { wrote: await ensureDirectory(context, workdir, context.settings.user), workdir };
}

/** A number alone also names the group. */
const dockerOwner = (owner: string | undefined): string | undefined =>
  owner !== undefined && /^\d+$/.test(owner) ? `${owner}:${owner}` : owner;

async function runDockerCommand(
  context: StepContext,
  step: Extract<DockerStep, { type: 'RUN' }>,
  inputs: StepInputs,
): Promise<StepEffect> {
  const [command = '', ...args] = step.argv;
  const run = ({ mounts, env }: Mounted): Promise<void> =>
    runLogged(context, {
      command,
      args,
      env: { ...step.buildArgs, ...context.settings.env, ...step.overrides, ...env },
      isolation: (step.mounts ?? step.network) ? { mounts, noNetwork: step.network === 'none' } : undefined,
    });
  await ensureWorkdir(context);
  if (!step.mounts) return run({ mounts: [], env: {} }).then(() => WROTE);
  await withMounts(context, inputs, step.mounts, run);
  const sawSecret = step.mounts.some((mount) => mount.type === 'secret' && inputs.secrets.has(mount.id));
  return { wrote: true, hadMounts: true, sawSecret };
}

async function dockerStep(context: StepContext, step: DockerStep, inputs: StepInputs): Promise<StepEffect> {
  switch (step.type) {
    case 'RUN':
      return runDockerCommand(context, step, inputs);
    case 'ENV':
      return { wrote: false, variables: step.variables };
    case 'WORKDIR':
      return changeDirectory(context, step.path);
    case 'USER':
      return { wrote: false, user: step.user };
    case 'COPY': {
      const copy = { ...step, owner: dockerOwner(step.owner) };
      if ('stage' in step.from) await copyFromStage(context, inputs.stage(), copy);
      else await copyUpload(context, inputs.upload(step.from.filesHash), copy);
      return WROTE;
    }
  }
}

/** In the words of E2B's own server, which its clients' tests look for. */
async function runE2bCommand(context: StepContext, command: string, user = context.settings.user): Promise<void> {
  await ensureWorkdir(context);
  try {
    await runLogged(context, { ...shellCommand(command), user });
  } catch (cause) {
    if (!(cause instanceof AenvError) || cause.kind === 'unavailable') throw cause;
    const shown = command.length > MAX_QUOTED_COMMAND ? `${command.slice(0, MAX_QUOTED_COMMAND)}…` : command;
    const prefix = isAgentError(cause, 'unknown-user') ? 'command failed: unauthenticated: ' : '';
    throw new AenvError(cause.kind, `failed to run command '${shown}': ${prefix}${cause.message}`, { cause });
  }
}

async function expanderOf({ agent, settings, signal }: StepContext): Promise<(text: string) => string> {
  const { name, home } = await agent.lookUpUser(settings.user, signal);
  const variables = { PATH: DEFAULT_PATH, HOME: home, USER: name, LOGNAME: name, ...settings.env };
  return (text) => expandVariables(text, variables);
}

async function e2bStep(context: StepContext, step: E2bStep, inputs: StepInputs): Promise<StepEffect> {
  const { agent, settings, signal } = context;
  if (step.type === 'E2B_ACCOUNT') {
    await provision(context);
    // What the image has chosen stays.
    const user = settings.user === 'root' ? E2B_USER : settings.user;
    return { wrote: true, user, workdir: settings.workdir === '/' ? null : settings.workdir };
  }
  const expand = await expanderOf(context);
  switch (step.type) {
    case 'E2B_RUN':
      await startInit(context, 'if-installed');
      await installingSystemd(context, () => runE2bCommand(context, step.command, step.user));
      return WROTE;
    case 'E2B_ENV': {
      const pairs = Object.entries(step.variables).map(([name, value]) => [name, expand(value)] as const);
      return { wrote: false, variables: Object.fromEntries(pairs) };
    }
    case 'E2B_WORKDIR':
      return changeDirectory(context, expand(step.path));
    case 'E2B_USER': {
      const user = expand(step.user);
      const wrote = await ensureAccount(context, user);
      await agent.lookUpUser(user, signal);
      return { wrote, user };
    }
    case 'E2B_COPY': {
      const upload = inputs.upload(step.filesHash);
      const sources = [await sourceOfPattern(upload, step.source)];
      const owner = expand(step.owner ?? '') || settings.user;
      await copyUpload(context, upload, { sources, dest: expand(step.dest), owner, mode: step.mode });
      return WROTE;
    }
  }
}

export const runStep = (context: StepContext, action: StepAction, inputs: StepInputs): Promise<StepEffect> =>
  'label' in action ? dockerStep(context, action, inputs) : e2bStep(context, action, inputs);
