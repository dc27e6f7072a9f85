import { z } from 'zod';
import { TeamId, TeamName } from './teams.ts';

/** An item of `GET /admin/audit`. */
export const AuditEntry = z
  .object({
    timestamp: z.iso.datetime(),
    key: z.string().describe('The name of the key that made the call'),
    team: TeamName.describe('The team that the key acted for'),
    teamID: TeamId,
    action: z.string().describe('The route, such as DELETE /keys/{name}'),
    subject: z.string().describe("What the path names, or else the body's name"),
    details: z.record(z.string(), z.unknown()).describe('The fields that were sent, with text hidden, and any new id'),
    failed: z.boolean().describe('The server failed, so the change may or may not have been made'),
  })
  .meta({ id: 'AuditEntry' });
export type AuditEntry = z.infer<typeof AuditEntry>;
