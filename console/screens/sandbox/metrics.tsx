import type { ReactNode } from 'react';
import type { Metric } from '../../../domain/telemetry.ts';
import { formatBytes } from '../../../util/format.ts';
import { route } from '../../api/client.ts';
import { useGet } from '../../api/hooks.ts';
import { Metrics as Samples, type Summary } from '../../api/schemas.ts';
import { Chart, COLOURS, type Series } from '../../ui/chart.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { formatPercent } from '../../ui/values.tsx';

function Charts({ samples }: { samples: Metric[] }): ReactNode {
  const times = samples.map(({ timestampUnix }) => timestampUnix);
  const series = (name: string, colour: string, field: 'cpuUsedPct' | 'memUsed' | 'memCache' | 'diskUsed'): Series => ({
    name,
    colour,
    values: samples.map((sample) => sample[field]),
  });
  const upTo = (total: 'memTotal' | 'diskTotal') =>
    ({
      times,
      unit: 'bytes',
      format: formatBytes,
      max: Math.max(1, ...samples.map((sample) => sample[total])),
    }) as const;
  return (
    <div className="grid three">
      <Card title="CPU">
        <Chart
          label="CPU over time"
          times={times}
          max={100}
          format={formatPercent}
          series={[series('used', COLOURS.blue, 'cpuUsedPct')]}
        />
      </Card>
      <Card title="Memory">
        <Chart
          label="Memory over time"
          {...upTo('memTotal')}
          series={[series('used', COLOURS.violet, 'memUsed'), series('cache', COLOURS.grey, 'memCache')]}
        />
      </Card>
      <Card title="Disk">
        <Chart label="Disk over time" {...upTo('diskTotal')} series={[series('used', COLOURS.teal, 'diskUsed')]} />
      </Card>
    </div>
  );
}

export function Metrics({ sandbox: { sandboxID: id, state } }: { sandbox: Summary }): ReactNode {
  // A sample takes a little of the guest's CPU, which could keep it from going idle. So this asks for none.
  const result = useGet(route`/sandboxes/${id}/metrics`, Samples, {
    query: { fresh: false },
    mode: state === 'running' ? 'live' : undefined,
  });
  return (
    <Loaded result={result}>
      {(samples) =>
        samples.length > 0 ? (
          <Charts samples={samples} />
        ) : (
          <Card>
            <Empty title="No samples" command={state === 'running' ? `aenv metrics ${id}` : undefined}>
              A guest is sampled every 5 s while it works, and an idle one only on request.
            </Empty>
          </Card>
        )
      }
    </Loaded>
  );
}
