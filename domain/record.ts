import { z } from 'zod';
import { AenvError } from './errors.ts';

/** The version of a stored record. A release reads its own and all older ones. */
export const FORMAT = 1 as const;
/** That of a record with attached drives, which release 0.1.0 would drop from it. */
export const DRIVES_FORMAT = 2 as const;
/** That of keys with teams or limited rights. Release 0.1.0 would let each of them do everything. */
export const TEAMS_FORMAT = 2 as const;
export const NEWEST_FORMAT = 2 as const;
export const Format = z.literal([FORMAT, NEWEST_FORMAT]);
export type Format = z.infer<typeof Format>;

const Versioned = z.object({ format: z.int() });

/** One line that names each wrong field. */
export const describeIssues = (error: z.ZodError): string =>
  error.issues
    .slice(0, 5)
    .map(({ path, message }) => (path.length > 0 ? `${path.map(String).join('.')}: ${message}` : message))
    .join('; ');

const isNewer = (json: unknown): boolean => (Versioned.safeParse(json).data?.format ?? FORMAT) > NEWEST_FORMAT;

/** Whether a newer release wrote this record. Damage is left for `parseRecord` to report. */
export function hasNewerFormat(text: string): boolean {
  try {
    return isNewer(JSON.parse(text));
  } catch {
    return false;
  }
}

/** Parses a stored JSON record. `name` says where it was found. */
export function parseRecord<T>(schema: z.ZodType<T>, text: string, name: string): T {
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch {
    throw new AenvError('failed', `${name} is damaged: it is not JSON.`);
  }
  if (isNewer(json)) {
    throw new AenvError('failed', `${name} was written by a newer aenv; upgrade to read it.`);
  }
  const parsed = schema.safeParse(json);
  if (!parsed.success) throw new AenvError('failed', `${name} is damaged: ${describeIssues(parsed.error)}.`);
  return parsed.data;
}
