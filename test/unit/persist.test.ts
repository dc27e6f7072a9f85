import { asyncLocalStorage } from '@temporalio/activity';
import { pino } from 'pino';
import { expect, test } from 'vitest';
import { createPersistActivities } from '../../activities/persist.ts';
import { FailedUploads } from '../../worker/failed-uploads.ts';
import { StoreOutage } from '../../store/outage.ts';
import { PersistRetries } from '../../worker/persist-retries.ts';

const MINUTE = 60_000;

/** Gives the failure of one attempt, which Temporal counts as its hundredth. */
function attempt({ uploadLayers }, snapshotId, cancellationSignal = new AbortController().signal) {
  const info = { attempt: 100, activityType: 'uploadLayers', workflowExecution: { runId: snapshotId } };
  const context = { info, cancellationSignal, cancelled: new Promise(() => undefined), heartbeat: () => undefined };
  return asyncLocalStorage.run(context, () => uploadLayers({ snapshotId })).catch((error) => error);
}

test("refusals for the backlog and a worker's stops use up no tries", async () => {
  const backlog = Promise.withResolvers();
  const uploadLayers = async (id) => (id === 'ours' ? Promise.reject(new StoreOutage('down')) : backlog.promise);
  const activities = createPersistActivities({ persister: { uploadLayers } }, 3, new FailedUploads());
  const isFinal = async (signal) => (await attempt(activities, 'ours', signal)).nonRetryable;

  const others = Array.from({ length: 200 }, (_, number) => attempt(activities, `other-${number}`));
  for (let refusal = 0; refusal < 5; refusal++) expect(await isFinal()).toBe(false);
  backlog.resolve();
  await Promise.all(others);
  for (let stop = 0; stop < 5; stop++) expect(await isFinal(AbortSignal.abort())).toBe(false);
  expect([await isFinal(), await isFinal(), await isFinal()]).toEqual([false, false, true]);
});

/** `reports` has each local snapshot's durability. */
function hostWith(reports) {
  const host = { isDown: false, started: [] };
  const write = async () => (host.isDown ? Promise.reject(new StoreOutage('down')) : true);
  const retries = new PersistRetries({
    host: 'host',
    snapshots: {
      notDurable: async () => Object.keys(reports),
      find: async () => ({ createdAt: new Date(0).toJSON() }),
    },
    durable: { report: async (id) => ({ durability: reports[id] }), persist: async ({ id }) => host.started.push(id) },
    store: { put: write, delete: write },
    logger: pino({ level: 'silent' }),
  });
  host.startedAt = (minutes) => retries.round(minutes * MINUTE).then(() => host.started.splice(0));
  return host;
}

test('a worker that starts takes up the persists that had failed, and those that Temporal has forgotten', async () => {
  const host = hostWith({ failed: 'failed', forgotten: 'local' });
  expect(await host.startedAt(0)).toEqual(['failed']);
  expect(await host.startedAt(25 * 60)).toContain('forgotten');
});

test('a failed persist starts again as soon as the store is back, and otherwise with a backoff', async () => {
  const reports = {};
  const host = hostWith(reports);
  await host.startedAt(0);
  [reports.ours, host.isDown] = ['failed', true];
  for (const minutes of [1, 2, 100_000]) expect(await host.startedAt(minutes)).toEqual([]);
  host.isDown = false;
  expect(await host.startedAt(100_001)).toEqual(['ours']);
  expect(await host.startedAt(100_010)).toEqual([]);
  expect(await host.startedAt(100_011)).toEqual(['ours']);
  host.isDown = true;
  await host.startedAt(100_012);
  host.isDown = false;
  expect(await host.startedAt(100_013)).toEqual(['ours']);
});
