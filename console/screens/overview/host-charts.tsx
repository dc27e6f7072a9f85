import type { ReactNode } from 'react';
import { HostStats, type StatsRange } from '../../../domain/stats.ts';
import { usePages } from '../../api/hooks.ts';
import { Chart, COLOURS } from '../../ui/chart.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager } from '../../ui/table.tsx';
import { formatPercent } from '../../ui/values.tsx';

const PALETTE = Object.values(COLOURS);

function Charts({ timestampsUnix: times, hosts, backlog }: HostStats): ReactNode {
  const ofHosts = (title: string, field: 'memoryUsedPct' | 'diskUsedPct'): ReactNode => (
    <Card title={title}>
      <Chart
        label={`${title} of each host over time`}
        times={times}
        max={100}
        format={formatPercent}
        series={hosts.map((host, at) => ({ name: host.id, colour: PALETTE[at] ?? COLOURS.grey, values: host[field] }))}
      />
    </Card>
  );
  return (
    <div className="grid three">
      {ofHosts('Memory in use', 'memoryUsedPct')}
      {ofHosts('Disk in use', 'diskUsedPct')}
      <Card title="Upload backlog">
        <Chart
          label="Upload backlog over time"
          times={times}
          series={[{ name: 'snapshots not yet durable', colour: COLOURS.amber, values: backlog }]}
        />
      </Card>
    </div>
  );
}

/** As many hosts at a time as there are colours. */
export function HostCharts({ range }: { range: StatsRange }): ReactNode {
  const query = { range, limit: PALETTE.length };
  const [result, paging] = usePages('/admin/stats', HostStats, { query, mode: 'live', smooth: true });
  return (
    <>
      <div className="section-head">
        <h2>Hosts</h2>
        <Pager {...paging} />
      </div>
      <Loaded result={result}>
        {({ body }) =>
          body.hosts.length > 0 ? (
            <Charts {...body} />
          ) : (
            <Card>
              <Empty title="No host has joined" command="aenv worker" />
            </Card>
          )
        }
      </Loaded>
    </>
  );
}
