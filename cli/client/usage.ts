import { AuditEntry } from '../../domain/audit.ts';
import { usageCells, UsageReport, type UsageRow } from '../../domain/usage.ts';
import { toCsv } from '../../util/csv.ts';
import { formatBytes } from '../../util/format.ts';
import { printable } from '../../util/printable.ts';
import type { Api } from './api.ts';
import {
  type Columns,
  formatTime,
  type OutputFormat,
  type OutputOptions,
  printJson,
  printList,
  wantsJson,
} from './output.ts';
import { timeOf } from './times.ts';

interface WindowOptions {
  since?: string;
  until?: string;
}

const windowOf = ({ since, until }: WindowOptions): Record<string, string | undefined> => ({
  since: timeOf('--since', since),
  until: timeOf('--until', until),
});

const pairsOf = (fields: object): string =>
  Object.entries(fields)
    .map(([name, value]) => `${name}=${typeof value === 'string' ? value : JSON.stringify(value)}`)
    .join(' ');

function columnsOf(by: string): Columns<UsageRow> {
  const heading = by.replace(/^\w+/, (word) => word.toUpperCase());
  return {
    TEAM: (row) => row.team ?? row.teamID,
    ...(by !== 'team' && { [printable(heading)]: (row: UsageRow) => row.templateName ?? row.group ?? undefined }),
    RUNS: (row) => row.runs,
    'SANDBOX-HOURS': (row) => row.sandboxHours.toFixed(3),
    'CPU-HOURS': (row) => row.cpuHours.toFixed(3),
    'GIB-HOURS': (row) => row.memoryGiBHours.toFixed(3),
    STORED: ({ storedBytes }) => (storedBytes === null ? undefined : formatBytes(storedBytes)),
    ENDED: (row) => pairsOf(row.ended),
  };
}

export async function usage(
  api: Api,
  { by, output, ...window }: WindowOptions & { by: string; output?: OutputFormat | 'csv' },
): Promise<void> {
  const query = new URLSearchParams({ by });
  for (const [name, time] of Object.entries(windowOf(window))) if (time) query.set(name, time);
  const report = await api.get(`/usage?${query.toString()}`, UsageReport);
  if (output === 'csv') process.stdout.write(toCsv(usageCells(report)));
  else if (wantsJson({ output })) printJson(report);
  else printList(report.rows, { output }, columnsOf(by));
}

export async function audit(api: Api, options: WindowOptions & OutputOptions & { key?: string }): Promise<void> {
  const entries = await api.list('/admin/audit', AuditEntry, { ...windowOf(options), key: options.key });
  printList(entries.reverse(), options, {
    TIME: (entry) => formatTime(entry.timestamp),
    KEY: (entry) => entry.key,
    TEAM: (entry) => entry.team,
    ACTION: (entry) => (entry.failed ? `${entry.action} (failed)` : entry.action),
    SUBJECT: (entry) => entry.subject,
    DETAILS: (entry) => pairsOf(entry.details),
  });
}
