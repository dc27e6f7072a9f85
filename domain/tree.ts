// A sandbox's relatives: its forks, and what was started from its checkpoints and snapshots.
import { z } from 'zod';
import { EndReason, ListedState } from './sandbox.ts';

export const MAX_ANCESTORS = 100;

export const TreeNode = z
  .object({
    sandboxID: z.string(),
    state: ListedState,
    endReason: EndReason.optional(),
    startedAt: z.iso.datetime(),
    via: z.enum(['template', 'fork', 'checkpoint', 'snapshot']).describe('What it started from'),
    step: z.int().optional().describe('Of that checkpoint'),
    hasChildren: z.boolean(),
  })
  .meta({ id: 'TreeNode' });
export type TreeNode = z.infer<typeof TreeNode>;

/** `GET /sandboxes/{id}/tree`. */
export const Tree = z.object({
  ancestors: z.array(TreeNode).describe(`The nearest ${MAX_ANCESTORS} whose records are kept, the oldest first`),
  sandbox: TreeNode,
  children: z.array(TreeNode).describe('One page, the oldest first'),
});
export type Tree = z.infer<typeof Tree>;
