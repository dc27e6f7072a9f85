import { z } from 'zod';
import { listAuditEntries } from '../../db/audit.ts';
import { noUsage, sumUsage, type Usage, type UsageQuery } from '../../db/usage.ts';
import { KeyName, ROOT_KEY } from '../../domain/api-keys.ts';
import { AuditEntry } from '../../domain/audit.ts';
import { AenvError } from '../../domain/errors.ts';
import { Grouping, usageCells, UsageReport, type UsageRow } from '../../domain/usage.ts';
import { toCsv } from '../../util/csv.ts';
import { reachesAllTeams } from '../http/access.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { paged, Paging, Time } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';

const DEFAULT_WINDOW_MS = 30 * 86_400_000;

const ReportQuery = z.object({
  by: Grouping.default('team'),
  since: Time.optional().describe('By default 30 days before until'),
  until: Time.optional().describe('Exclusive. By default, and at the latest, now'),
  format: z.enum(['json', 'csv']).default('json').describe('With csv the answer is text/csv'),
});

const AuditQuery = Paging.extend({
  since: Time.optional(),
  until: Time.optional().describe('Exclusive'),
  key: KeyName.or(z.literal(ROOT_KEY)).optional().describe('Only the calls of the key with this name'),
  nextToken: ListQuery.shape.nextToken,
});

/** To a few milliseconds, which also hides the errors of floating point. */
const rounded = (hours: number): number => Number(hours.toFixed(6));

async function rowsOf({ database, keyring, storage }: Services, query: UsageQuery): Promise<UsageRow[]> {
  const { by, teamId } = query;
  const hasBytes = by === 'team' || by === 'template';
  const [used, stored, teams] = await Promise.all([
    sumUsage(database, query),
    hasBytes ? storage.usage(teamId) : [],
    keyring.teams(),
  ]);
  const names = new Map(teams.map(({ id, name }) => [id, name]));
  const rows = new Map<string, UsageRow>();
  function rowOf(usage: Usage): UsageRow {
    const key = JSON.stringify([usage.teamID, usage.group]);
    const row = rows.get(key) ?? {
      ...usage,
      team: names.get(usage.teamID) ?? null,
      sandboxHours: rounded(usage.sandboxHours),
      cpuHours: rounded(usage.cpuHours),
      memoryGiBHours: rounded(usage.memoryGiBHours),
      storedBytes: hasBytes ? 0 : null,
    };
    rows.set(key, row);
    return row;
  }
  for (const usage of used) rowOf(usage);
  if (by === 'team') for (const id of teamId ? [teamId] : names.keys()) rowOf(noUsage(id, null));
  for (const { teamId: owner, templateId, bytes } of stored) {
    const row = rowOf(noUsage(owner, by === 'template' ? (templateId ?? null) : null));
    row.storedBytes = (row.storedBytes ?? 0) + bytes;
  }
  const labelOf = ({ team, group }: UsageRow): string => `${team} ${group}`;
  return [...rows.values()].sort((a, b) => b.cpuHours - a.cpuHours || (labelOf(a) < labelOf(b) ? -1 : 1));
}

/** Who used what, and who changed what. */
export const usageRoutes = (services: Services): Route[] =>
  [
    route(
      'GET /usage',
      {
        summary: "Add up the team's usage, or with the root key every team's",
        query: ReportQuery,
        answer: UsageReport,
      },
      async ({ query, caller, req, res }) => {
        const until = Math.min(query.until ?? Infinity, Date.now());
        const { by, since = Math.max(0, until - DEFAULT_WINDOW_MS) } = query;
        if (since > until) throw new AenvError('invalid', 'since: must not be after until, or in the future');
        const teamId = reachesAllTeams(caller, req) ? undefined : caller.team.id;
        const rows = await rowsOf(services, { by, teamId, since, until });
        const report = { by, since: new Date(since).toISOString(), until: new Date(until).toISOString(), rows };
        if (query.format === 'csv') res.type('text/csv').send(toCsv(usageCells(report)));
        return report;
      },
    ),

    route(
      'GET /admin/audit',
      {
        summary: 'List administrative changes, the newest first',
        admin: true,
        query: AuditQuery,
        answer: z.array(AuditEntry),
        paged: true,
      },
      async ({ query: { nextToken: after, ...query }, res }) => {
        await services.audit.flush();
        const { entries, next } = await listAuditEntries(services.database, { ...query, after });
        return paged(res, entries, next && `${next.time}-${next.id}`);
      },
    ),
  ].flat();
