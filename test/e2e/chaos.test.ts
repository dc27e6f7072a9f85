import { join } from 'node:path';
import { execa } from 'execa';
import { expect, test } from 'vitest';
import { S3_MISSING } from '../support/s3.ts';

const MAIN = join(import.meta.dirname, '../chaos/main.ts');
/** The slow faults are left to `npm run chaos` and to the fleet's tests. */
const FAULTS = [
  'kill-api',
  'crash',
  'kill-daemon',
  'kill-volume-server',
  'kill-vmm',
  'kill-after-step',
  'kill-temporal',
  'kill-database',
  'full-disk',
  'cut-off',
  'flip-cache',
  'power-cut',
];

test('a short seeded run of random calls and faults breaks no promise', { timeout: 900_000 }, async ({ skip }) => {
  if (S3_MISSING) skip(S3_MISSING);
  const args = ['--seed', '1', '--operations', '160', '--faults', String(FAULTS.length), '--only', ...FAULTS];
  const { all, exitCode } = await execa('unshare', ['--mount', process.execPath, MAIN, ...args], {
    all: true,
    reject: false,
  });
  expect(exitCode, all).toBe(0);
  expect(all).toMatch(/^No violation in \d{3,} operations and 12 faults/m);
});
