// What sandboxes keep for a time after their ends: their records, and their checkpoints.
import { isId } from '../../domain/names.ts';
import { keptUntil, type Retention, sandboxOfUnnumbered } from '../../domain/timeline/checkpoints.ts';
import { keys } from '../../store/keys.ts';
import { inBatches } from '../../util/streams.ts';
import type { Indexer } from '../indexer.ts';
import { sandboxOfRecord } from './folders.ts';
import type { Marking } from './records.ts';

export interface TimelineMarking extends Marking {
  indexer: Pick<Indexer, 'endTimes'>;
  retention: Retention;
}

/** While the database is down all of them count as open, and the rest of the pass goes on. */
async function endTimes({ indexer, signal }: TimelineMarking, ids: string[]): Promise<Map<string, number>> {
  signal.throwIfAborted();
  if (ids.length === 0) return new Map();
  return indexer.endTimes(ids).catch(() => new Map(ids.map((id) => [id, Infinity])));
}

export async function markRecords(marking: TimelineMarking): Promise<void> {
  const { store, marks, retention } = marking;
  for await (const batch of inBatches(store.list('records/'))) {
    for (const [id, endedAt] of await endTimes(marking, [...new Set(batch.map(sandboxOfRecord))].filter(isId))) {
      if (Date.now() < keptUntil(retention, endedAt).record) marks.add(keys.records(id));
    }
  }
}

/** Marks those of these snapshots that are checkpoints and have not expired. */
export async function markCheckpoints(marking: TimelineMarking, snapshotIds: AsyncIterable<string>): Promise<void> {
  async function* checkpoints(): AsyncGenerator<string> {
    for await (const id of snapshotIds) if (sandboxOfUnnumbered(id)) yield id;
  }
  for await (const batch of inBatches(checkpoints())) {
    const bySandbox = Map.groupBy(batch, (id) => sandboxOfUnnumbered(id) ?? '');
    for (const [id, endedAt] of await endTimes(marking, [...bySandbox.keys()])) {
      if (Date.now() < keptUntil(marking.retention, endedAt).checkpoints)
        marking.marks.addAll({ snapshots: bySandbox.get(id) });
    }
  }
}
