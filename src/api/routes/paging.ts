import type { Response } from 'express';
import { z } from 'zod';

export const MAX_PAGE = 100;

export const Paging = z.object({
  limit: z.coerce.number().int().min(1).max(MAX_PAGE).default(MAX_PAGE),
  nextToken: z
    .string()
    .regex(/^[a-z0-9]{20}$/, 'must come from the X-Next-Token of an earlier page')
    .optional(),
});

export function sendPage(res: Response, items: unknown[], nextToken: string | undefined): void {
  if (nextToken !== undefined) res.set('X-Next-Token', nextToken);
  res.json(items);
}
