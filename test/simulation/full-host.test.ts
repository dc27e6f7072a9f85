// A small host that is asked for more than it has.
import { existsSync, globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test, vi } from 'vitest';
import { diskSpace } from '../../store/disk-space.ts';
import { eventually, marked } from '../support/server.ts';
import { times } from '../support/size.ts';
import { SmallDisk } from '../support/small-disk.ts';
import { simulatedServer } from './harness/index.ts';

const MAX_SANDBOXES = 3;

let disk;
let server;
beforeAll(async () => {
  disk = new SmallDisk('1g');
  vi.stubEnv('TMPDIR', disk.path);
  const settings = { AENV_MAX_SANDBOXES: MAX_SANDBOXES, AENV_POOL_MEMORY: '1GiB' };
  server = await simulatedServer(settings).finally(() => vi.unstubAllEnvs());
});
afterEach(async () => {
  disk.release();
  for (const { sandboxId } of await listed()) await Sandbox.kill(sandboxId);
});
afterAll(async () => {
  await server?.destroy();
  disk?.remove();
});

const listed = () => Sandbox.list().nextItems();
const create = () => server.api('POST', '/v2/sandboxes', { templateID: 'base' });
const vmms = () => server.simulation.machines();

test('a burst spawns no more machines than fit, and those refused leave no workflow and no demand', async () => {
  const seen = new Set();
  const watch = setInterval(() => vmms().forEach(({ pid }) => seen.add(pid)), 50);
  const answers = await Promise.all(times(25, create)).finally(() => clearInterval(watch));

  expect(answers.map(({ status }) => status).sort()).toEqual([...times(3, () => 201), ...times(22, () => 429)]);
  expect(seen.size).toBe(MAX_SANDBOXES);
  const count = async () => (await server.temporal.workflow.count("WorkflowType = 'sandbox'")).count;
  await expect.poll(count).toBe(MAX_SANDBOXES);

  for (const { sandboxId } of await listed()) await Sandbox.kill(sandboxId);
  await expect.poll(async () => (await server.node()).load.warmCount).toBe(MAX_SANDBOXES);
});

test('a suspended sandbox wakes on a full host, ahead of creates, and one that said "never" stays', async () => {
  const never = { metadata: { 'aenv.idleSeconds': '0' } };
  const sleeper = await Sandbox.create({ metadata: { 'aenv.idleSeconds': '1' } });
  await sleeper.files.write('/dev/shm/mark', 'kept');
  await eventually(() => !server.vmmOf(sleeper.sandboxId));
  const [kept, alsoKept, plain] = [await Sandbox.create(never), await Sandbox.create(never), await Sandbox.create()];
  const pids = [kept, alsoKept].map(({ sandboxId }) => server.vmmOf(sandboxId));

  let isAwake = false;
  const rival = async () => {
    const statuses = [];
    while (!isAwake) statuses.push((await create()).status);
    return statuses;
  };
  const busy = () => sleeper.commands.run('sleep 999', { background: true }).finally(() => (isAwake = true));
  const [, ...rivals] = await Promise.all([busy(), rival(), rival()]);

  expect(new Set(rivals.flat())).toEqual(new Set([429]));
  expect(await sleeper.files.read('/dev/shm/mark')).toBe('kept');
  expect([kept, alsoKept, plain].map(({ sandboxId }) => server.vmmOf(sandboxId))).toEqual([...pids, undefined]);
});

test(
  'on a full disk, a kill frees the pauses that could not be uploaded, but none that has a name',
  { tags: ['full'] },
  async () => {
    const [{ sandbox, expectIntact }, hog] = [await marked(), await Sandbox.create()];
    disk.leave(diskSpace(disk.path).reserveBytes / 4);
    await Promise.all([sandbox.pause(), hog.pause()]);
    const { snapshotId } = await sandbox.createSnapshot();
    const detail = async () => (await server.api('GET', `/sandboxes/${hog.sandboxId}`)).body;
    await expect
      .poll(detail)
      .toMatchObject({ durability: 'failed', durabilityError: expect.stringMatching(/is full/) });

    const manifests = () => globSync(join(server.home, `host/snapshots/${hog.sandboxId}-1.*`));
    const { disk: layers } = JSON.parse(readFileSync(manifests().find((path) => path.endsWith('.json'))));
    const layer = join(server.home, 'host/layers', layers.at(-1).id);
    expect(existsSync(layer)).toBe(true);
    await sandbox.kill();
    await hog.kill();
    await expect.poll(() => [manifests(), existsSync(layer)]).toEqual([[], false]);

    disk.release();
    await expect.poll(async () => (await server.api('GET', '/health')).status).toBe(204);
    await expectIntact(await Sandbox.create(snapshotId));
  },
);

test('a kill works on a disk that something else has filled to the last byte', async () => {
  const sandbox = await Sandbox.create();
  const ballast = join(server.home, 'host/ballast');
  await eventually(() => existsSync(ballast));
  disk.leave(0);
  await eventually(() => !existsSync(ballast));

  expect(await sandbox.kill()).toBe(true);
  expect(await listed()).toEqual([]);
  disk.release();
  await eventually(() => existsSync(ballast));
});
