// An import pulls a list of images, each into a template of its own.
import { z } from 'zod';
import type { Owned } from '../teams.ts';
import type { BuildSize } from './record.ts';

export const MAX_IMPORTED_IMAGES = 10_000;
export const MAX_IMPORT_CONCURRENCY = 64;
export const DEFAULT_IMPORT_CONCURRENCY = 4;

export interface ImportInput extends Owned {
  /** The images' references and their registries' logins, compressed and encrypted. */
  sealedList: string;
  total: number;
  size: BuildSize;
  concurrency: number;
}

export const ImportProgress = z.object({
  total: z.int(),
  pulled: z.int(),
  present: z.int().describe('Those that an earlier pull has made a template of'),
  failed: z.int(),
  waitingFor: z.string().optional().describe('Why no further pull can start now'),
  failures: z
    .array(z.object({ image: z.string(), message: z.string() }))
    .describe('The first 1,000, once the import has finished'),
});
export type ImportProgress = z.infer<typeof ImportProgress>;

export const nothingImported = (total: number): ImportProgress => ({
  total,
  pulled: 0,
  present: 0,
  failed: 0,
  failures: [],
});

export const ImportView = ImportProgress.extend({
  importID: z.string(),
  state: z.enum(['running', 'finished', 'cancelled']),
}).meta({ id: 'Import' });
export type ImportView = z.infer<typeof ImportView>;
