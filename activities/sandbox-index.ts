import type { WithEvents } from '../domain/events.ts';
import type { Sandbox, StatusChange } from '../domain/sandbox.ts';
import type { Indexer } from '../fleet/indexer.ts';

export interface IndexActivities {
  /** A local activity. */
  indexSandbox(sandbox: Sandbox & WithEvents): Promise<void>;
  indexStatus(change: StatusChange & WithEvents): Promise<void>;
}

export const createIndexActivities = (indexer: Indexer): IndexActivities => ({
  indexSandbox: ({ facts, ...rest }) => indexer.record({ id: facts.id, startedAt: facts.startedAt, ...rest }, facts),
  indexStatus: (change) => indexer.record(change),
});
