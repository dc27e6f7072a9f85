import { z } from 'zod';
import { EndReason } from './sandbox.ts';
import { TeamId, TeamName } from './teams.ts';

/** A longer value of metadata is cut, so that a report has a bounded size. */
export const MAX_GROUP_LENGTH = 256;

export const METADATA_GROUPING = 'metadata.';

export const Grouping = z
  .string()
  .max(1024)
  .regex(/^(team|key|template|metadata\.[\s\S]+)$/, 'must be team, key, template or metadata.<key>');

export const UsageRow = z.object({
  teamID: TeamId,
  team: TeamName.nullable().describe('Null once the team has been removed'),
  group: z.string().nullable().describe("The key's name, the template's id or the metadata's value, if there is one"),
  templateName: z.string().optional(),
  runs: z.int().describe('From a start or a resume to a pause or the end. Those that overlap the window'),
  sandboxHours: z.number(),
  cpuHours: z.number(),
  memoryGiBHours: z.number(),
  ended: z.partialRecord(EndReason, z.int()).describe('The sandboxes that ended in the window, by their reason'),
  storedBytes: z.int().nullable().describe('Now, whatever the window. Only by team and by template'),
});
export type UsageRow = z.infer<typeof UsageRow>;

/** `GET /usage`. No row spans two teams. */
export const UsageReport = z
  .object({ by: z.string(), since: z.iso.datetime(), until: z.iso.datetime(), rows: z.array(UsageRow) })
  .meta({ id: 'UsageReport' });
export type UsageReport = z.infer<typeof UsageReport>;

/** A header, and then the rows, with a column for each end reason. */
export function usageCells({ by, rows }: UsageReport): (string | number | null | undefined)[][] {
  const groupOf = ({ group, templateName }: Pick<UsageRow, 'group' | 'templateName'>): (string | null | undefined)[] =>
    by === 'team' ? [] : by === 'template' ? [group, templateName] : [group];
  const figures = ['runs', 'sandboxHours', 'cpuHours', 'memoryGiBHours', 'storedBytes'] as const;
  const reasons = EndReason.options;
  return [
    ['teamID', 'team', ...groupOf({ group: by, templateName: 'templateName' }), ...figures, ...reasons],
    ...rows.map((row) => [
      row.teamID,
      row.team,
      ...groupOf(row),
      ...figures.map((name) => row[name]),
      ...reasons.map((reason) => row.ended[reason] ?? 0),
    ]),
  ];
}
