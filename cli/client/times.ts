import { AenvError } from '../../domain/errors.ts';

const UNIT_MS: Partial<Record<string, number>> = { s: 1_000, m: 60_000, h: 3_600_000, d: 86_400_000 };

/** An age, or a time as ISO 8601 or our tables write it. Without a zone it is this machine's. */
export function timeOf(flag: string, text: string | undefined): string | undefined {
  if (text === undefined) return undefined;
  const [, count, unit = ''] = /^(\d{1,6})([smhd])$/.exec(text) ?? [];
  const written = /^\d{4}-\d\d-\d\d/.test(text) ? Date.parse(text.length === 10 ? `${text}T00:00` : text) : NaN;
  const time = count === undefined ? written : Date.now() - Number(count) * (UNIT_MS[unit] ?? 0);
  if (!Number.isNaN(time)) return new Date(Math.max(0, time)).toISOString();
  throw new AenvError('invalid', `${flag}: write a time such as 2026-12-31T18:00, or an age such as 90m, 12h or 7d.`);
}
