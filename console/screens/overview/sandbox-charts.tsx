import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { EndReason, isAskedFor } from '../../../domain/sandbox.ts';
import type { Activity, SandboxStats } from '../../../domain/stats.ts';
import { formatDuration } from '../../../util/format.ts';
import { type Query, searchOf } from '../../api/client.ts';
import { Chart, COLOURS, type Series } from '../../ui/chart.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty } from '../../ui/states.tsx';
import { formatCount, toneOfEnd } from '../../ui/values.tsx';

const endsOf = ({ ended }: Activity, byUser: boolean): number =>
  EndReason.options.reduce((sum, reason) => sum + (isAskedFor(reason) === byUser ? (ended[reason] ?? 0) : 0), 0);

interface TileProps {
  name: string;
  value: string;
  note: string;
  to?: string;
  isBad?: boolean;
}

function Tile({ name, value, note, to, isBad }: TileProps): ReactNode {
  const content = (
    <>
      <span>{name}</span>
      <strong className={isBad ? 'bad' : undefined}>{value}</strong>
      <small>{note}</small>
    </>
  );
  return to ? (
    <Link className="card tile" to={to}>
      {content}
    </Link>
  ) : (
    <div className="card tile">{content}</div>
  );
}

export function SandboxCharts({ stats, team }: { stats: SandboxStats; team?: string }): ReactNode {
  const { now, total, steps, stepSeconds } = stats;
  const [byUser, byPlatform] = [endsOf(total, true), endsOf(total, false)];
  if (now.running + now.suspended + now.paused + total.started + byUser + byPlatform === 0) {
    return (
      <Card>
        <Empty title="No sandbox has run in this time" command="aenv start base">
          Start one, here or through E2B’s SDK, and its figures appear within seconds.
        </Empty>
      </Card>
    );
  }
  const times = steps.map(({ timestampUnix }) => timestampUnix);
  const since = new Date((times[0] ?? 0) * 1000).toISOString();
  const list = (query: Query): string => `/sandboxes${searchOf({ ...query, team })}`;
  const series = (
    name: string,
    colour: string,
    valueOf: (step: (typeof steps)[number]) => number | undefined,
  ): Series => ({
    name,
    colour,
    values: steps.map((step) => valueOf(step) ?? null),
  });
  // The step that is under way shows the present, and not its peak.
  const state = (name: keyof typeof now, colour: string): Series =>
    series(name, colour, (step) => (step === steps.at(-1) ? now : step.most)?.[name]);
  const perStep = <span className="muted">per {formatDuration(stepSeconds * 1000)}</span>;
  const { latencyMs } = total;
  return (
    <>
      <div className="tiles">
        <Tile
          name="Running"
          value={formatCount(now.running + now.suspended)}
          note={`${formatCount(now.suspended)} of them suspended`}
          to={list({ state: 'running' })}
        />
        <Tile name="Paused" value={formatCount(now.paused)} note="without a machine" to={list({ state: 'paused' })} />
        <Tile
          name="Starts"
          value={formatCount(total.started)}
          note="creates and forks"
          to={list({ startedAfter: since })}
        />
        <Tile
          name="Median start"
          value={latencyMs ? formatDuration(latencyMs.p50) : '–'}
          note={latencyMs ? `p99 ${formatDuration(latencyMs.p99)}` : 'no starts'}
        />
        <Tile
          name="Platform failures"
          value={formatCount(byPlatform)}
          note={`of ${formatCount(byUser + byPlatform)} that ended`}
          isBad={byPlatform > 0}
          to={list({ state: 'ended', reason: 'platform', endedAfter: since })}
        />
      </div>
      <div className="grid two">
        <Card title="Sandboxes by state">
          <Chart
            label="Sandboxes by state over time"
            times={times}
            series={[state('running', COLOURS.green), state('suspended', COLOURS.blue), state('paused', COLOURS.amber)]}
          />
        </Card>
        <Card title="Starts" actions={perStep}>
          <Chart
            label="Starts over time"
            kind="bars"
            times={times}
            series={[series('starts', COLOURS.blue, (step) => step.started)]}
          />
        </Card>
        <Card title="Ends" actions={perStep}>
          <Chart
            label="Ends over time"
            kind="bars"
            times={times}
            series={[
              series('by the user', COLOURS.grey, (step) => endsOf(step, true)),
              series('by the platform', COLOURS.red, (step) => endsOf(step, false)),
            ]}
          />
          <div className="row card-foot">
            {EndReason.options
              .filter((reason) => total.ended[reason])
              .map((reason) => (
                <Link
                  key={reason}
                  className={`badge ${toneOfEnd(reason)}`}
                  to={list({ state: 'ended', reason, endedAfter: since })}
                >
                  {reason} {formatCount(total.ended[reason] ?? 0)}
                </Link>
              ))}
          </div>
        </Card>
        <Card title="Start latency">
          <Chart
            label="Start latency over time"
            format={formatDuration}
            times={times}
            series={[
              series('median', COLOURS.blue, (step) => step.latencyMs?.p50),
              series('p99', COLOURS.violet, (step) => step.latencyMs?.p99),
            ]}
          />
        </Card>
      </div>
    </>
  );
}
