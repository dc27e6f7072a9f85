import type { Services } from '../services.ts';

const PAGE = 1_000;
const STRANGERS_NAMED = 10;

type Collecting = Pick<Services, 'volumes' | 'keyring' | 'logger'>;

/** Removes the folders of a team's deletes and creates that did not finish. Gives the ids that its record had. */
async function finishPending({ volumes, keyring }: Collecting, teamId: string, graceMs: number): Promise<string[]> {
  const { records, hosts } = volumes;
  const record = await records.read(teamId);
  for (const { id, state, since } of record.pending) {
    // Until then a create may be in flight, and its folder may appear after a removal.
    const isDue = since < Date.now() - graceMs;
    if (state === 'creating') {
      if (!isDue) continue;
      // Nobody can write before the commit, so with files it was committed, and the store is from a backup.
      const [usage] = await hosts.call(id, 'volumeUsage', { ids: [id] });
      if (usage && usage.usedBytes > 0) {
        await records.forget(teamId, id);
        continue;
      }
      if (!(await records.abandon(teamId, id))) continue;
    }
    await hosts.call(id, 'removeVolume', { id });
    if (isDue) await records.forget(teamId, id);
  }
  if (!(await keyring.findTeam(teamId))) await records.removeIfEmpty(teamId);
  return [...record.volumes, ...record.pending].map(({ id }) => id);
}

/**
 * No crash leaves a folder that the store has never heard of. Such a one means a store that was restored or is not
 * this folder's, so it is somebody's data, and stays.
 */
async function reportStrangers({ volumes, logger }: Collecting, known: Set<string>, before: number): Promise<void> {
  const strangers: string[] = [];
  for (let after: string | undefined, isLast = false; !isLast;) {
    const page = await volumes.hosts.call('', 'listVolumes', { after, limit: PAGE }, { timeoutMs: 60_000 });
    strangers.push(...page.filter(({ id, createdAt }) => !known.has(id) && createdAt < before).map(({ id }) => id));
    after = page.at(-1)?.id;
    isLast = page.length < PAGE;
  }
  if (strangers.length === 0) return;
  const found = { count: strangers.length, volumes: strangers.slice(0, STRANGERS_NAMED) };
  logger.warn(found, 'garbage collection keeps folders of volumes that the store has no record of');
}

/** The volumes' part of a pass of garbage collection. It never fails, since the next pass does the same work. */
export async function collectVolumes(services: Collecting, graceMs: number): Promise<void> {
  const { volumes, logger } = services;
  const failed = (err: unknown): void => logger.warn({ err }, 'could not collect the garbage of volumes');
  const begunAt = Date.now();
  try {
    if (!(await volumes.hosts.exist())) return;
    const ids = [];
    for (const teamId of await volumes.records.teamIds()) {
      ids.push(await finishPending(services, teamId, graceMs).catch(failed));
    }
    if (ids.every((some) => some !== undefined))
      await reportStrangers(services, new Set(ids.flat()), begunAt - graceMs);
  } catch (error) {
    failed(error);
  }
}
