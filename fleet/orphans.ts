import type { Database } from '../db/database.ts';
import { takeTurn } from '../db/meta.ts';
import type { SandboxIndex } from '../db/sandboxes.ts';
import { inParallel } from '../util/streams.ts';
import type { Fleet } from './index.ts';

export const ORPHAN_INTERVAL_MS = 10_000;

export interface OrphanSearchOptions {
  database: Database;
  index: SandboxIndex;
  fleet: Fleet;
}

/**
 * Tells each host what the index says runs there, so that the host asks Temporal only about its other machines. API
 * servers take turns, so this costs a query and a call for each host, however many sandboxes and API servers there are.
 */
export async function searchForOrphans({ database, index, fleet }: OrphanSearchOptions): Promise<void> {
  if (!(await takeTurn(database, 'orphan-search', ORPHAN_INTERVAL_MS))) return;
  await inParallel(await fleet.live(), async (host) =>
    fleet.tryCall(host, 'compareMachines', { ids: await index.runningOn(host.name) }),
  );
}
