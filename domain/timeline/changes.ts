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

export const FOLDER_PAGE = 1_000;

export const FolderEntry = z.object({
  name: z.string(),
  type: z.enum(['directory', 'file', 'link', 'other']),
  size: z.int().describe('In bytes. 0 for all but a file'),
});
export type FolderEntry = z.infer<typeof FolderEntry>;

export const Folder = z.object({
  entries: z.array(FolderEntry).describe(`Up to ${FOLDER_PAGE}: directories first, and then by name`),
  total: z.int(),
});
export type Folder = z.infer<typeof Folder>;
