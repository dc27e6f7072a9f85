import { printable } from './printable.ts';

/** Where a spreadsheet may see a formula begin. In some languages it ends a cell at a semicolon, even in quotes. */
const FORMULA = /(?<=^|;)(?=[\s"]*[=+\-@＝＋－＠])/gu;

const quoted = (text: string): string => `"${printable(text).replace(FORMULA, "'").replaceAll('"', '""')}"`;

/** RFC 4180, with one line a row. Text stays text in a spreadsheet, and in a terminal. */
export const toCsv = (rows: (string | number | null | undefined)[][]): string =>
  rows
    .map((row) => `${row.map((cell) => (typeof cell === 'string' ? quoted(cell) : (cell ?? ''))).join()}\r\n`)
    .join('');
