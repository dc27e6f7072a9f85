/**
 * Exports of disks that no guest has run on. One block daemon and one registry serve all of these.
 * @module-tag again
 */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { files } from './export/files.ts';
import { ownFiles } from './export/own-files.ts';
import { pushes } from './export/pushes.ts';
import { Rig, tool } from './export/rig.ts';

const rig = new Rig();
beforeAll(() => rig.start());
afterAll(() => rig.stop());

describe('files:', () => files(rig));
describe("aenv's own files:", () => ownFiles(rig));
describe('pushes:', () => pushes(rig));

test('a confined converter ends when its worker has died', { timeout: 60_000 }, async ({ onTestFinished }) => {
  const disk = join(rig.disks.folder, 'plain.img');
  await tool('mkfs.ext4', ['-q', disk, '16M']);
  const child = spawn(rig.disks.program, ['list', disk, '0', '10'], { stdio: ['pipe', 'pipe', 'ignore'] });
  onTestFinished(() => void child.kill('SIGKILL'));
  await once(child.stdout.destroy(), 'close');
  child.stdin.end('/');
  const [, signal] = await once(child, 'exit');
  expect(['SIGSEGV', 'SIGABRT', 'SIGILL']).toContain(signal);
});
