// `aenv build --secret`. No message here shows a value.
import { createReadStream } from 'node:fs';
import { buffer } from 'node:stream/consumers';
import type { DockerBuild } from '../../domain/builds/docker.ts';
import { type BuildSecrets, MAX_SECRET_BYTES, MAX_SECRETS } from '../../domain/builds/mounts.ts';
import { AenvError } from '../../domain/errors.ts';
import { messageOf } from '../../util/errors.ts';
import { csvFields } from '../dockerfile/words.ts';

const KEYS = ['id', 'type', 'src', 'source', 'env'];

const invalid = (message: string): AenvError => new AenvError('invalid', `--secret: ${message}`);

function optionsOf(text: string): Partial<Record<string, string>> {
  const pairs = csvFields(text).map((field) => {
    const [, key = '', value = ''] = /^([^=]*)=(.+)$/s.exec(field) ?? [];
    if (!KEYS.includes(key.toLowerCase())) throw invalid('write id=name,src=file or id=name,env=VARIABLE.');
    return [key.toLowerCase(), value] as const;
  });
  return Object.fromEntries(pairs);
}

/** As under Docker, an id alone names a variable if that is set, and else a file. */
async function readSecret(text: string, variables: NodeJS.ProcessEnv): Promise<[id: string, value: Buffer]> {
  const { id, type, src, source = src, env } = optionsOf(text);
  if (id === undefined) throw invalid('each needs an id, as in id=name,src=file.');
  if (type !== undefined && type !== 'file' && type !== 'env') throw invalid(`the type of ${id} must be file or env.`);
  const isSet = (name: string): boolean => Object.hasOwn(variables, name);
  if (env !== undefined || type === 'env' || (type === undefined && source === undefined && isSet(id))) {
    const name = env ?? source ?? id;
    if (!isSet(name)) throw invalid(`the variable for ${id} is not set; export it.`);
    return [id, Buffer.from(variables[name] ?? '')];
  }
  try {
    // One byte more than fits, so that an endless file ends.
    return [id, await buffer(createReadStream(source ?? id, { end: MAX_SECRET_BYTES }))];
  } catch (error) {
    throw invalid(`the file for ${id} cannot be read (${messageOf(error).split(',')[0] ?? ''}); check its src.`);
  }
}

export async function readSecrets(given: string[], variables: NodeJS.ProcessEnv): Promise<Map<string, Buffer>> {
  if (given.length > MAX_SECRETS) throw invalid(`a build takes at most ${MAX_SECRETS}.`);
  const secrets = new Map<string, Buffer>();
  for (const text of given) secrets.set(...(await readSecret(text, variables)));
  if ([...secrets.values()].reduce((sum, { length }) => sum + length, 0) <= MAX_SECRET_BYTES) return secrets;
  throw invalid(`a build's secrets may have at most ${MAX_SECRET_BYTES / 1024} KiB together.`);
}

/** One that no step mounts stays on this machine. */
export function mountedSecrets({ stages }: DockerBuild, secrets: Map<string, Buffer>): BuildSecrets | undefined {
  const mounts = stages.flatMap(({ steps }) => steps).flatMap((step) => (step.type === 'RUN' && step.mounts) || []);
  const used = [...secrets].filter(([id]) => mounts.some((mount) => mount.type === 'secret' && mount.id === id));
  return used.length > 0 ? Object.fromEntries(used.map(([id, value]) => [id, value.toString('base64')])) : undefined;
}
