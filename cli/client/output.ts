// Results go to standard output, and all that is said about them to standard error.
import { printable, printableJson } from '../../util/printable.ts';

export type OutputFormat = 'table' | 'json';
export interface OutputOptions {
  output?: OutputFormat;
}

export type Columns<T> = Record<string, (row: T) => string | number | undefined>;

export const print = (line: string): void => void process.stdout.write(`${printable(line)}\n`);
export const note = (line: string): void => void process.stderr.write(`${printable(line)}\n`);

export function formatTable<T>(rows: T[], columns: Columns<T>): string[] {
  const cells = rows.map((row) => Object.values(columns).map((cell) => printable(String(cell(row) ?? '') || '-')));
  const lines = [Object.keys(columns), ...cells];
  const widths = Object.keys(columns).map((_, at) =>
    lines.reduce((max, line) => Math.max(max, line[at]?.length ?? 0), 0),
  );
  return lines.map((line) =>
    line
      .map((cell, at) => cell.padEnd(widths[at] ?? 0))
      .join('  ')
      .trimEnd(),
  );
}

export const wantsJson = ({ output }: OutputOptions): boolean => (output ? output === 'json' : !process.stdout.isTTY);

export function printJson(value: unknown): void {
  process.stdout.write(`${printableJson(JSON.stringify(value, undefined, 2))}\n`);
}

export function printList<T>(rows: T[], options: OutputOptions, columns: Columns<T>): void {
  if (wantsJson(options)) printJson(rows);
  else process.stdout.write(`${formatTable(rows, columns).join('\n')}\n`);
}

/** In this machine's time zone, to the second. */
export const formatTime = (time: string): string => new Date(time).toLocaleString('sv-SE');
