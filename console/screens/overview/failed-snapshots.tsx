import type { ReactNode } from 'react';
import { z } from 'zod';
import { FailedSnapshot } from '../../../domain/durability.ts';
import { usePages } from '../../api/hooks.ts';
import { useTeamScope } from '../../ui/params.tsx';
import { Card } from '../../ui/screen.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { SandboxLink, Time } from '../../ui/values.tsx';
import { RetryUpload } from '../retry-upload.tsx';

const Failures = z.array(FailedSnapshot);

/** It takes room only when there is something to do. */
export function FailedSnapshots(): ReactNode {
  const { team, allTeams } = useTeamScope();
  const query = { allTeams, limit: 5 };
  const [{ data, error }, paging] = usePages('/failed-snapshots', Failures, { query, team, mode: 'live' });
  if (error) return <p className="notice warn">Failed snapshots could not be listed. {error.message}</p>;
  if (!data?.body.length && !paging.previous) return null;
  return (
    <Card
      title="Failed snapshots"
      actions={<span className="muted">Only its host has each of these, until an upload succeeds.</span>}
    >
      <Table
        label="Failed snapshots"
        rows={data?.body ?? []}
        keyOf={({ snapshotID }) => snapshotID}
        columns={[
          {
            name: 'Of sandbox',
            cell: ({ sandboxID, snapshotID }) =>
              sandboxID ? <SandboxLink id={sandboxID} /> : <code>{snapshotID}</code>,
          },
          { name: 'Host', cell: ({ node }) => node },
          { name: 'Failed', cell: ({ failedAt }) => <Time at={failedAt} /> },
          { name: 'Error', kind: 'wide', cell: (failure) => <span className="bad">{failure.error}</span> },
          { name: 'Actions', kind: 'actions', cell: ({ snapshotID }) => <RetryUpload id={snapshotID} team={team} /> },
        ]}
      />
      <Pager {...paging} />
    </Card>
  );
}
