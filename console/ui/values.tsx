// How single values are shown.
import type { ReactNode } from 'react';
import { Link } from 'react-router';
import type { BuildStatus } from '../../domain/builds/record.ts';
import type { DurabilityReport } from '../../domain/durability.ts';
import { MIB } from '../../domain/manifest.ts';
import { type EndReason, isAskedFor } from '../../domain/sandbox.ts';
import { formatBytes, formatDuration } from '../../util/format.ts';
import { printable } from '../../util/printable.ts';
import { route } from '../api/client.ts';
import type { Listed, Size } from '../api/schemas.ts';

type Tone = 'good' | 'warn' | 'bad' | 'info' | 'plain';

export const formatCount = (count: number): string => count.toLocaleString('en', { maximumFractionDigits: 2 });
export const counted = (count: number, one: string, many = `${one}s`): string =>
  `${formatCount(count)} ${count === 1 ? one : many}`;
export const formatPercent = (value: number): string => `${Math.round(value)}%`;
export const formatMiB = (mib: number): string => formatBytes(mib * MIB);
export const formatSize = ({ cpuCount, memoryMB, diskSizeMB }: Size): string =>
  `${counted(cpuCount, 'CPU')} · ${formatMiB(memoryMB)}${diskSizeMB > 0 ? ` · ${formatMiB(diskSizeMB)} disk` : ''}`;

export const NONE = <span className="muted">–</span>;

export const Badge = ({ tone, children }: { tone: Tone; children: string }): ReactNode => (
  <span className={`badge ${tone}`}>{children}</span>
);

export const toneOfEnd = (reason: EndReason): Tone => (isAskedFor(reason) ? 'plain' : 'bad');

export function StateBadge(sandbox: Pick<Listed, 'state' | 'endReason'> & { suspended?: boolean }): ReactNode {
  const { state, endReason, suspended } = sandbox;
  if (endReason) return <Badge tone={toneOfEnd(endReason)}>{endReason}</Badge>;
  if (suspended) return <Badge tone="info">suspended</Badge>;
  return <Badge tone={({ running: 'good', paused: 'warn', ended: 'plain' } as const)[state]}>{state}</Badge>;
}

export const BuildBadge = ({ status }: { status: BuildStatus }): ReactNode => (
  <Badge tone={({ waiting: 'plain', building: 'info', ready: 'good', error: 'bad' } as const)[status]}>{status}</Badge>
);

export const DurabilityBadge = ({ durability, durabilityError }: DurabilityReport): ReactNode => (
  <>
    <Badge tone={({ local: 'warn', durable: 'good', failed: 'bad' } as const)[durability]}>{durability}</Badge>
    {durabilityError && <div className="reason">{printable(durabilityError)}</div>}
  </>
);

export function Time({ at }: { at: string }): ReactNode {
  const ms = Date.now() - Date.parse(at);
  const span = formatDuration(Math.max(Math.abs(ms), 1000)).replace(/\.\d/, '');
  return (
    <time dateTime={at} title={new Date(at).toLocaleString()}>
      {Math.abs(ms) < 5_000 ? 'just now' : ms > 0 ? `${span} ago` : `in ${span}`}
    </time>
  );
}

const CLOCK = new Intl.DateTimeFormat('en', { timeStyle: 'medium', hourCycle: 'h23' });
const DAY = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric' });

export function Clock({ at }: { at: string }): ReactNode {
  const date = new Date(at);
  return (
    <time className="clock" dateTime={at} title={date.toLocaleString()}>
      {date.toDateString() !== new Date().toDateString() && `${DAY.format(date)} `}
      {CLOCK.format(date)}
    </time>
  );
}

export const SandboxLink = ({ id }: { id: string }): ReactNode => (
  <Link className="mono" to={route`/sandboxes/${id}`}>
    {id}
  </Link>
);

/** A terminal's colours, cursor movements and titles. */
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\n\x07\x1b]*(\x07|\x1b\\))/g;

/** Only for output. In a file or a command, what looks like a title may be code that runs. */
export const withoutEscapes = (output: string): string => output.replace(ESCAPES, '');

/** A guest's text, with its lines and tabs. Any other control character is spelt out, so that none hides a part of it. */
export const readable = (text: string): string =>
  text.replace(/\r+\n?/g, '\n').replace(/[^\n\t]+/g, (run) => printable(run));

export const TextBlock = ({ label, text }: { label: string; text: string }): ReactNode => (
  <pre className="text-block" tabIndex={0} role="group" aria-label={label}>
    {readable(text)}
  </pre>
);

interface MeterProps {
  used: number;
  /** Absent for no limit. */
  limit?: number;
  format?: (value: number) => string;
}

export const Meter = ({ used, limit, format = formatCount }: MeterProps): ReactNode => (
  <div className="meter">
    <span>
      {format(used)}
      {limit !== undefined && <span className="muted"> of {format(limit)}</span>}
    </span>
    {limit !== undefined && (
      <progress className={used >= 0.9 * limit ? 'bad' : undefined} value={used} max={limit} aria-hidden />
    )}
  </div>
);
