// Has Compose itself read a project, in a sandbox that lives only for that.
import { createReadStream } from 'node:fs';
import { DOCKER_TEMPLATE } from '../../domain/docker-template.ts';
import { AenvError } from '../../domain/errors.ts';
import { collect } from '../../util/streams.ts';
import { type Api, route, unlessNotFound } from '../client/api.ts';
import { runQuietly } from '../client/attach.ts';
import { Connection, Guest } from '../client/guest.ts';
import { note } from '../client/output.ts';
import { type Model, parseModel } from './model.ts';
import type { Project } from './project.ts';

/** It ends by itself after this long, if the command is interrupted. */
const SANDBOX_SECONDS = 60;
/** A sandbox's record keeps what its commands print, and this holds the project's passwords. */
const MODEL_FILE = '/dev/shm/model.json';
const MAX_MODEL_BYTES = 16 << 20;

async function startSandbox(api: Api): Promise<Connection> {
  const request = {
    templateID: DOCKER_TEMPLATE,
    timeout: SANDBOX_SECONDS,
    secure: true,
    allow_internet_access: false,
    metadata: { 'aenv-purpose': 'compose-config' },
  };
  const sandbox = await unlessNotFound(api.post('/v2/sandboxes', request, Connection));
  if (sandbox) return sandbox;
  const remedy = 'make it with `aenv docker`, as root on the server';
  throw new AenvError(
    'not-found',
    `A stack is built on the template "${DOCKER_TEMPLATE}", which is missing; ${remedy}.`,
  );
}

/** Compose's messages, without its log's fields and the guest's folder. */
const messagesOf = (stderr: string, { guestFolder }: Project): string[] => [
  ...new Set(
    stderr
      .replaceAll(`${guestFolder}/`, '')
      .replace(/^time=\S+ level=\w+ msg="(.*)"$/gm, (_line, message: string) => message.replaceAll('\\"', '"'))
      .split('\n')
      .filter(Boolean),
  ),
];

/** `archive` is the path of a tar of the project. */
export async function resolveModel(
  api: Api,
  project: Project,
  archive: string,
  envs: Record<string, string>,
): Promise<Model> {
  const sandbox = await startSandbox(api);
  const extend = (): Promise<unknown> =>
    api.send('POST', route`/sandboxes/${sandbox.sandboxID}/timeout`, { timeout: SANDBOX_SECONDS });
  const timer = setInterval(() => void extend().catch(() => undefined), (SANDBOX_SECONDS * 1000) / 4);
  try {
    const guest = new Guest(api.url, sandbox);
    await guest.unpack(project.guestFolder, createReadStream(archive));
    const args = ['compose', 'config', '--format=json', `--output=${MODEL_FILE}`];
    const { status, stderr } = await runQuietly(guest, { cmd: 'docker', args, cwd: project.guestFolder, envs });
    const messages = messagesOf(stderr, project);
    if (status !== 0) throw new AenvError('invalid', `Compose cannot read the project: ${messages.join('\n')}`);
    for (const message of messages) note(`Warning: ${message}`);
    const json = await collect(await guest.read(MODEL_FILE), MAX_MODEL_BYTES);
    if (!json) throw new AenvError('invalid', 'Once resolved, the project is larger than the limit of 16 MiB.');
    return parseModel(json.toString());
  } finally {
    clearInterval(timer);
    await api.send('DELETE', route`/sandboxes/${sandbox.sandboxID}`).catch(() => undefined);
  }
}
