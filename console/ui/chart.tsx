import { type ReactNode, useEffect, useEffectEvent, useRef, useState } from 'react';
import uPlot from 'uplot';
import { useIsDark } from './theme.tsx';
import { formatCount } from './values.tsx';

const HEIGHT = 170;
const FONT = '11px system-ui, sans-serif';
const DAY_SECONDS = 86_400;

/** Each is distinct from the others, and clear on both backgrounds. */
export const COLOURS = {
  blue: '#4f7cf7',
  green: '#22a06b',
  amber: '#d99213',
  red: '#e5484d',
  violet: '#9a6cf0',
  teal: '#14a3b8',
  pink: '#dd5fa6',
  grey: '#8d96a7',
};

export interface Series {
  name: string;
  colour: string;
  /** Null where nothing is known. */
  values: (number | null)[];
}

interface ChartProps {
  /** In seconds since 1970. */
  times: number[];
  series: Series[];
  label: string;
  /** Bars are stacked, and their legend has sums. That of lines has the latest values. */
  kind?: 'lines' | 'bars';
  unit?: 'count' | 'bytes' | 'other';
  format?: (value: number) => string;
  /** The top of the axis, if that is fixed. */
  max?: number;
}

const timeFormat = (options: Intl.DateTimeFormatOptions): ((seconds: number) => string) => {
  const format = new Intl.DateTimeFormat('en', { hourCycle: 'h23', ...options });
  return (seconds) => format.format(seconds * 1000);
};
const asSecond = timeFormat({ timeStyle: 'medium' });
const asMinute = timeFormat({ timeStyle: 'short' });
const asDay = timeFormat({ month: 'short', day: 'numeric' });

const INCREMENTS = {
  count: Array.from({ length: 30 }, (_, at) => ([1, 2, 5][at % 3] ?? 1) * 10 ** Math.floor(at / 3)),
  bytes: Array.from({ length: 50 }, (_, at) => 2 ** at),
  other: undefined,
};

/** A bar reaches up to the sum of its own series and those after it, which are drawn over it. */
function dataOf({ times, series, kind }: ChartProps): uPlot.AlignedData {
  const stacked = (from: number): number[] =>
    times.map((_, at) => series.slice(from).reduce((sum, { values }) => sum + (values[at] ?? 0), 0));
  return [times, ...series.map(({ values }, at) => (kind === 'bars' ? stacked(at).map((sum) => sum || null) : values))];
}

/** A value with no neighbour makes no line, so it gets a dot. */
function loneValues({ data }: uPlot, series: number): number[] {
  const values = Array.from<number | null | undefined>(data[series] ?? []);
  const isKnown = (at: number): boolean => typeof values[at] === 'number';
  return values.flatMap((_, at) => (isKnown(at) && !isKnown(at - 1) && !isKnown(at + 1) ? at : []));
}

/** With half a step to spare at each end, for the bars there. */
function spanOf({ data: [times] }: uPlot): [number, number] {
  const [first = 0, last = 0] = [times[0], times[times.length - 1]];
  const spare = times.length > 1 ? (last - first) / (times.length - 1) / 2 : 30;
  return [first - spare, last + spare];
}

function optionsOf(props: ChartProps, isDark: boolean, width: number): uPlot.Options {
  const { series, kind, unit = 'count', format = formatCount, max } = props;
  const axis = { font: FONT, stroke: isDark ? '#98a1b3' : '#626c7f', ticks: { show: false } };
  const timeLabel = (step: number): typeof asDay => (step >= DAY_SECONDS ? asDay : step >= 60 ? asMinute : asSecond);
  return {
    width,
    height: HEIGHT,
    padding: [10, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
    scales: {
      x: { range: spanOf },
      y: { range: (_plot, _least, most) => [0, max ?? Math.max(1.15 * (most || 0), 2)] },
    },
    axes: [
      {
        ...axis,
        size: 28,
        space: 70,
        grid: { show: false },
        values: (_plot, ticks, _axis, _space, step) => ticks.map(timeLabel(step)),
      },
      {
        ...axis,
        size: 60,
        space: 28,
        ...(INCREMENTS[unit] && { incrs: INCREMENTS[unit] }),
        grid: { stroke: isDark ? '#262c38' : '#e9ecf1', width: 1 },
        values: (_plot, ticks) => ticks.map(format),
      },
    ],
    series: [
      {},
      ...series.map(({ colour }): uPlot.Series =>
        kind === 'bars'
          ? { fill: colour, width: 0, points: { show: false }, paths: uPlot.paths.bars?.({ size: [0.72, 24] }) }
          : {
              stroke: colour,
              fill: series.length > 3 ? undefined : `${colour}18`,
              width: 1.75,
              points: { show: false, size: 6, fill: colour, filter: loneValues },
            },
      ),
    ],
  };
}

export function Chart(props: ChartProps): ReactNode {
  const { times, series, label, kind, format = formatCount, max } = props;
  const [box, plot] = [useRef<HTMLDivElement>(null), useRef<uPlot>(undefined)];
  const [hovered, setHovered] = useState<number>();
  const isDark = useIsDark();
  const names = series.map(({ name }) => name).join('\n');

  const create = useEffectEvent((element: HTMLElement) => {
    const hooks = { setCursor: [({ cursor }: uPlot): void => setHovered(cursor.idx ?? undefined)] };
    return new uPlot({ ...optionsOf(props, isDark, element.clientWidth), hooks }, dataOf(props), element);
  });
  useEffect(() => {
    const element = box.current;
    if (!element) return undefined;
    const made = (plot.current = create(element));
    const observer = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT }));
    observer.observe(element);
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [box, plot, isDark, names, max]);
  useEffect(() => plot.current?.setData(dataOf(props)), [plot, props]);

  function valueOf({ values }: Series): string {
    const known = values.filter((value) => value !== null);
    const usual = kind === 'bars' ? known.reduce((sum, value) => sum + value, 0) : known.at(-1);
    const value = hovered === undefined ? usual : values[hovered];
    return typeof value === 'number' ? format(value) : '–';
  }
  const time = hovered === undefined ? undefined : times[hovered];

  return (
    <figure className="chart">
      <figcaption>
        {series.map((each) => (
          <span key={each.name}>
            <i style={{ background: each.colour }} />
            {each.name} <strong>{valueOf(each)}</strong>
          </span>
        ))}
        {time !== undefined && <span className="hovered">{`${asDay(time)}, ${asSecond(time)}`}</span>}
      </figcaption>
      <div ref={box} role="img" aria-label={label} />
    </figure>
  );
}
