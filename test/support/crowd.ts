// Fills a database with the sandboxes of a month, much faster than they could be started.
import { pairsOf } from '../../db/sandbox-lists.ts';
import { nameHash, OPEN } from '../../db/runs.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { Stats } from '../../db/stats.ts';
import { updateUsageDays } from '../../db/usage-days.ts';
import { derivedId } from '../../domain/ids.ts';
import { uidOf } from '../../domain/sandbox.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';

const SPAN_MS = 28 * 86_400_000;
const AT_ONCE = 1_000;
const HOST = 'elsewhere';

export const crowdId = (at) => derivedId('crowd', String(at));
export const [USUAL_TEMPLATE, RARE_TEMPLATE] = [crowdId('usual'), crowdId('rare')];

/**
 * The oldest five ran out of memory and are of a rare template, so a search that goes by age finds them last. Of the rest,
 * one in ten runs and one in ten is paused. The older half is of the run `first`, and one in ten is a fork of the oldest.
 */
function memberOf(at, count, now) {
  const startedAt = now - Math.round(SPAN_MS * (1 - at / count)) - 60_000;
  const isRare = at < 5;
  const state = isRare ? 'ended' : ({ 8: 'paused', 9: 'running' }[at % 10] ?? 'ended');
  const reason = isRare ? 'out-of-memory' : at % 4 === 0 ? 'timeout' : 'killed';
  const facts = {
    id: crowdId(at),
    templateId: isRare ? RARE_TEMPLATE : USUAL_TEMPLATE,
    templateName: isRare ? 'rare' : 'usual',
    parent: at % 10 === 7 ? crowdId(0) : undefined,
    startedAt: new Date(startedAt).toISOString(),
    resources: { cpuCount: 1, memoryMiB: 512, diskMiB: 1024 },
    metadata: { run: at < count / 2 ? 'first' : 'second', trial: String(at) },
    onTimeout: 'kill',
  };
  const endAt = new Date(now + SPAN_MS).toISOString();
  const end = state === 'ended' ? { reason } : undefined;
  const status = { revision: 1, state, endAt, host: HOST, snapshot: { id: facts.templateId, host: HOST }, end };
  return { facts, status, startedAt, endedAt: end ? startedAt + 60_000 : null };
}

const rowsOf = ({ facts, status, startedAt: started_at, endedAt: ended_at }) => {
  const { id, templateId: template_id, metadata } = facts;
  const [team_id, uid, end_reason] = [DEFAULT_TEAM_ID, uidOf(facts), status.end?.reason ?? null];
  const groups = { team_id, key_name: facts.key, template_id, template_name: facts.templateName };
  const size = { cpus: 1, memory_mib: 512 };
  const { revision, state, host } = status;
  const json = { facts: JSON.stringify(facts), status: JSON.stringify(status) };
  const ancestor_id = facts.parent ?? null;
  return {
    sandboxes: {
      id,
      started_at,
      team_id,
      template_id,
      ancestor_id,
      revision,
      state,
      host,
      ended_at,
      end_reason,
      ...size,
      ...json,
    },
    sandbox_metadata: pairsOf(metadata).map((pair) => ({ sandbox_id: id, started_at, pair })),
    usage_sandboxes: { uid, ...groups, ended_at, end_reason },
    usage_metadata: Object.entries(metadata).map(([name, value]) => ({
      uid,
      name: nameHash(name),
      value: JSON.stringify(value),
    })),
    runs: {
      uid,
      run: started_at,
      ...groups,
      started_at,
      ended_at: state === 'running' ? OPEN : started_at + 60_000,
      ...size,
    },
  };
};

/** No workflow is behind them, so a server deletes the open ones when it next compares its index with Temporal. */
export async function addCrowd(database, count, now = Date.now()) {
  const stats = new Stats(database, new SandboxIndex(database));
  for (let first = 0; first < count; first += AT_ONCE) {
    const members = Array.from({ length: Math.min(AT_ONCE, count - first) }, (_, at) =>
      memberOf(first + at, count, now),
    );
    const rows = members.map(rowsOf);
    await database.transaction(async (db) => {
      for (const table of Object.keys(rows[0]))
        await db
          .insertInto(table)
          .values(rows.flatMap((row) => row[table]))
          .execute();
    });
    for (const [at, { status, startedAt, endedAt }] of members.entries()) {
      stats.noteStart(DEFAULT_TEAM_ID, 100 + ((at * 37) % 400), startedAt);
      if (status.end) stats.noteEnd(DEFAULT_TEAM_ID, status.end.reason, endedAt);
    }
    await stats.flush();
  }
  // As a server does each hour.
  await updateUsageDays(database);
}
