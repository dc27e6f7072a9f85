import { type ReactNode, useState } from 'react';
import { z } from 'zod';
import { EndReason, isAskedFor } from '../../../domain/sandbox.ts';
import { METADATA_GROUPING, UsageReport, type UsageRow } from '../../../domain/usage.ts';
import { formatBytes } from '../../../util/format.ts';
import { printable } from '../../../util/printable.ts';
import { PAGE_SIZE, useRead } from '../../api/hooks.ts';
import { textIn } from '../../ui/dialog.tsx';
import { Download } from '../../ui/download.tsx';
import { Choices, TeamPicker, useQueryParams, useTeamScope } from '../../ui/params.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { formatCount, NONE } from '../../ui/values.tsx';

const Days = z.enum(['1', '7', '30']).catch('1');
const DAY_MS = 86_400_000;
const NAMES: Partial<Record<string, string>> = { team: 'Team', key: 'Key', template: 'Template' };

function failuresOf({ ended }: UsageRow): ReactNode {
  const count = EndReason.options.reduce((sum, reason) => sum + (isAskedFor(reason) ? 0 : (ended[reason] ?? 0)), 0);
  return <span className={count > 0 ? 'bad' : undefined}>{formatCount(count)}</span>;
}

const groupOf = ({ group, templateName }: UsageRow): ReactNode =>
  group === null ? NONE : printable(templateName ?? group);
const hours = (value: number): string =>
  value.toLocaleString('en', { minimumFractionDigits: 2, maximumFractionDigits: 2 });

function Report({ by, rows }: UsageReport): ReactNode {
  const [first, setFirst] = useState(0);
  if (rows.every(({ runs, storedBytes }) => runs === 0 && !storedBytes)) {
    return <Empty title="Nothing ran in this time" command="aenv start base" />;
  }
  return (
    <>
      <Table
        label="Usage"
        rows={rows.slice(first, first + PAGE_SIZE)}
        keyOf={({ teamID, group }) => JSON.stringify([teamID, group])}
        columns={[
          by !== 'team' && { name: NAMES[by] ?? printable(by), kind: 'wide', cell: groupOf },
          { name: 'Team', kind: by === 'team' ? 'wide' : undefined, cell: ({ team }) => team ?? 'removed' },
          { name: 'Runs', kind: 'number', cell: ({ runs }) => formatCount(runs) },
          { name: 'Sandbox hours', kind: 'number', cell: ({ sandboxHours }) => hours(sandboxHours) },
          { name: 'CPU hours', kind: 'number', cell: ({ cpuHours }) => hours(cpuHours) },
          { name: 'GiB hours', kind: 'number', cell: ({ memoryGiBHours }) => hours(memoryGiBHours) },
          { name: 'Platform failures', kind: 'number', cell: failuresOf },
          (by === 'team' || by === 'template') && {
            name: 'Stored now',
            kind: 'number',
            cell: ({ storedBytes }) => formatBytes(storedBytes ?? 0),
          },
        ]}
      />
      <Pager
        previous={first > 0 ? () => setFirst(first - PAGE_SIZE) : undefined}
        next={first + PAGE_SIZE < rows.length ? () => setFirst(first + PAGE_SIZE) : undefined}
      />
    </>
  );
}

export function Usage(): ReactNode {
  const [[params, change], { team }] = [useQueryParams(), useTeamScope()];
  const [by, days] = [params.get('by') ?? 'team', Days.parse(params.get('days'))];
  const result = useRead(
    ['usage', by, days, team],
    (api, signal) => {
      const since = new Date(Date.now() - Number(days) * DAY_MS).toISOString();
      return api.json('/usage', UsageReport, { query: { by, since }, team, signal });
    },
    { mode: 'costly' },
  );
  const { since, until } = result.data ?? {};
  const metadataKey = by.startsWith(METADATA_GROUPING) ? by.slice(METADATA_GROUPING.length) : '';
  const actions = (
    <>
      <TeamPicker />
      <Choices
        label="Range"
        value={days}
        choices={[
          ['1', '24 hours'],
          ['7', '7 days'],
          ['30', '30 days'],
        ]}
        onChange={(value) => change({ days: value })}
      />
      {result.data && (
        <Download name="usage.csv" path="/usage" call={{ query: { by, since, until, format: 'csv' }, team }}>
          Download CSV
        </Download>
      )}
    </>
  );
  return (
    <Screen title="Usage" actions={actions}>
      <div className="row">
        <Choices
          label="Group by"
          value={by}
          choices={Object.keys(NAMES).map((name) => [name, `By ${name}`])}
          onChange={(value) => change({ by: value })}
        />
        <form
          onSubmit={(event) => {
            event.preventDefault();
            const key = textIn(new FormData(event.currentTarget), 'key');
            change({ by: key && METADATA_GROUPING + key });
          }}
        >
          <input
            key={metadataKey}
            name="key"
            defaultValue={metadataKey}
            aria-label="By a key of the metadata"
            placeholder="By a key of the metadata"
            spellCheck={false}
          />
        </form>
      </div>
      <Card>
        <Loaded result={result}>{(report) => <Report {...report} />}</Loaded>
      </Card>
    </Screen>
  );
}
