// What a crash between a build's admission and its workflow's start leaves. test/simulation/template-teams.test.ts has the races.
import { randomUUID } from 'node:crypto';
import { asyncLocalStorage } from '@temporalio/activity';
import { WorkflowNotFoundError } from '@temporalio/client';
import { expect, onTestFinished, test, vi } from 'vitest';
import { createBuildRecordActivities } from '../../activities/build-records.ts';
import { ADMISSION_MS, BuildService } from '../../api/templates/builds.ts';
import { countTemplates } from '../../api/templates/counts.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { removeObjects } from '../../fleet/gc/remove.ts';
import { Catalog, templateIdOf } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';
import { folderWith } from '../support/setup.ts';

const size = { cpuCount: 1, memoryMiB: 256, diskMiB: 1024 };
const work = { stages: [{ from: { scratch: true }, steps: [] }], start: {}, force: false };

async function service(quotas) {
  const team = { id: randomUUID(), name: 'red', quotas };
  const [store, secret] = [new DirectoryStore(await folderWith()), new ClusterSecret('s'.repeat(64))];
  const open = new Set();
  const start = vi.fn(async (_type, { workflowId }) => open.add(workflowId));
  const describe = async (id) =>
    open.has(id) ? { status: { name: 'RUNNING' } } : Promise.reject(new WorkflowNotFoundError('', id));
  const builds = new BuildService({
    client: {
      withDeadline: (_, call) => call(),
      workflow: { start, getHandle: (id) => ({ describe: () => describe(id) }) },
    },
    store,
    secret,
    placement: { require: async () => 'host' },
    keyring: { team: async () => team },
    storage: { requireRoom: async () => undefined },
  });
  const request = () =>
    builds.request({ teamId: team.id, templateId: templateIdOf('app', team.id), name: 'app', tags: [], size });
  return { team, store, builds, start, open, request };
}

function passAdmission() {
  vi.useFakeTimers({ toFake: ['Date'], now: Date.now() + ADMISSION_MS });
  onTestFinished(() => void vi.useRealTimers());
}

test('a build whose workflow never started loses its place, and then cannot run', async () => {
  const { builds, start, request } = await service({ maxBuilds: 1 });
  const [lost, next] = [await request(), await request()];
  start.mockRejectedValueOnce(new Error('crashed'));
  await expect(builds.start(lost, work)).rejects.toThrow('crashed');
  await expect(builds.start(next, work)).rejects.toThrow('max-builds');

  passAdmission();
  await builds.start(next, work);
  const { claimBuild } = createBuildRecordActivities({ builds: builds.records });
  const claim = asyncLocalStorage.run({ heartbeat() {} }, () => claimBuild({ buildId: lost.id, digests: [] }));
  await expect(claim).rejects.toThrow('has ended');
});

test('a build whose workflow did start keeps its place, although its API server never said so', async () => {
  const { builds, start, open, request } = await service({ maxBuilds: 1 });
  const [running, next] = [await request(), await request()];
  start.mockImplementationOnce((_type, { workflowId }) => open.add(workflowId) && Promise.reject(new Error('crashed')));
  await expect(builds.start(running, work)).rejects.toThrow('crashed');
  passAdmission();
  await expect(builds.start(next, work)).rejects.toThrow('max-builds');
});

test("builds of one image's template take one place", async () => {
  const { builds, request } = await service({ maxBuilds: 1 });
  for (const record of [await request(), await request()]) await builds.start(record, work, 'image');
  await expect(builds.start(await request(), work, 'other')).rejects.toThrow('and has 1.');
});

test("without a quota, the team's record drops the builds that have ended", async () => {
  const { team, store, builds, request } = await service({});
  for (let count = 0; count < 17; count++) {
    const record = await request();
    await builds.start(record, work);
    await builds.fail(record.id, { kind: 'failed', message: '' });
  }
  expect(JSON.parse((await store.get(keys.runningBuilds(team.id))).body).builds).toHaveLength(1);
});

test("a team's templates, snapshots and running builds are counted, and no other's", async () => {
  const { team, store, builds, request } = await service({});
  const catalog = new Catalog(store);
  for (const [name, teamId, sandboxId] of [['a', team.id], ['b', team.id], ['c', team.id, 's'.repeat(20)], ['a']]) {
    const build = {
      id: randomUUID(),
      snapshot: { id: 'x', host: 'h' },
      resources: size,
      createdAt: new Date().toISOString(),
      sandboxId,
    };
    await catalog.publish({ teamId, templateId: templateIdOf(name, teamId), name, tags: ['default'], build });
  }
  await builds.start(await request(), work);
  await request();
  expect(await countTemplates({ catalog, builds }, team)).toEqual({ templates: 2, snapshots: 1, runningBuilds: 1 });
});

test("the collector removes a team's record only once its builds have ended, and loses none that starts meanwhile", async () => {
  const { team, store, builds, request } = await service({ maxBuilds: 1 });
  const [first, second] = [await request(), await request()];
  const due = [keys.runningBuilds(team.id)];
  await builds.start(first, work);
  expect(await removeObjects(store, due, 0)).toBe(0);

  await builds.fail(first.id, { kind: 'failed', message: '' });
  let starting;
  const remove = store.delete.bind(store);
  vi.spyOn(store, 'delete').mockImplementationOnce(async (key) => {
    const reads = vi.spyOn(store, 'get');
    starting = builds.start(second, work);
    await expect.poll(() => reads.mock.calls.filter(([read]) => read === key).length).toBeGreaterThan(2);
    await remove(key);
  });
  expect(await removeObjects(store, due, 0)).toBe(1);
  await starting;
  expect(await builds.quota.running(team.id)).toMatchObject([{ buildId: second.id }]);

  await store.put(due[0], '?');
  expect(await removeObjects(store, due, 0)).toBe(1);
});
