import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { z } from 'zod';
import { route, searchOf } from '../../api/client.ts';
import { PAGE_SIZE, usePages } from '../../api/hooks.ts';
import { Snapshot, Template } from '../../api/schemas.ts';
import { TeamPicker, useTeamScope } from '../../ui/params.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { Badge, BuildBadge, DurabilityBadge, formatSize, NONE, SandboxLink, Time } from '../../ui/values.tsx';
import { RetryUpload } from '../retry-upload.tsx';

const TemplateList = z.array(Template);
const SnapshotList = z.array(Snapshot);
const QUERY = { limit: PAGE_SIZE };

export function Templates(): ReactNode {
  const { team } = useTeamScope();
  const [result, paging] = usePages('/v2/templates', TemplateList, { query: QUERY, team, mode: 'live' });
  const nameOf = ({ templateID, aliases, public: isPublic }: Template): ReactNode => (
    <div className="row">
      <Link to={route`/templates/${templateID}` + searchOf({ team })}>{aliases[0] ?? templateID}</Link>
      {isPublic && <Badge tone="info">public</Badge>}
    </div>
  );
  return (
    <Screen title="Templates" actions={<TeamPicker single />}>
      <Card>
        <Loaded result={result}>
          {({ body }) =>
            body.length === 0 ? (
              <Empty title="No templates yet" command="aenv pull ubuntu:22.04 --name ubuntu">
                Any OCI image, Dockerfile or Compose stack can be one.
              </Empty>
            ) : (
              <Table
                label="Templates"
                rows={body}
                keyOf={({ templateID }) => templateID}
                columns={[
                  { name: 'Template', cell: nameOf },
                  { name: 'Build', cell: ({ buildStatus }) => <BuildBadge status={buildStatus} /> },
                  { name: 'Source', kind: 'wide', cell: ({ source }) => (source ? <code>{source}</code> : NONE) },
                  { name: 'Size', cell: formatSize },
                  { name: 'Updated', cell: ({ updatedAt }) => <Time at={updatedAt} /> },
                ]}
              />
            )
          }
        </Loaded>
        <Pager {...paging} />
      </Card>
    </Screen>
  );
}

export function Snapshots(): ReactNode {
  const { team } = useTeamScope();
  const [result, paging] = usePages('/snapshots', SnapshotList, { query: QUERY, team, mode: 'live' });
  const nameOf = ({ snapshotID }: Snapshot): ReactNode => (
    <Link to={route`/snapshots/${snapshotID.replace(/:[^:]*$/, '')}` + searchOf({ team })}>{snapshotID}</Link>
  );
  return (
    <Screen title="Snapshots" actions={<TeamPicker single />}>
      <Card>
        <Loaded result={result}>
          {({ body }) =>
            body.length === 0 ? (
              <Empty title="No snapshots yet" command="aenv snapshot create <id> --name warm">
                A snapshot saves a sandbox with its processes, as a template.
              </Empty>
            ) : (
              <Table
                label="Snapshots"
                rows={body}
                keyOf={({ snapshotID }) => snapshotID}
                columns={[
                  { name: 'Snapshot', kind: 'wide', cell: nameOf },
                  { name: 'Durability', cell: (snapshot) => <DurabilityBadge {...snapshot} /> },
                  { name: 'Of sandbox', cell: ({ sandboxID }) => (sandboxID ? <SandboxLink id={sandboxID} /> : NONE) },
                  { name: 'Size', cell: formatSize },
                  { name: 'Taken', cell: ({ createdAt }) => <Time at={createdAt} /> },
                  {
                    name: 'Actions',
                    kind: 'actions',
                    cell: ({ snapshotID, durability }) =>
                      durability === 'failed' && <RetryUpload id={snapshotID} team={team} />,
                  },
                ]}
              />
            )
          }
        </Loaded>
        <Pager {...paging} />
      </Card>
    </Screen>
  );
}
