import type { Response } from 'express';
import { z } from 'zod';

export const MAX_PAGE = 100;

export const pageToken = (form: RegExp): z.ZodString =>
  z.string().regex(form, 'must come from the X-Next-Token of an earlier page');

export const Paging = z.object({
  limit: z.coerce.number().int().min(1).max(MAX_PAGE).default(MAX_PAGE),
  nextToken: pageToken(/^[a-z0-9]{20}$/).optional(),
});

/** A query's list, with commas between its items or with its name repeated. */
export const CommaList = z
  .union([z.string(), z.array(z.string())])
  .transform((given) => [given].flat().flatMap((part) => part.split(',').filter(Boolean)));

/** A time in a query, as milliseconds. */
export const Time = z.iso.datetime({ offset: true }).transform(Date.parse);

export function paged<T>(res: Response, page: T, nextToken: string | undefined): T {
  if (nextToken !== undefined) res.set('X-Next-Token', nextToken);
  return page;
}

export const OrderAsc = z.stringbool('must be true or false').default(false).describe('True gives the oldest first');
