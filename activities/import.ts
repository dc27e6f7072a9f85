import { Context } from '@temporalio/activity';
import { ApplicationFailure } from '@temporalio/common';
import { type ImportInput, type ImportProgress, nothingImported } from '../domain/builds/import.ts';

const HEARTBEAT_MS = 1_000;
/** An import can hold its slot for days, and all teams' activities share the slots. So the others wait in Temporal. */
const MAX_RUNNING = { all: 200, ofTeam: 4 };

export interface ImportActivities {
  /** Its heartbeats carry its progress. A retry skips the images that have their templates. */
  pullImages(input: ImportInput): Promise<ImportProgress>;
}

/** Counts in `progress` as it goes. */
export type PullAll = (input: ImportInput, progress: ImportProgress, signal: AbortSignal) => Promise<void>;

export function createImportActivities(pullAll: PullAll): ImportActivities {
  const running = new Set<ImportInput>();
  return {
    async pullImages(input) {
      const context = Context.current();
      const progress = nothingImported(input.total);
      const ofTeam = [...running].filter(({ teamId }) => teamId === input.teamId);
      if (running.size >= MAX_RUNNING.all || ofTeam.length >= MAX_RUNNING.ofTeam) {
        const waitingFor = 'Other imports have to end first.';
        context.heartbeat({ ...progress, waitingFor });
        throw ApplicationFailure.create({ message: waitingFor, category: 'BENIGN' });
      }
      running.add(input);
      const timer = setInterval(() => context.heartbeat({ ...progress, failures: [] }), HEARTBEAT_MS);
      try {
        await pullAll(input, progress, context.cancellationSignal);
        return progress;
      } finally {
        clearInterval(timer);
        running.delete(input);
      }
    },
  };
}
