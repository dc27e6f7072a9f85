import { z } from 'zod';

export const Change = z
  .object({
    path: z.string(),
    change: z.enum(['added', 'modified', 'deleted']),
    size: z.int().describe('In bytes, afterwards. 0 for a directory, and for what was deleted'),
    text: z.object({ before: z.string(), after: z.string() }).optional().describe('With text=true, for a text file'),
  })
  .meta({ id: 'Change' });
export type Change = z.infer<typeof Change>;

export const Diff = z.object({
  changes: z.array(Change).describe('By path'),
  truncated: z.boolean().describe('Whether changes or their texts are left out; a narrower path then has them'),
});
export type Diff = z.infer<typeof Diff>;

export const FilePart = z.object({ size: z.int().describe('Of the whole file'), hex: z.string() });
export type FilePart = z.infer<typeof FilePart>;
