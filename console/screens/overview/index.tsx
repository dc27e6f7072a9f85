import type { ReactNode } from 'react';
import { SandboxStats, StatsRange } from '../../../domain/stats.ts';
import { useGet } from '../../api/hooks.ts';
import { useSession } from '../../session/context.ts';
import { Choices, TeamPicker, useQueryParams, useTeamScope } from '../../ui/params.tsx';
import { Screen } from '../../ui/screen.tsx';
import { Loaded } from '../../ui/states.tsx';
import { FailedSnapshots } from './failed-snapshots.tsx';
import { HostCharts } from './host-charts.tsx';
import { SandboxCharts } from './sandbox-charts.tsx';

const RANGES: [StatsRange, string][] = [
  ['15m', '15 min'],
  ['1h', '1 hour'],
  ['24h', '24 hours'],
  ['7d', '7 days'],
];

export function Overview(): ReactNode {
  const [params, change] = useQueryParams();
  const range = StatsRange.catch('1h').parse(params.get('range'));
  const { team, allTeams } = useTeamScope();
  const stats = useGet('/stats', SandboxStats, { query: { range, allTeams }, team, mode: 'live', smooth: true });
  const { seesHosts } = useSession().identity;
  const actions = (
    <>
      <TeamPicker />
      <Choices label="Range" value={range} choices={RANGES} onChange={(value) => change({ range: value })} />
    </>
  );
  return (
    <Screen title="Overview" actions={actions}>
      <FailedSnapshots />
      <Loaded result={stats}>{(data) => <SandboxCharts stats={data} team={params.get('team') ?? undefined} />}</Loaded>
      {seesHosts && <HostCharts range={range} />}
    </Screen>
  );
}
