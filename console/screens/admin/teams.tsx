import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { z } from 'zod';
import { DEFAULT_TEAM_ID, ListedTeam } from '../../../domain/teams.ts';
import { formatBytes } from '../../../util/format.ts';
import { route } from '../../api/client.ts';
import { useGet } from '../../api/hooks.ts';
import { Confirm } from '../../ui/confirm.tsx';
import { Opener } from '../../ui/dialog.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Table } from '../../ui/table.tsx';
import { formatMiB, Meter } from '../../ui/values.tsx';
import { TeamDialog } from './team-dialog.tsx';

const TeamList = z.array(ListedTeam);

const actionsOf = (team: ListedTeam): ReactNode => (
  <div className="row end">
    <Opener name="Quotas" label={`Quotas of ${team.name}`}>
      {(close) => <TeamDialog team={team} close={close} />}
    </Opener>
    {team.teamID !== DEFAULT_TEAM_ID && (
      <Confirm
        name="Remove"
        subject={team.name}
        change={(api) => api.fetch(route`/admin/teams/${team.teamID}`, { method: 'DELETE' })}
      >
        Its keys, secrets and webhooks go with it. A team that still has a sandbox, a template or a snapshot is not
        removed.
      </Confirm>
    )}
  </div>
);

export function Teams(): ReactNode {
  const result = useGet('/admin/teams', TeamList, { mode: 'live' });
  const add = (
    <Opener name="Add a team" className="primary">
      {(close) => <TeamDialog close={close} />}
    </Opener>
  );
  return (
    <Screen title="Teams" actions={add}>
      <Card>
        <Loaded result={result}>
          {(teams) => (
            <>
              <Table
                label="Teams"
                rows={teams}
                keyOf={({ teamID }) => teamID}
                columns={[
                  {
                    name: 'Team',
                    kind: 'wide',
                    cell: ({ name }) => <Link to={route`/sandboxes?team=${name}`}>{name}</Link>,
                  },
                  {
                    name: 'Running',
                    cell: ({ use, quotas }) => <Meter used={use.sandboxes} limit={quotas.maxSandboxes} />,
                  },
                  { name: 'CPUs', cell: ({ use, quotas }) => <Meter used={use.cpus} limit={quotas.maxCpus} /> },
                  {
                    name: 'Memory',
                    cell: ({ use, quotas }) => (
                      <Meter used={use.memoryMB} limit={quotas.maxMemoryMB} format={formatMiB} />
                    ),
                  },
                  {
                    name: 'Stored',
                    cell: ({ use, quotas }) => (
                      <Meter used={use.storedBytes} limit={quotas.maxStoredBytes} format={formatBytes} />
                    ),
                  },
                  { name: 'Actions', kind: 'actions', cell: actionsOf },
                ]}
              />
              {teams.length === 1 && (
                <Empty title="Everything belongs to default" command="aenv team add research --max-sandboxes 200">
                  A team has its own keys, data and quotas.
                </Empty>
              )}
            </>
          )}
        </Loaded>
      </Card>
    </Screen>
  );
}
