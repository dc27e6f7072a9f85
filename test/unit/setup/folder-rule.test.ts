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
  ['store/a.ts', "import { x } from '../host/x.ts';", /above it/],
  ['host/layers/a.ts', "import type { X } from '../../api/x.ts';", /above it/],
  ['host/setup/a.ts', "export * from '../../cli/x.ts';", /above it/],
  ['temporal/a.ts', "await import('../worker/x.ts');", /above it/],
  ['temporal/a.ts', "type X = import('../worker/x.ts').X;", /above it/],
  ['api/a.ts', "import { x } from '../host/envd/x.ts';", /another machine/],
  ['api/a.ts', "export { x } from '../worker/x.ts';", /another machine/],
  ['worker/a.ts', "import { x } from '../db/x.ts';", /never connect/],
  ['workflows/a.ts', "import { x } from '../store/x.ts';", /only domain/],
  ['workflows/a.ts', "import { x } from '../activities/x.ts';", /import type/],
  ['workflows/a.ts', "import { type X } from '../activities/x.ts';", /import type/],
  ['workflows/a.ts', "import { randomUUID } from 'node:crypto';", /replayed/],
  ['domain/a.ts', "import { readFile } from 'node:fs/promises';", /no I\/O/],
  ['domain/a.ts', "import { execa } from 'execa';", /no I\/O/],
  ['console/a.tsx', "import { x } from '../api/x.ts';", /only domain/],
  ['console/a.ts', "import { hash } from 'node:crypto';", /in a browser/],
  ['cli/a.ts', "import { x } from '../console/x.ts';", /in a browser/],
  ['cli/a.ts', "import { x } from '../test/support/x.ts';", /only the source folders/],
  ['cli/a.ts', "import { x } from '../misc/x.ts';", /only the source folders/],
])('%s may not hold %s', async (file, code, message) => {
  expect(await faults(file, code)).toEqual([expect.stringMatching(message)]);
});

test.each([
  ['cli/a.ts', "import { x } from '../host/setup/index.ts';"],
  ['api/routes/a.ts', "import { x } from '../../workflows/x.ts';"],
  ['host/envd/a.ts', "import { x } from '../layers/x.ts';"],
  ['workflows/a.ts', "import type { X } from '../activities/x.ts';"],
  ['workflows/a.ts', "import { sleep } from '@temporalio/workflow';"],
  ['domain/a.ts', "import { z } from 'zod';"],
])('%s may hold %s', async (file, code) => {
  expect(await faults(file, code)).toEqual([]);
});

test.each(['a?.b;', 'a ?? b;', 'a ||= b;', 'await a;', "import 'fs/promises';"])(
  'the launcher may not hold %s, which Node 12 lacks',
  async (code) => {
    expect(await faults('bin/a.js', code, 'no-restricted-syntax')).toHaveLength(1);
  },
);
