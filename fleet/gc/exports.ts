// What exports keep: a snapshot while they run, and an archive until they expire.
import { Exports, TeamExports, unexpired } from '../../store/exports.ts';
import { keys } from '../../store/keys.ts';
import { forEach } from '../../util/streams.ts';
import { settledExport } from '../exports.ts';
import { idOf } from './folders.ts';
import type { WorkflowMarking } from './workflows.ts';

export async function markExports({ client, store, marks, doubts, signal, tally }: WorkflowMarking): Promise<void> {
  const records = new Exports(store);
  await forEach(store.list(keys.allExports), signal, async (key) => {
    const teamId = idOf(key);
    const record = await doubts.read(store, key, TeamExports, () => doubts.keepFolder('archives/'));
    if (!record) return;
    const live = unexpired(record.exports);
    for (const known of live) {
      const each = await settledExport(client, records, teamId, known);
      tally?.addExport(teamId, each);
      if (each.archive) marks.add(keys.archive(each.id, each.archive.id));
      if (each.state !== 'running') continue;
      marks.add(keys.manifest(each.snapshot.id));
      for await (const archive of store.list(keys.archives(each.id))) marks.add(archive);
    }
    if (live.length < record.exports.length) await records.prune(teamId);
  });
}
