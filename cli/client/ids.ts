// A unique prefix stands for an id.
import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { parseCheckpointName } from '../../domain/timeline/checkpoints.ts';
import type { Api } from './api.ts';

/** Templates also have names, and a short mistyped one must not pick a template by chance. */
const TEMPLATE_PREFIX = /^[a-z0-9]{4,19}$/;

export function onlyMatch(prefix: string, ids: string[]): string | undefined {
  const matches = [...new Set(ids)].filter((id) => id.startsWith(prefix));
  if (matches.length <= 1) return matches[0];
  const some = matches.slice(0, 3).join(', ') + (matches.length > 3 ? ' and more' : '');
  throw new AenvError('invalid', `"${prefix}" begins the ids ${some}; give more of the id.`);
}

export async function sandboxId(api: Api, prefix: string): Promise<string> {
  if (isId(prefix)) return prefix;
  const sandboxes = prefix === '' ? [] : await api.list('/v2/sandboxes', z.object({ sandboxID: z.string() }));
  const id = onlyMatch(
    prefix,
    sandboxes.map(({ sandboxID }) => sandboxID),
  );
  if (id) return id;
  throw new AenvError('not-found', `No running or paused sandbox has an id that begins "${prefix}"; see \`aenv ls\`.`);
}

export const sandboxIdEvenIfEnded = (api: Api, prefix: string): Promise<string> =>
  sandboxId(api, prefix).catch((error: unknown) => {
    if (!isKind(error, 'not-found')) throw error;
    throw new AenvError('not-found', `No sandbox's id begins "${prefix}"; one that has ended needs its whole id.`);
  });

async function templateIds(api: Api): Promise<string[]> {
  const [templates, snapshots] = await Promise.all([
    api.list('/templates', z.object({ templateID: z.string() })),
    api.list('/snapshots', z.object({ snapshotID: z.string() })),
  ]);
  const unnamed = snapshots.filter(({ snapshotID }) => !snapshotID.includes('/'));
  return [
    ...templates.map(({ templateID }) => templateID),
    ...unnamed.map(({ snapshotID }) => snapshotID.replace(/:.*/, '')),
  ];
}

/** Calls `use` with a template's or a snapshot's name or id, and if there is none such, with the id that it begins. */
export async function withTemplate<T>(api: Api, text: string, use: (reference: string) => Promise<T>): Promise<T> {
  // A URL would lose such a segment, and name another route.
  if (/^\.*$/.test(text)) throw new AenvError('invalid', `"${text}" is not a name or an id; see \`aenv template ls\`.`);
  try {
    return await use(text);
  } catch (error) {
    if (!isKind(error, 'not-found') || parseCheckpointName(text)) throw error;
    const id = TEMPLATE_PREFIX.test(text) ? onlyMatch(text, await templateIds(api)) : undefined;
    if (id) return use(id);
    throw new AenvError('not-found', `${error.message} See \`aenv template ls\` and \`aenv snapshot ls\`.`);
  }
}
