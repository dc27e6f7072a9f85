import { z } from 'zod';
import { isAskedFor } from '../../domain/sandbox.ts';
import { isKind } from '../../domain/errors.ts';
import type { SandboxEvent, SandboxEvents } from '../../domain/history.ts';
import { SandboxLogEntry } from '../../domain/telemetry.ts';
import type { Step } from '../../domain/timeline/steps.ts';
import { type Route, route } from '../http/route.ts';
import { sandboxEvents } from '../sandboxes/events.ts';
import { sandboxNotFound } from '../sandboxes/reads.ts';
import type { Services } from '../services.ts';
import { Count, LogsQuery } from '../templates/schemas.ts';
import { pageOfLog } from './log-pages.ts';

const MAX_LOG_PAGE = 1000;
const LOGGED_STEPS = 1000;
const LOGGED_COMMAND_LENGTH = 512;

const LinesQuery = z.object({
  start: Count.optional().describe('Inclusive, in milliseconds since 1970'),
  limit: Count.default(MAX_LOG_PAGE),
});
const EntriesQuery = LogsQuery.extend({
  limit: Count.max(MAX_LOG_PAGE).default(MAX_LOG_PAGE),
  search: z.string().max(256).optional().describe('A part of the message or of a field'),
});

const Line = z.object({ timestamp: z.iso.datetime(), line: z.string().describe('The entry as one JSON object') });

/** A failure has an entry of its own, at its own time, so that a client that follows the log sees it. */
function entriesOf(event: SandboxEvent, { endReason, endDetail }: SandboxEvents): SandboxLogEntry[] {
  const { type, timestamp, summary, node, durationMs = 0, error } = event;
  const fields = { logger: 'lifecycle', event: type, ...(node && { node }) };
  if (type === 'end') {
    const level = endReason && isAskedFor(endReason) ? 'info' : 'error';
    return [{ timestamp, level, message: summary, fields: { ...fields, ...(endDetail && { detail: endDetail }) } }];
  }
  const begun: SandboxLogEntry = { timestamp, level: 'info', message: summary, fields };
  if (error === undefined) return [begun];
  const failedAt = new Date(Date.parse(timestamp) + durationMs).toISOString();
  return [begun, { timestamp: failedAt, level: 'error', message: `${summary}: ${error}`, fields }];
}

function entriesOfStep({
  pid,
  number,
  startedAt,
  endedAt,
  user = '',
  command = '',
  exitCode,
  error,
  cause,
}: Step): SandboxLogEntry[] {
  if (pid === undefined) return [];
  const fields = { logger: 'process', pid: String(pid), step: String(number) };
  const entry = (at: number, level: SandboxLogEntry['level'], message: string, more: object): SandboxLogEntry => ({
    timestamp: new Date(at).toISOString(),
    level,
    message,
    fields: { ...fields, ...more },
  });
  const started = entry(startedAt, 'info', 'Command started', {
    user,
    command: command.slice(0, LOGGED_COMMAND_LENGTH),
  });
  if (endedAt === undefined) return [started];
  const status = error ?? (exitCode === 0 ? 'exit status 0' : (cause ?? 'unknown'));
  return [started, entry(endedAt, exitCode === 0 ? 'info' : 'warn', 'Command ended', { status })];
}

/** A sandbox's log: its life from Temporal, and its commands from its record. Either may expire before the other. */
export function logRoutes({ client, timeline }: Services): Route[] {
  async function commandsOf(id: string): Promise<SandboxLogEntry[] | undefined> {
    const sandbox = await timeline.find(id);
    if (!sandbox?.hasRecord) return undefined;
    const record = await timeline.recordOf(sandbox);
    const first = Math.max(1, record.stepCount - LOGGED_STEPS + 1);
    return (await timeline.steps(sandbox, record, first, record.stepCount)).flatMap(entriesOfStep);
  }

  async function logOf(id: string): Promise<SandboxLogEntry[]> {
    const life = await sandboxEvents(client, id, undefined).catch((error: unknown) => {
      if (!isKind(error, 'not-found')) throw error;
    });
    const commands = await commandsOf(id);
    if (!life && !commands) throw sandboxNotFound(id);
    return [...(life?.events.flatMap((event) => entriesOf(event, life)) ?? []), ...(commands ?? [])].sort(
      (a, b) => Date.parse(a.timestamp) - Date.parse(b.timestamp),
    );
  }

  return [
    route(
      'GET /v2/sandboxes/{id}/logs',
      {
        summary: "Give a sandbox's log, also after its end",
        query: EntriesQuery,
        answer: z.object({ logs: z.array(SandboxLogEntry) }),
      },
      async ({ params, query: { search = '', ...page } }) => {
        const matches = ({ message, fields }: SandboxLogEntry): boolean =>
          [message, ...Object.values(fields)].some((text) => text.includes(search));
        return { logs: pageOfLog((await logOf(params.id)).filter(matches), page) };
      },
    ),

    route(
      'GET /sandboxes/{id}/logs',
      {
        summary: "Give a sandbox's log, also as lines",
        query: LinesQuery,
        answer: z.object({ logs: z.array(Line), logEntries: z.array(SandboxLogEntry) }),
      },
      async ({ params, query: { start, limit } }) => {
        const logEntries = pageOfLog(await logOf(params.id), { cursor: start, limit, direction: 'forward' });
        const logs = logEntries.map(({ timestamp, level, message, fields }) => ({
          timestamp,
          line: JSON.stringify({ level, message, ...fields }),
        }));
        return { logs, logEntries };
      },
    ),
  ].flat();
}
