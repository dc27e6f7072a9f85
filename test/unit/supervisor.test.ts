import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { expect, onTestFinished, test } from 'vitest';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Ledger, newEntry } from '../../host/sandboxes/ledger.ts';
import { Supervisor } from '../../host/sandboxes/supervisor.ts';

const logger = pino({ level: 'silent' });

function newLedger() {
  const folder = mkdtempSync(join(tmpdir(), 'aenv-ledger-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  return Ledger.open(folder, logger);
}

test('a start that may have run before a power cut does not run again from older state', async () => {
  const pool = {
    take() {
      throw new Error('it got as far as a machine');
    },
  };
  const reboot = { host: 'one', at: 1000 };
  const supervisor = new Supervisor({ ledger: await newLedger(), admission: {}, pool, reboot, logger });
  const start = (id, fields) => supervisor.start(`sandbox/${id}`, { id, epoch: 2, snapshotId: 's', ...fields });

  await expect(start('a', { askedAt: 999, repeated: true })).rejects.toMatchObject({ kind: 'host-lost' });
  await expect(start('b', { askedAt: 999, repeated: false })).rejects.toThrow('as far as a machine');
  await expect(start('c', { askedAt: 1001, repeated: true })).rejects.toThrow('as far as a machine');
});

test('an adopted machine that dies before its first checkpoint fails its start, and after it is a death', async () => {
  const [ledger, exit, nothing] = [await newLedger(), Promise.withResolvers(), () => undefined];
  const resources = { cpuCount: 1, memoryMiB: 128, diskMiB: 128 };
  for (const [id, opening] of Object.entries({ before: true, after: undefined }))
    await ledger.put({ ...newEntry(id, `sandbox/${id}`), machine: { epoch: 1, resources, guest: {}, opening } });
  const adopt = () => ({ machine: { exited: exit.promise }, agent: { close: nothing }, slot: {} });
  const supervisor = new Supervisor({
    ledger,
    logger,
    secret: new ClusterSecret('for the tests'),
    admission: { runs: nothing, leave: nothing },
    timelines: { open: nothing },
    launcher: { adopt, destroy: nothing, reclaimAllBut: nothing },
  });
  await supervisor.recover();
  expect([supervisor.hasMachine('before'), supervisor.hasMachine('after')]).toEqual([true, true]);
  exit.resolve({ detail: 'The VMM ended.' });
  await expect.poll(() => ledger.all().map(({ endedEpoch }) => endedEpoch)).toEqual([1, 1]);

  const start = (id) => supervisor.start(`sandbox/${id}`, { id, epoch: 1, snapshotId: 's', checkpoints: true });
  await expect(start('before')).rejects.toThrow('The VMM ended.');
  await expect(start('after')).resolves.toBeUndefined();
  expect(supervisor.deaths()).toMatchObject([{ id: 'after', reason: 'machine-failed' }]);
});
