import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { BulkAction } from '../../../domain/bulk.ts';
import { ListedState } from '../../../domain/sandbox.ts';
import { formatDuration } from '../../../util/format.ts';
import { PAGE_SIZE, usePages } from '../../api/hooks.ts';
import { type Listed, Sandboxes as List } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { useQueryParams, useTeamName } from '../../ui/params.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { NONE, SandboxLink, StateBadge, Time } from '../../ui/values.tsx';
import { SandboxActions } from './actions.tsx';
import { BulkButton } from './bulk.tsx';
import { type Filter, FilterBar, useFilter } from './filter.tsx';
import { Pairs } from './pairs.tsx';

const SHOWN_PAIRS = 4;
const COMMANDS = {
  all: 'aenv start base',
  running: 'aenv start base',
  paused: 'aenv pause <id>',
  ended: 'aenv rm <id>',
};

const lifeOf = ({ startedAt, endedAt }: Listed): ReactNode =>
  endedAt ? formatDuration(Math.max(0, Date.parse(endedAt) - Date.parse(startedAt))) : NONE;

function NoSandboxes({ state, pairs, times, template, reason }: Filter): ReactNode {
  if (pairs.length + times.length === 0 && !template && !reason) {
    return <Empty title={state === 'all' ? 'No sandboxes yet' : `No ${state} sandboxes`} command={COMMANDS[state]} />;
  }
  return (
    <Empty title="No sandbox matches" command="aenv start base --metadata trial=17">
      A pair must match exactly, and is set when a sandbox starts. <Link to="/sandboxes">Clear the filter</Link>
    </Empty>
  );
}

export function Sandboxes(): ReactNode {
  const [{ identity }, filter, [params], teamName] = [useSession(), useFilter(), useQueryParams(), useTeamName()];
  const state = filter.state === 'all' ? ListedState.options.join() : filter.state;
  const query = { ...filter.query, state, limit: PAGE_SIZE };
  const [result, paging] = usePages('/v2/sandboxes', List, { query, team: filter.team, mode: 'live' });
  const actions =
    !identity.readOnly &&
    BulkAction.options.map((action) => <BulkButton key={action} action={action} filter={filter} />);
  return (
    <Screen title="Sandboxes" actions={actions}>
      <FilterBar {...filter} />
      <Card>
        <Loaded result={result}>
          {({ body }) =>
            body.length === 0 ? (
              <NoSandboxes {...filter} />
            ) : (
              <Table
                label="Sandboxes"
                rows={body}
                keyOf={({ sandboxID }) => sandboxID}
                columns={[
                  { name: 'Sandbox', cell: ({ sandboxID }) => <SandboxLink id={sandboxID} /> },
                  { name: 'State', cell: (sandbox) => <StateBadge {...sandbox} /> },
                  {
                    name: 'Template',
                    cell: ({ alias, templateID }) => <span className="clipped">{alias ?? templateID}</span>,
                  },
                  identity.teams.length > 1 && { name: 'Team', cell: ({ teamID }) => teamName(teamID) },
                  {
                    name: 'Metadata',
                    kind: 'wide',
                    cell: ({ metadata }) => <Pairs metadata={metadata} params={params} most={SHOWN_PAIRS} />,
                  },
                  { name: 'Started', cell: ({ startedAt }) => <Time at={startedAt} /> },
                  filter.state !== 'running' &&
                    filter.state !== 'paused' && { name: 'Lasted', kind: 'minor', cell: lifeOf },
                  !identity.readOnly && {
                    name: 'Actions',
                    kind: 'actions',
                    cell: (sandbox) => <SandboxActions {...sandbox} />,
                  },
                ]}
              />
            )
          }
        </Loaded>
        <Pager {...paging} names={['Newer', 'Older']} />
      </Card>
    </Screen>
  );
}
