// `start`, `connect` and `exec`.
import { DOCKER_HELPER } from '../../domain/docker-template.ts';
import { AenvError, isKind } from '../../domain/errors.ts';
import { type Api, route } from './api.ts';
import { runInTerminal, runPiped } from './attach.ts';
import type { DriveOptions } from './drives.ts';
import { Connection, Guest } from './guest.ts';
import { withTemplate } from './ids.ts';
import { note, print } from './output.ts';
import { withProgress } from './progress.ts';
import { resourceFields, type ResourceOptions } from './resources.ts';
import type { MetadataOptions } from './sandboxes.ts';

/** The server takes `sh` where an image has no bash. Not a login shell, whose profile would reset the image's PATH. */
const SHELL = '/bin/bash';
const KEEP_ALIVE_SECONDS = 60;
const COMMAND_NOT_FOUND = 127;

export interface StartOptions extends ResourceOptions, MetadataOptions, DriveOptions {
  detach?: boolean;
  timeout?: number;
  secure?: boolean;
  cold?: boolean;
  volume?: { name: string; path: string; readOnly?: true }[];
}

export interface UserOptions {
  user?: string;
}

export interface ExecOptions extends UserOptions {
  /** The Compose service in whose container the command runs. `user` is then the container's. */
  service?: string;
}

const hasTerminal = (): boolean => process.stdin.isTTY && process.stdout.isTTY;

async function shell(api: Api, guest: Guest, { keepAlive }: { keepAlive: boolean }): Promise<void> {
  const extend = (): void => {
    // If the sandbox has gone, the shell's own stream says so.
    api
      .send('POST', route`/sandboxes/${guest.id}/refreshes`, { duration: 2 * KEEP_ALIVE_SECONDS })
      .catch(() => undefined);
  };
  if (keepAlive) extend();
  const timer = keepAlive ? setInterval(extend, KEEP_ALIVE_SECONDS * 1000) : undefined;
  try {
    process.exitCode = await (hasTerminal() ? runInTerminal(guest, [SHELL, '-i']) : runPiped(guest, [SHELL]));
  } finally {
    clearInterval(timer);
  }
}

export async function start(api: Api, target: string, options: StartOptions): Promise<void> {
  const { cold, detach, timeout, secure = true, metadata = [] } = options;
  const body = {
    timeout,
    secure,
    autoPause: true,
    metadata: Object.fromEntries(metadata),
    attachedDrives: options.drive,
    volumeMounts: options.volume,
    ...resourceFields(options),
  };
  const sandbox = await withProgress(`Starting ${target}`, () =>
    cold
      ? api.post('/sandboxes-cold', { ...body, image: target }, Connection)
      : withTemplate(api, target, (templateID) => api.post('/v2/sandboxes', { ...body, templateID }, Connection)),
  );
  const id = sandbox.sandboxID;
  if (detach) return print(id);
  note(`Started sandbox ${id}.`);
  await shell(api, new Guest(api.url, sandbox), { keepAlive: timeout === undefined });
  if (hasTerminal()) note(`Sandbox ${id} runs on, and pauses when its time is up; \`aenv rm ${id}\` ends it.`);
}

export async function connect(api: Api, prefix: string, { user }: UserOptions): Promise<void> {
  await shell(api, await Guest.open(api, prefix, user), { keepAlive: true });
}

export async function exec(api: Api, prefix: string, words: string[], { user, service }: ExecOptions): Promise<void> {
  const argv = words[0] === '--' ? words.slice(1) : words;
  if (!argv[0]) throw new AenvError('invalid', 'There is no command; write `aenv exec <id> <command...>`.');
  const inService = service !== undefined;
  const guest = await Guest.open(api, prefix, inService ? undefined : user);
  try {
    process.exitCode = await runPiped(guest, inService ? [DOCKER_HELPER, 'exec', service, user ?? '', ...argv] : argv);
  } catch (error) {
    if (!isKind(error, 'failed') || !error.message.includes('there is no program')) throw error;
    if (inService) throw new AenvError('invalid', '--service needs a sandbox from `aenv build --compose`.');
    process.exitCode = COMMAND_NOT_FOUND;
    throw new AenvError('not-found', `The sandbox has no program "${argv[0]}"; for a shell's syntax, use sh -c '...'.`);
  }
}
