import { setTimeout as sleep } from 'node:timers/promises';
import { AenvError } from '../domain/errors.ts';
import { DEFAULT_TEAM_ID, owns, type Team } from '../domain/teams.ts';
import { REFRESH_MS } from './http/keyring.ts';
import type { Services } from './services.ts';
import { countTemplates } from './templates/counts.ts';

/** What would be lost with the team, each with the way to be rid of it. */
async function holdingsOf(services: Services, team: Team): Promise<string[]> {
  const { index, indexer, quotas, volumes } = services;
  const { id: teamId, name } = team;
  // First, so that a sandbox cannot pass from there to the index unseen.
  const starting = (await indexer.starting()).filter((facts) => owns(team, facts));
  const [load, { sandboxes: paused }, { templates, snapshots, runningBuilds }, stored] = await Promise.all([
    quotas.loadOf(team),
    index.list({ teamId, states: ['paused'], metadata: {}, order: 'asc', limit: 1 }),
    countTemplates(services, team),
    volumes.list(team),
  ]);
  const exports = (await services.exports.list(team)).filter(({ state, archive }) => state === 'running' || archive);
  const holdings: [count: number, what: string][] = [
    [starting.length + load.sandboxes + paused.length, `sandboxes (\`aenv team kill ${name}\`)`],
    [exports.length, `exports or their archives (\`AENV_TEAM=${name} aenv export ls\`)`],
    [templates + runningBuilds, `templates or builds (\`AENV_TEAM=${name} aenv template ls\`)`],
    [snapshots, `snapshots (\`AENV_TEAM=${name} aenv snapshot ls\`)`],
    [stored.length, `volumes (\`AENV_TEAM=${name} aenv volume ls\`)`],
  ];
  return holdings.flatMap(([count, what]) => (count > 0 ? what : []));
}

async function requireEmpty(services: Services, team: Team): Promise<void> {
  const holdings = await holdingsOf(services, team);
  if (holdings.length === 0) return;
  throw new AenvError('conflict', `Team ${team.name} still has ${holdings.join(', ')}; delete those first.`);
}

/** Removes a team that has no data left, with its keys, secrets and webhooks. Safe to repeat after a failure. */
export async function removeTeam(services: Services, team: Team): Promise<void> {
  const { keyring, secrets, storage, volumes, webhooks } = services;
  if (team.id === DEFAULT_TEAM_ID) throw new AenvError('invalid', `The team ${team.name} cannot be removed.`);
  await requireEmpty(services, team);
  // Its clients may still be at work, so it is closed on every API server and looked at again.
  await keyring.changeTeam(team.id, { quotas: { maxSandboxes: 0, maxBuilds: 0, maxStoredBytes: 0 } });
  await sleep(2 * REFRESH_MS);
  try {
    await volumes.records.abandonAll(team.id);
    await requireEmpty(services, team);
  } catch (error) {
    const { maxSandboxes = null, maxBuilds = null, maxStoredBytes = null } = team.quotas;
    await keyring.changeTeam(team.id, { quotas: { maxSandboxes, maxBuilds, maxStoredBytes } });
    throw error;
  }
  await Promise.all([
    secrets.deleteAll(team.id),
    webhooks.removeTeam(team.id),
    storage.forget(team.id),
    volumes.records.removeIfEmpty(team.id),
    services.exports.records.removeTeam(team.id),
  ]);
  // Last, so that a crash leaves a team to remove again, and nothing without an owner.
  await keyring.removeTeam(team);
}
