import { ownerOf, type Team } from '../../domain/teams.ts';
import type { Services } from '../services.ts';

/** So that a team with very many costs no more to ask about. */
const MAX_COUNTED = 1_000;

export interface TemplateCounts {
  templates: number;
  snapshots: number;
  runningBuilds: number;
}

/** What a team would leave behind if it were removed. Templates and snapshots are counted up to 1,000 each. */
export async function countTemplates(
  { catalog, builds }: Pick<Services, 'catalog' | 'builds'>,
  team: Team,
): Promise<TemplateCounts> {
  const page = { teamId: ownerOf(team), limit: MAX_COUNTED };
  // First, since a build that ends meanwhile becomes a template.
  const running = await builds.quota.running(team.id);
  const [built, snapshots] = await Promise.all([catalog.list('built', page), catalog.list('snapshots', page)]);
  return { templates: built.templates.length, snapshots: snapshots.templates.length, runningBuilds: running.length };
}
