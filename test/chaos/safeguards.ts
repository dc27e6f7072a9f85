// Shows that the checker can fail: each entry takes one safeguard out of a copy of the checkout.
import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { root } from '../../bin/lib/launch.js';
import { SOURCE_FOLDERS } from '../../scripts/folder-rule.js';

const PARTS = [
  ...SOURCE_FOLDERS,
  'bin',
  'deploy',
  'native',
  'scripts',
  'test',
  'templates',
  'package.json',
  'package-lock.json',
  'tsconfig.json',
];

/** `faults` and `operations` are those that it guards against. */
export const SAFEGUARDS = {
  adoption: {
    file: 'host/sandboxes/running-machines.ts',
    change: ['guest = await launcher.adopt(record, unsealEgress(secret, record));', ''],
    faults: ['kill-worker'],
  },
  reclaiming: {
    file: 'host/sandboxes/supervisor.ts',
    change: ['await launcher.reclaimAllBut(', 'void ('],
    faults: ['kill-worker'],
  },
  'freezing-the-disk': {
    file: 'host/sandboxes/capture.ts',
    change: ["if (!request.memory) await phase('freeze', freeze(guest));", ''],
    faults: ['kill-daemon'],
    operations: ['pause-disk'],
  },
  'stopping-stale-machines': {
    file: 'worker/membership.ts',
    change: ['await supervisor.abandonAll(', 'void ('],
    faults: ['lose-host'],
  },
  'block-checksums': {
    file: 'native/crates/layers/src/zfile/reader.rs',
    change: ['if checksum(BLOCK_SEED, stored) != u32_at(expected, 0)', 'if false'],
    faults: ['flip-store'],
  },
  'page-checksums': {
    file: 'native/crates/layers/src/lsmt/checksums.rs',
    change: ['crc32c(page).to_le_bytes() != checksum;', 'crc32c(page).to_le_bytes() != checksum && false;'],
    faults: ['flip-host'],
  },
  'holding-the-answer': {
    file: 'host/envd/steps.ts',
    change: ['if (!checkpoints) return', 'if (true) return'],
    faults: ['kill-after-step'],
  },
  'the-later-deadline': {
    file: 'workflows/sandbox/lifecycle.ts',
    change: [
      '{ ...this.status, endAt: fromNow(seconds) }',
      '{ ...this.status, endAt: [this.status.endAt, fromNow(seconds)].sort()[0] }',
    ],
    faults: ['kill-temporal'],
    operations: ['extend'],
  },
};

export function copyWithout(name, folder) {
  const { file, change } = SAFEGUARDS[name];
  const filter = (path) => !path.endsWith('native/target');
  for (const part of PARTS) cpSync(join(root, part), join(folder, part), { recursive: true, filter });
  symlinkSync(join(root, 'node_modules'), join(folder, 'node_modules'));
  const text = readFileSync(join(folder, file), 'utf8');
  if (!text.includes(change[0])) throw new Error(`${file} has changed; update the safeguard ${name}.`);
  writeFileSync(join(folder, file), text.replace(...change));
}
