import { z } from 'zod';
import { DEFAULT_FREE_DISK_MIB } from '../../domain/builds/record.ts';
import { Resources } from '../../domain/machine.ts';
import { MAX_TIMEOUT_SECONDS } from '../../domain/sandbox.ts';
import { type Caller, type Team } from '../../domain/teams.ts';
import { SAMPLE_SECONDS, TimeWindow } from '../../domain/telemetry.ts';
import { retentionDays } from '../../temporal/namespace.ts';
import { teamNotFound } from '../http/roster.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { MAX_DISK_MIB } from '../templates/schemas.ts';

/** E2B's answer has no word for "no limit". */
const UNLIMITED = 2 ** 31 - 1;

const limitsOf = ({ quotas }: Team): Record<string, number> => ({
  maxLengthHours: Math.max(1, Math.floor(Math.min(quotas.maxTtlSeconds ?? Infinity, MAX_TIMEOUT_SECONDS) / 3600)),
  maxVcpu: Math.min(quotas.maxCpus ?? UNLIMITED, Resources.shape.cpuCount.maxValue ?? UNLIMITED),
  maxRamMb: Math.min(quotas.maxMemoryMB ?? UNLIMITED, Resources.shape.memoryMiB.maxValue ?? UNLIMITED),
  diskMb: MAX_DISK_MIB,
  maxFreeDiskSizeMb: MAX_DISK_MIB,
  defaultFreeDiskSizeMb: DEFAULT_FREE_DISK_MIB,
  concurrentTemplateBuilds: quotas.maxBuilds ?? UNLIMITED,
  apiTeamRpsList: quotas.maxRequestsPerSecond ?? UNLIMITED,
  apiTeamRpsDelete: quotas.maxRequestsPerSecond ?? UNLIMITED,
});

const OwnTeam = z.object({ teamID: z.uuid(), name: z.string(), apiKey: z.string(), isDefault: z.boolean() });
const Moment = z.object({ timestamp: z.iso.datetime(), timestampUnix: z.int() });
const TeamMetric = Moment.extend({ concurrentSandboxes: z.int(), sandboxStartRate: z.number().describe('A second') });
const PeakQuery = TimeWindow.extend({ metric: z.enum(['concurrent_sandboxes', 'sandbox_start_rate']) });

const momentOf = (timestampUnix: number): z.infer<typeof Moment> => ({
  timestamp: new Date(timestampUnix * 1000).toISOString(),
  timestampUnix,
});

/** E2B's routes by which a key reads about its own team. */
export function teamRoutes({ client, fleet, keyring, load }: Services): Route[] {
  async function teamAt(nameOrId: string, { team, isRoot }: Caller): Promise<Team> {
    if (nameOrId === team.id || nameOrId === team.name) return team;
    if (isRoot) return keyring.team(nameOrId);
    throw teamNotFound(nameOrId);
  }

  async function metricsOf({ id }: Team, window: TimeWindow): Promise<z.infer<typeof TeamMetric>[]> {
    return (await load.read(id, window)).map(({ time, running, started }) => ({
      ...momentOf(time),
      concurrentSandboxes: running,
      sandboxStartRate: started / SAMPLE_SECONDS,
    }));
  }

  return [
    route(
      'GET /teams',
      { summary: "List the caller's team, with its key", answer: z.array(OwnTeam) },
      // To E2B's CLI, `isDefault` marks the team that it is to use.
      async ({ caller: { team }, req }) => [
        { teamID: team.id, name: team.name, apiKey: req.get('x-api-key') ?? '', isDefault: true },
      ],
    ),

    route(
      'GET /teams/{id}/metrics',
      { summary: 'Give how many sandboxes ran and started, over time', query: TimeWindow, answer: z.array(TeamMetric) },
      async ({ params, query, caller }) => metricsOf(await teamAt(params.id, caller), query),
    ),

    route(
      'GET /teams/{id}/metrics/max',
      { summary: 'Give the peak of one of those', query: PeakQuery, answer: Moment.extend({ value: z.number() }) },
      async ({ params, query: { metric, ...window }, caller }) => {
        const field = metric === 'concurrent_sandboxes' ? 'concurrentSandboxes' : 'sandboxStartRate';
        const [peak] = (await metricsOf(await teamAt(params.id, caller), window)).sort((a, b) => b[field] - a[field]);
        return { ...momentOf(peak?.timestampUnix ?? Math.floor(Date.now() / 1000)), value: peak?.[field] ?? 0 };
      },
    ),

    route(
      'GET /unstable/teams/{id}/limits',
      {
        summary: `Give the most that a request may ask for; ${UNLIMITED} stands for no limit`,
        answer: z.object({ limits: z.record(z.string(), z.int()) }),
      },
      async ({ params, caller }) => {
        const team = await teamAt(params.id, caller);
        const hosts = (await fleet.live()).filter(({ draining }) => !draining);
        const places = hosts.reduce((sum, { maxSandboxes = 0 }) => sum + maxSandboxes, 0);
        const concurrentSandboxes = Math.min(places, team.quotas.maxSandboxes ?? Infinity);
        const eventsTtlDays = Math.floor(await retentionDays(client));
        return { limits: { ...limitsOf(team), concurrentSandboxes, eventsTtlDays } };
      },
    ),

    route(
      'GET /unstable/teams/{id}/status',
      {
        summary: 'Say that the team may use the API, as it always may',
        answer: z.object({ isBanned: z.boolean(), isBlocked: z.boolean(), blockedReason: z.null() }),
      },
      async ({ params, caller }) => {
        await teamAt(params.id, caller);
        return { isBanned: false, isBlocked: false, blockedReason: null };
      },
    ),
  ].flat();
}
