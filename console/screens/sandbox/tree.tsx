import { type ReactNode, useState } from 'react';
import { Link } from 'react-router';
import { Tree, type TreeNode } from '../../../domain/tree.ts';
import { route } from '../../api/client.ts';
import { PAGE_SIZE, useGet, usePages } from '../../api/hooks.ts';
import type { Summary } from '../../api/schemas.ts';
import { Icon } from '../../ui/icons.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager } from '../../ui/table.tsx';
import { SandboxLink, StateBadge, Time } from '../../ui/values.tsx';

/** So many generations above a sandbox are opened with their other children. Each costs a call. */
const OPENED_ANCESTORS = 5;

interface BranchProps {
  node: TreeNode;
  parentId?: string;
  /** What lies between this node and the sandbox of the screen, with that one last. Undefined off that line. */
  line?: TreeNode[];
}

function Origin({ node: { via, step }, parentId }: BranchProps): ReactNode {
  if (step === undefined) return via === 'fork' ? 'fork' : `from a ${via}`;
  const words = step === 0 ? 'from the start' : `from step ${step}`;
  return parentId && step > 0 ? (
    <Link to={route`/sandboxes/${parentId}?from=${step}&step=${step}`}>{words}</Link>
  ) : (
    words
  );
}

function Children({ node: { sandboxID: id }, line }: BranchProps): ReactNode {
  const [result, paging] = usePages(route`/sandboxes/${id}/tree`, Tree, { query: { limit: PAGE_SIZE }, mode: 'live' });
  const [next, ...below] = line ?? [];
  return (
    <Loaded result={result}>
      {({ body: { children } }) => {
        // The line to the screen's sandbox is shown on whichever page its next node is.
        const isListed = !next || children.some(({ sandboxID }) => sandboxID === next.sandboxID);
        return (
          <>
            <ul>
              {(isListed ? children : [next, ...children]).map((child) => (
                <Branch
                  key={child.sandboxID}
                  node={child}
                  parentId={id}
                  line={child.sandboxID === next?.sandboxID ? below : undefined}
                />
              ))}
            </ul>
            <Pager {...paging} />
          </>
        );
      }}
    </Loaded>
  );
}

function Branch(props: BranchProps): ReactNode {
  const { node, line } = props;
  const [isOpen, setOpen] = useState(line !== undefined);
  return (
    <li>
      <div className="node" aria-current={line?.length === 0 || undefined}>
        {node.hasChildren ? (
          <button
            className="quiet"
            aria-expanded={isOpen}
            aria-label={`What started from ${node.sandboxID}`}
            onClick={() => setOpen(!isOpen)}
          >
            <Icon name="chevron" />
          </button>
        ) : (
          <span className="leaf" />
        )}
        <SandboxLink id={node.sandboxID} />
        <StateBadge {...node} />
        <span className="muted">
          <Origin {...props} /> · <Time at={node.startedAt} />
        </span>
      </div>
      {isOpen && node.hasChildren && <Children {...props} />}
    </li>
  );
}

function commandToFork({ sandboxID: id, state, checkpoints }: Summary): string | undefined {
  if (state !== 'ended') return `aenv fork ${id}`;
  return checkpoints === 'kept' ? `aenv start ${id}@0` : undefined;
}

function Family({ ancestors, sandbox, command }: Tree & { command?: string }): ReactNode {
  if (ancestors.length === 0 && !sandbox.hasChildren) {
    return (
      <Empty title="No forks" command={command}>
        Its forks appear here, and the sandboxes that start from its checkpoints and snapshots.
      </Empty>
    );
  }
  const [top, ...line] = [...ancestors.slice(-OPENED_ANCESTORS), sandbox];
  return (
    <div className="tree">
      {ancestors.length > OPENED_ANCESTORS && (
        <Link to={route`/sandboxes/${top.sandboxID}/forks`}>Earlier generations</Link>
      )}
      <ul aria-label="Fork tree">
        <Branch node={top} line={line} />
      </ul>
    </div>
  );
}

export function ForkTree({ sandbox }: { sandbox: Summary }): ReactNode {
  const result = useGet(route`/sandboxes/${sandbox.sandboxID}/tree`, Tree, { query: { limit: 1 }, mode: 'live' });
  return (
    <Card>
      <Loaded result={result}>{(tree) => <Family {...tree} command={commandToFork(sandbox)} />}</Loaded>
    </Card>
  );
}
