import type { Database } from '../db/database.ts';
import { replaceFailedUploads } from '../db/failed-uploads.ts';
import { takeTurn } from '../db/meta.ts';
import type { SandboxIndex } from '../db/sandboxes.ts';
import type { Stats } from '../db/stats.ts';
import type { HostReport } from '../domain/hosts/host.ts';
import { teamIdOf } from '../domain/teams.ts';
import { inParallel } from '../util/streams.ts';
import { originOf } from './gc/schemas.ts';
import type { Fleet } from './index.ts';

/** With a call every 5 s, each step of the shortest range gets a sample. */
const INTERVAL_MS = 9_000;

export interface FleetSamplerOptions {
  database: Database;
  index: SandboxIndex;
  stats: Stats;
  fleet: Fleet;
}

/** API servers take turns to ask the hosts, so that no request for the fleet's figures has to. */
export async function sampleFleet({ database, index, stats, fleet }: FleetSamplerOptions): Promise<void> {
  await stats.flush();
  if (!(await takeTurn(database, 'fleet-sample', INTERVAL_MS))) return;
  const reports = new Map<string, HostReport>();
  const silent: string[] = [];
  // Not through `Fleet.tryCall`, since a look at a host must not change where sandboxes go.
  const ask = (await fleet.live()).map((host) =>
    fleet.channel.call(host, 'report', {}).then(
      (report) => void reports.set(host.name, report),
      () => void silent.push(host.name),
    ),
  );
  await Promise.all(ask);
  await stats.sample(reports);
  const failures = [...reports].flatMap(([host, { failedUploads = [] }]) =>
    failedUploads.map((failure) => ({ host, ...failure })),
  );
  const rows = await inParallel(failures, async ({ host, snapshotId, error, at }) => {
    const facts = (await index.find(originOf(snapshotId).maker))?.facts;
    return {
      snapshot_id: snapshotId,
      host,
      team_id: facts ? teamIdOf(facts) : null,
      sandbox_id: facts?.id ?? null,
      // PostgreSQL stores no NUL.
      error: error.replaceAll('\0', ''),
      failed_at: at,
    };
  });
  await replaceFailedUploads(database, rows, silent);
}
