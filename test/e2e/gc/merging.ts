import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { MERGE_WIDTH } from '../../../host/snapshots/merge-plan.ts';
import { templateIdOf } from '../../../store/catalog.ts';
import { marked, output } from '../../support/server.ts';

const TURNS = Number(process.env.AENV_TEST_TURNS ?? 12);
const MAX_OWN_DEPTH = MERGE_WIDTH + 4;

/** Adds a line to a file and overwrites another, both on the disk. */
const write = (sandbox, turn) => output(sandbox, `echo ${turn} >> log; echo ${turn} > last; sync`);

async function expectWritten(sandbox) {
  const fromDisk = 'for f in log last; do dd if=$f iflag=direct status=none; done';
  const turns = Array.from({ length: TURNS }, (_, turn) => turn);
  expect(await output(sandbox, fromDisk)).toBe([...turns, TURNS - 1].join('\n'));
}

export function merging(world) {
  function expectShallow(manifest) {
    for (const chainOf of [({ disk }) => disk, ({ memory }) => memory.layers]) {
      const shared = chainOf(world.base);
      expect(chainOf(manifest).slice(0, shared.length)).toEqual(shared);
      expect(chainOf(manifest).length - shared.length).toBeLessThanOrEqual(MAX_OWN_DEPTH);
    }
  }

  test('chains stay shallow and right through turns of write, pause and resume', { tags: ['full'] }, async () => {
    const { sandbox, expectIntact } = await marked({});
    for (let turn = 0; turn < TURNS; turn++) {
      await write(sandbox, turn);
      await sandbox.pause();
      await sandbox.connect();
    }
    expectShallow(await world.manifestOfSandbox(sandbox));
    await expectWritten(sandbox);
    await expectIntact();
    await sandbox.kill();
  });

  test('so they do through many snapshots of a machine that keeps running', { tags: ['full'] }, async () => {
    const { sandbox, expectIntact } = await marked({});
    for (let turn = 0; turn < TURNS; turn++) {
      await write(sandbox, turn);
      await sandbox.createSnapshot({ name: 'latest' });
    }
    await sandbox.kill();
    expectShallow(await world.manifestOfTemplate(templateIdOf('latest')));
    const copy = await Sandbox.create('latest');
    await expectWritten(copy);
    await expectIntact(copy);
    await copy.kill();
    await Sandbox.deleteSnapshot('latest');
  });
}
