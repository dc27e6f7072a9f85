import { ancestorOf, ClientState, type Sandbox, type SandboxFacts } from '../../domain/sandbox.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { MAX_ANCESTORS, Tree, type TreeNode } from '../../domain/tree.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { tokenOf } from './list-filter.ts';
import { paged } from './paging.ts';
import { ListQuery } from './sandbox-schemas.ts';

function originOf({ parent, source }: SandboxFacts): Pick<TreeNode, 'via' | 'step'> {
  if (parent) return { via: 'fork' };
  if (!source) return { via: 'template' };
  return { via: source.step === undefined ? 'snapshot' : 'checkpoint', step: source.step };
}

export function treeRoutes({ index, settings, timeline, views }: Services): Route[] {
  async function ancestorsOf(sandbox: Sandbox): Promise<Sandbox[]> {
    const ancestors: Sandbox[] = [];
    for (let id = ancestorOf(sandbox.facts); id !== undefined && ancestors.length < MAX_ANCESTORS;) {
      const above = await timeline.find(id);
      if (!above?.hasRecord || teamIdOf(above.facts) !== teamIdOf(sandbox.facts)) break;
      ancestors.unshift(above);
      id = ancestorOf(above.facts);
    }
    return ancestors;
  }

  function nodeOf(sandbox: Sandbox, hasChildren: boolean): TreeNode {
    const { sandboxID, state, endReason, startedAt } = views.listed(sandbox);
    return { sandboxID, state, endReason, startedAt, ...originOf(sandbox.facts), hasChildren };
  }

  return route(
    'GET /sandboxes/{id}/tree',
    {
      summary: 'List the sandboxes that this one comes from, and those that come from it',
      query: ListQuery.pick({ limit: true, nextToken: true }),
      answer: Tree,
      paged: true,
    },
    async ({ params: { id }, query: { limit, nextToken: after }, res }) => {
      const sandbox = await timeline.get(id);
      const [ancestors, { sandboxes: children, next }] = await Promise.all([
        ancestorsOf(sandbox),
        index.list({
          ancestorId: id,
          teamId: teamIdOf(sandbox.facts),
          states: ClientState.options,
          ended: { from: Date.now() - settings.recordKeepSeconds * 1000 },
          metadata: {},
          order: 'asc',
          limit,
          after,
        }),
      ]);
      const parents = await index.withDescendants([id, ...children.map(({ facts }) => facts.id)]);
      const tree = {
        ancestors: ancestors.map((each) => nodeOf(each, true)),
        sandbox: nodeOf(sandbox, parents.has(id)),
        children: children.map((each) => nodeOf(each, parents.has(each.facts.id))),
      };
      return paged(res, tree, tokenOf(next));
    },
  );
}
