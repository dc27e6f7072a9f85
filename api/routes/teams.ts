import { z } from 'zod';
import { DEFAULT_FREE_DISK_MIB } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { derivedUuid } from '../../domain/ids.ts';
import { Resources } from '../../domain/machine.ts';
import { MAX_TIMEOUT_SECONDS } from '../../domain/sandbox.ts';
import { SAMPLE_SECONDS, TimeWindow } from '../../domain/telemetry.ts';
import { retentionDays } from '../../temporal/namespace.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { MAX_DISK_MIB } from '../templates/schemas.ts';

const TEAM_NAME = 'default';
const TEAM_ID = derivedUuid('team', TEAM_NAME);

/** E2B's answer has no word for "no limit". */
const UNLIMITED = 2 ** 31 - 1;

const FIXED_LIMITS = {
  maxLengthHours: MAX_TIMEOUT_SECONDS / 3600,
  maxVcpu: Resources.shape.cpuCount.maxValue ?? UNLIMITED,
  maxRamMb: Resources.shape.memoryMiB.maxValue ?? UNLIMITED,
  diskMb: MAX_DISK_MIB,
  maxFreeDiskSizeMb: MAX_DISK_MIB,
  defaultFreeDiskSizeMb: DEFAULT_FREE_DISK_MIB,
  concurrentTemplateBuilds: UNLIMITED,
  apiTeamRpsList: UNLIMITED,
  apiTeamRpsDelete: UNLIMITED,
};

const Team = z.object({ teamID: z.uuid(), name: z.string(), apiKey: z.string(), isDefault: z.boolean() });
const Moment = z.object({ timestamp: z.iso.datetime(), timestampUnix: z.int() });
const TeamMetric = Moment.extend({ concurrentSandboxes: z.int(), sandboxStartRate: z.number().describe('A second') });
const PeakQuery = TimeWindow.extend({ metric: z.enum(['concurrent_sandboxes', 'sandbox_start_rate']) });

const momentOf = (timestampUnix: number): z.infer<typeof Moment> => ({
  timestamp: new Date(timestampUnix * 1000).toISOString(),
  timestampUnix,
});

function requireTeam(id: string): void {
  if (id === TEAM_ID || id === TEAM_NAME) return;
  throw new AenvError('not-found', `Team ${id.slice(0, 64)} was not found; the only team is "${TEAM_NAME}".`);
}

/** E2B's teams. There is one, which owns everything, so its figures are the fleet's. */
export function teamRoutes({ client, fleet, load }: Services): Route[] {
  async function metricsOf(id: string, window: TimeWindow): Promise<z.infer<typeof TeamMetric>[]> {
    requireTeam(id);
    return (await load.read(window)).map(({ time, running, started }) => ({
      ...momentOf(time),
      concurrentSandboxes: running,
      sandboxStartRate: started / SAMPLE_SECONDS,
    }));
  }

  return [
    route(
      'GET /teams',
      { summary: "List the one team, with the caller's key", answer: z.array(Team) },
      async ({ req }) => [{ teamID: TEAM_ID, name: TEAM_NAME, apiKey: req.get('x-api-key') ?? '', isDefault: true }],
    ),

    route(
      'GET /teams/{id}/metrics',
      { summary: 'Give how many sandboxes ran and started, over time', query: TimeWindow, answer: z.array(TeamMetric) },
      ({ params, query }) => metricsOf(params.id, query),
    ),

    route(
      'GET /teams/{id}/metrics/max',
      { summary: 'Give the peak of one of those', query: PeakQuery, answer: Moment.extend({ value: z.number() }) },
      async ({ params, query: { metric, ...window } }) => {
        const field = metric === 'concurrent_sandboxes' ? 'concurrentSandboxes' : 'sandboxStartRate';
        const [peak] = (await metricsOf(params.id, window)).sort((a, b) => b[field] - a[field]);
        return { ...momentOf(peak?.timestampUnix ?? Math.floor(Date.now() / 1000)), value: peak?.[field] ?? 0 };
      },
    ),

    route(
      'GET /unstable/teams/{id}/limits',
      {
        summary: `Give the most that a request may ask for; ${UNLIMITED} stands for no limit`,
        answer: z.object({ limits: z.record(z.string(), z.int()) }),
      },
      async ({ params }) => {
        requireTeam(params.id);
        const hosts = (await fleet.live()).filter(({ draining }) => !draining);
        const concurrentSandboxes = hosts.reduce((sum, { maxSandboxes = 0 }) => sum + maxSandboxes, 0);
        const eventsTtlDays = Math.floor(await retentionDays(client));
        return { limits: { ...FIXED_LIMITS, concurrentSandboxes, eventsTtlDays } };
      },
    ),

    route(
      'GET /unstable/teams/{id}/status',
      {
        summary: 'Say that the team may use the API, as it always may',
        answer: z.object({ isBanned: z.boolean(), isBlocked: z.boolean(), blockedReason: z.null() }),
      },
      async ({ params }) => {
        requireTeam(params.id);
        return { isBanned: false, isBlocked: false, blockedReason: null };
      },
    ),
  ].flat();
}
