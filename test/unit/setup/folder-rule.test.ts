import { ESLint } from 'eslint';
import tseslint from 'typescript-eslint';
import { expect, test } from 'vitest';

// The project's own configuration, less the rules that would need these made-up files to exist.
const eslint = new ESLint({ overrideConfig: tseslint.configs.disableTypeChecked });

async function faults(filePath: string, code: string, rule = 'aenv/folders'): Promise<string[]> {
  const [{ messages }] = await eslint.lintText(code, { filePath });
  expect(messages.filter(({ fatal }) => fatal)).toEqual([]);
  return messages.filter(({ ruleId }) => ruleId === rule).map(({ message }) => message);
}

test.each([
  ['src/store/a.ts', "import { x } from '../host/x.ts';", /above it/],
  ['src/host/layers/a.ts', "import type { X } from '../../api/x.ts';", /above it/],
  ['src/setup/a.ts', "export * from '../cli/x.ts';", /above it/],
  ['src/temporal/a.ts', "await import('../worker/x.ts');", /above it/],
  ['src/temporal/a.ts', "type X = import('../worker/x.ts').X;", /above it/],
  ['src/api/a.ts', "import { x } from '../host/envd/x.ts';", /another machine/],
  ['src/api/a.ts', "export { x } from '../worker/x.ts';", /another machine/],
  ['src/workflows/a.ts', "import { x } from '../store/x.ts';", /only domain/],
  ['src/workflows/a.ts', "import { x } from '../activities/x.ts';", /import type/],
  ['src/workflows/a.ts', "import { type X } from '../activities/x.ts';", /import type/],
  ['src/workflows/a.ts', "import { randomUUID } from 'node:crypto';", /replayed/],
  ['src/domain/a.ts', "import { readFile } from 'node:fs/promises';", /no I\/O/],
  ['src/domain/a.ts', "import { execa } from 'execa';", /no I\/O/],
  ['src/cli/a.ts', "import { x } from '../../test/support/x.ts';", /only the folders/],
  ['src/misc/a.ts', 'export {};', /belongs in one of/],
])('%s may not hold %s', async (file, code, message) => {
  expect(await faults(file, code)).toEqual([expect.stringMatching(message)]);
});

test.each([
  ['src/cli/a.ts', "import { x } from '../setup/index.ts';"],
  ['src/api/routes/a.ts', "import { x } from '../../workflows/x.ts';"],
  ['src/host/envd/a.ts', "import { x } from '../layers/x.ts';"],
  ['src/workflows/a.ts', "import type { X } from '../activities/x.ts';"],
  ['src/workflows/a.ts', "import { sleep } from '@temporalio/workflow';"],
  ['src/domain/a.ts', "import { z } from 'zod';"],
])('%s may hold %s', async (file, code) => {
  expect(await faults(file, code)).toEqual([]);
});

test.each(['a?.b;', 'a ?? b;', 'a ||= b;', 'await a;', "import 'fs/promises';"])(
  'the launcher may not hold %s, which Node 12 lacks',
  async (code) => {
    expect(await faults('bin/a.js', code, 'no-restricted-syntax')).toHaveLength(1);
  },
);
