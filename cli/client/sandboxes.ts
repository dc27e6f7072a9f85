import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import { SandboxEvents } from '../../domain/history.ts';
import { TeamView } from '../../domain/teams.ts';
import { messageOf } from '../../util/errors.ts';
import { formatDuration } from '../../util/format.ts';
import { type Api, route, unlessNotFound } from './api.ts';
import { waitUntilDurable } from './durability.ts';
import { Connection } from './guest.ts';
import { sandboxId, sandboxIdEvenIfEnded, withTemplate } from './ids.ts';
import {
  type Columns,
  formatTime,
  note,
  type OutputOptions,
  print,
  printJson,
  printList,
  wantsJson,
} from './output.ts';
import { withProgress } from './progress.ts';
import { timeOf } from './times.ts';

const PARALLEL_DELETES = 16;

/** Loose, so that JSON output holds all that the server says. */
const Listed = z.looseObject({
  sandboxID: z.string(),
  templateID: z.string(),
  alias: z.string().nullish(),
  teamID: z.string().optional(),
  expiresAt: z.string().nullish(),
  state: z.string(),
  cpuCount: z.number(),
  memoryMB: z.number(),
  startedAt: z.string(),
  endAt: z.string(),
  endedAt: z.string().optional(),
  endReason: z.string().optional(),
  metadata: z.record(z.string(), z.string()).nullish(),
});

const Forks = z.array(
  z.object({ sandbox: Connection.optional(), error: z.object({ message: z.string() }).optional() }),
);

export interface MetadataOptions {
  metadata?: [key: string, value: string][];
}

interface ListOptions extends MetadataOptions {
  state?: string;
  allTeams?: boolean;
  template?: string;
  endReason?: string;
  since?: string;
  until?: string;
}

function listed(api: Api, options: ListOptions): Promise<z.infer<typeof Listed>[]> {
  const { metadata = [], template, endReason, since, until } = options;
  // E2B's form: each key and value is percent-encoded before the pairs become a form.
  const pairs = metadata.map(([key, value]): [string, string] => [encodeURIComponent(key), encodeURIComponent(value)]);
  return api.list('/v2/sandboxes', Listed, {
    metadata: new URLSearchParams(pairs).toString(),
    state: options.state ?? ((endReason ?? since ?? until) && 'ended'),
    template,
    allTeams: options.allTeams ? 'true' : undefined,
    endReason,
    endedAfter: timeOf('--since', since),
    endedBefore: timeOf('--until', until),
  });
}

export async function list(api: Api, options: ListOptions & OutputOptions): Promise<void> {
  const rows = await listed(api, options);
  const teams = options.allTeams && (await api.list('/admin/teams', TeamView));
  const ends: Columns<z.infer<typeof Listed>> = {
    ENDED: ({ endedAt }) => endedAt && formatTime(endedAt),
    REASON: (row) => row.endReason,
  };
  printList(rows, options, {
    ID: (row) => row.sandboxID,
    ...(teams && { TEAM: (row) => teams.find(({ teamID }) => teamID === row.teamID)?.name ?? row.teamID }),
    TEMPLATE: (row) => row.alias ?? row.templateID,
    STATE: (row) => row.state,
    CPUS: (row) => row.cpuCount,
    MEMORY: (row) => `${row.memoryMB} MiB`,
    STARTED: (row) => formatTime(row.startedAt),
    EXPIRES: (row) =>
      row.state === 'running' ? formatTime(row.endAt) : row.expiresAt ? formatTime(row.expiresAt) : undefined,
    ...(rows.some(({ endedAt }) => endedAt) && ends),
    METADATA: (row) =>
      Object.entries(row.metadata ?? {})
        .map((pair) => pair.join('='))
        .join(' '),
  });
}

/** Tries every one, even after a failure. */
export async function remove(api: Api, prefixes: string[], options: MetadataOptions): Promise<void> {
  if (prefixes.length > 0 === (options.metadata !== undefined)) {
    throw new AenvError('invalid', 'Give either ids or --metadata key=value.');
  }
  const waiting = options.metadata ? (await listed(api, options)).map(({ sandboxID }) => sandboxID) : [...prefixes];
  if (waiting.length === 0) note('No sandbox has that metadata.');
  const failures: string[] = [];
  async function work(): Promise<void> {
    for (let next = waiting.shift(); next !== undefined; next = waiting.shift()) {
      try {
        const id = await sandboxId(api, next);
        const deleted = api.send('DELETE', route`/sandboxes/${id}`);
        // One that matched may have ended by itself since.
        await (options.metadata ? unlessNotFound(deleted) : deleted);
        print(id);
      } catch (error) {
        failures.push(messageOf(error));
      }
    }
  }
  await Promise.all(Array.from({ length: PARALLEL_DELETES }, work));
  failIfAny(failures);
}

function failIfAny([first, ...others]: string[]): void {
  if (first) throw new AenvError('failed', others.length > 0 ? `${first} ${others.length} more failed.` : first);
}

export async function pause(api: Api, prefix: string, { wait }: { wait?: boolean }): Promise<void> {
  const id = await sandboxId(api, prefix);
  const path = route`/sandboxes/${id}`;
  await api.send('POST', `${path}/pause`).catch(async (error: unknown) => {
    if (!isKind(error, 'conflict') || (await api.get(path, Listed)).state !== 'paused') throw error;
    note(error.message);
  });
  if (wait) await waitUntilDurable(api, path, id);
  print(id);
}

export async function resume(api: Api, prefix: string, { timeout }: { timeout?: number }): Promise<void> {
  const id = await sandboxId(api, prefix);
  await api.send('POST', route`/v2/sandboxes/${id}/connect`, { timeout });
  print(id);
}

export async function setDeadline(api: Api, prefix: string, timeout: number): Promise<void> {
  const id = await sandboxId(api, prefix);
  await api.send('POST', route`/sandboxes/${id}/timeout`, { timeout });
  print(id);
}

export async function fork(api: Api, prefix: string, options: { count?: number; timeout?: number }): Promise<void> {
  const path = route`/sandboxes/${await sandboxId(api, prefix)}/fork`;
  const forks = await withProgress('Forking', () => api.post(path, options, Forks));
  for (const { sandbox } of forks) if (sandbox) print(sandbox.sandboxID);
  failIfAny(forks.flatMap(({ error }) => error?.message ?? []));
}

export async function rollback(api: Api, prefix: string, snapshot: string): Promise<void> {
  const id = await sandboxId(api, prefix);
  await withTemplate(api, snapshot, (snapshotID) => api.send('POST', route`/sandboxes/${id}/rollback`, { snapshotID }));
  print(id);
}

export async function history(api: Api, prefix: string, options: OutputOptions): Promise<void> {
  const id = await sandboxIdEvenIfEnded(api, prefix);
  const answer = await api.get(route`/sandboxes/${id}/events`, SandboxEvents);
  if (wantsJson(options)) return printJson(answer);
  const { events, endReason, endDetail, parentID, temporalUrl } = answer;
  printList(events, options, {
    TIME: (event) => formatTime(event.timestamp),
    EVENT: (event) => event.type,
    TOOK: ({ durationMs }) => (durationMs === undefined ? undefined : formatDuration(durationMs)),
    NODE: (event) => event.node,
    KEY: (event) => event.key,
    SUMMARY: ({ summary, error }) => (error ? `${summary} (failed: ${error})` : summary),
  });
  if (parentID) print(`Forked from: ${parentID}`);
  if (endReason) print(`Ended: ${endReason}${endDetail ? ` (${endDetail})` : ''}`);
  if (temporalUrl) print(`Temporal UI: ${temporalUrl}`);
}
