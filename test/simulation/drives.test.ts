// Attached drives through builds, captures, crashes and moves. test/e2e/drives.test.ts has real images and mounts.
import { existsSync, globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { MERGE_WIDTH } from '../../host/snapshots/merge-plan.ts';
import { keys } from '../../store/keys.ts';
import { buildOf } from '../support/catalog.ts';
import { buildWithDrives } from '../support/drives.ts';
import { eventually, output, recordedStatus } from '../support/server.ts';
import { addTeam } from '../support/teams.ts';
import { seedDrives } from './harness/drives.ts';
import { simulatedFleet } from './harness/index.ts';

const HOUR = { timeoutMs: 3_600_000 };
const SMALL = { cpuCount: 1, memoryMB: 256 };
const SLOW = { tags: ['full'] };
const YEARS = 10 * 365 * 86_400;

let fleet, root;
const stored = (key) => JSON.parse(readFileSync(join(fleet.settings.AENV_STORE, key), 'utf8'));
const isStored = (key) => existsSync(join(fleet.settings.AENV_STORE, key));
const refusal = (status, text) => ({ status, body: { message: expect.stringContaining(text) } });
const drivesIn = async ({ sandboxId }) => (await root.api('GET', `/sandboxes/${sandboxId}`)).body.attachedDrives;
const driveExports = () =>
  fleet.hosts
    .flatMap((host) => Object.values(fleet.simulation.hardwareOf(host).blocks.list()).flat())
    .filter((name) => name.includes('drive'));

async function build(client, name, { fromTemplate: template, steps = [], ...plan }) {
  const stages = [{ from: { template }, steps }];
  const { status, reason } = await buildWithDrives(client, name, { size: SMALL, stages, ...plan });
  expect([status, reason]).toEqual(['ready', undefined]);
}

beforeAll(async () => {
  const settings = { AENV_GC_INTERVAL_SECONDS: YEARS, AENV_HOST_LOST_SECONDS: 30, AENV_MAX_GUEST_MEMORY: '64GiB' };
  fleet = await simulatedFleet({ apiServers: 1, hosts: 2, settings });
  [root] = fleet.apiServers;
  await seedDrives(root, 'seed');
});
afterEach(async () => {
  fleet.steps.reset();
  for (const { sandboxId } of await Sandbox.list().nextItems()) await Sandbox.kill(sandboxId);
  await expect.poll(driveExports).toEqual([]);
});
afterAll(() => fleet?.destroy());

const write = (sandbox, text) => sandbox.commands.run(`echo ${text} > /work/note && echo ${text} > /note`);
const expectNote = async (sandbox, text) =>
  expect(await output(sandbox, 'cat /data/hello && cat /work/note && cat /note')).toBe(`hello\n${text}\n${text}`);

async function noted(text, options) {
  const sandbox = await Sandbox.create('app', { ...HOUR, ...options });
  await write(sandbox, text);
  return sandbox;
}

test("a build inherits drives, which its start command sees and its steps do not, and raises the store's format", async () => {
  expect(stored(keys.fleet).format).toBe(1);
  await build(root, 'app', {
    fromTemplate: 'seed',
    steps: [{ type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', 'echo step > /work/covered'] }],
    startCmd: 'cat /data/hello > /work/started',
    size: { ...SMALL, maxCpuCount: 2 },
  });
  const { snapshot, resources } = await buildOf(root, 'app');
  expect([stored(keys.fleet).format, stored(keys.manifest(snapshot.id)).format]).toEqual([2, 2]);

  const sandboxes = await Promise.all([1, 2, 3].map(() => Sandbox.create('app')));
  expect(await output(sandboxes[0], 'cat /work/started')).toBe('hello');
  await expect(sandboxes[0].files.read('/work/covered')).rejects.toThrow('does not exist');
  const shown = [
    {
      driveID: 'data',
      source: { image: resources.drives[0].image },
      readOnly: true,
      mountPath: '/data',
      diskSizeMB: 64,
    },
    { driveID: 'work', source: { image: 'scratch' }, readOnly: false, mountPath: '/work', diskSizeMB: 1024 },
  ];
  expect(await drivesIn(sandboxes[0])).toEqual(shown);
  const { body: templates } = await root.api('GET', '/templates');
  expect(templates.find(({ aliases }) => aliases.includes('app')).attachedDrives).toEqual(shown);
  const shared = driveExports().filter((name) => name.startsWith('drive_'));
  expect([new Set(shared).size, driveExports().length - shared.length]).toEqual([1, 3]);

  await build(root, 'plain', { fromTemplate: 'app', drives: [] });
  const plain = await Sandbox.create('plain');
  expect([await drivesIn(plain), await output(plain, 'cat /work/covered')]).toEqual([undefined, 'step']);
  expect(stored(keys.manifest((await buildOf(root, 'plain')).snapshot.id)).format).toBe(1);
});

test('a boot at another size has them, without what the first start command wrote', async () => {
  const { body } = await root.api('POST', '/v2/sandboxes', { templateID: 'app', cpuCount: 2 });
  expect(await output(await Sandbox.connect(body.sandboxID), 'cat /work/started')).toBe('hello');
  const { snapshot, boots } = await buildOf(root, 'app');
  const [first, again] = [snapshot, boots[0].snapshot].map(({ id }) => stored(keys.manifest(id)).drives);
  expect([again[0], again[1].slice(0, -1)]).toEqual([first[0], first[1].slice(0, -1)]);
});

test('drives are refused wherever they would have no effect', async () => {
  const sandbox = await noted('a', { metadata: { 'aenv.checkpoints': 'true' } });
  const attachedDrives = [{ driveID: 'more', source: { image: 'scratch' } }];
  for (const path of ['/sandboxes', '/v2/sandboxes']) {
    for (const templateID of ['base', 'app', `${sandbox.sandboxId}@1`])
      expect(await root.api('POST', path, { templateID, attachedDrives })).toMatchObject(refusal(400, 'fromTemplate'));
  }
  const own = `/sandboxes/${sandbox.sandboxId}`;
  for (const [path, body] of [
    ['/v2/sandboxes', { templateID: 'base', attached_drives: attachedDrives }],
    ['/v3/templates', { name: 'other', attachedDrives }],
    [`${own}/fork`, { attachedDrives }],
    [`${own}/connect`, { attachedDrives }],
    ['/sandboxes-cold', { image: 'scratch', attachedDrives: [...attachedDrives, ...attachedDrives] }],
  ]) {
    expect(await root.api('POST', path, body), path).toMatchObject(refusal(400, 'attachedDrives'));
  }
  await build(root, 'bare', { fromTemplate: 'app', drives: [] });
  expect(await root.api('POST', `${own}/rollback`, { snapshotID: 'bare' })).toMatchObject(refusal(400, 'other drives'));
});

test('a pause, a snapshot, a fork, a rollback and a build each have the writable drive as it was', async () => {
  const sandbox = await noted('first');
  const { snapshotId } = await sandbox.createSnapshot();
  await write(sandbox, 'second');
  const [fork] = await sandbox.fork();
  await write(sandbox, 'third');
  for (const memory of [true, false]) {
    await root.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, { memory });
    await expectNote(await sandbox.connect(), 'third');
  }
  await expectNote(fork, 'second');
  expect(await drivesIn(fork)).toEqual(await drivesIn(sandbox));
  await expectNote(await Sandbox.create(snapshotId), 'first');
  const rolledBack = await root.api('POST', `/sandboxes/${fork.sandboxId}/rollback`, { snapshotID: snapshotId });
  expect(rolledBack.status).toBe(200);
  await expectNote(fork, 'first');
  await build(root, 'of-snapshot', { fromTemplate: snapshotId });
  await expectNote(await Sandbox.create('of-snapshot'), 'first');
});

test('a capture that fails or is cut short between two seals loses no write', async () => {
  const sandbox = await noted('before');
  const filter = { sandbox: sandbox.sandboxId };
  fleet.steps.fail('blocks.sealDisk', filter);
  await expect(sandbox.createSnapshot()).rejects.toThrow('made to fail');
  await sandbox.commands.run('echo between > /work/other');

  const [host, seal] = [fleet.hostOf(sandbox), fleet.steps.hold('blocks.sealDisk', filter)];
  const taken = sandbox.createSnapshot();
  await seal.reached;
  await host.stop('SIGKILL');
  seal.release();
  await host.start();
  const copy = await Sandbox.create((await taken).snapshotId);
  await expectNote(copy, 'before');
  expect(await output(copy, 'cat /work/other')).toBe('between');
  await write(sandbox, 'adopted');
  await sandbox.pause();
  await expectNote(await sandbox.connect(), 'adopted');
});

test("a writable drive's layers are merged", async () => {
  const sandbox = await Sandbox.create('app', HOUR);
  const turns = 2 * MERGE_WIDTH;
  for (let turn = 0; turn < turns; turn++) {
    await sandbox.files.write(`/work/${turn}`, 'x');
    await sandbox.pause();
    await sandbox.connect();
  }
  const key = keys.manifest((await recordedStatus(fleet.temporal, sandbox.sandboxId)).snapshot.id);
  await eventually(() => isStored(key));
  expect(stored(key).drives[0]).toHaveLength(1);
  expect(stored(key).drives[1].length).toBeLessThan(turns);
  for (let turn = 0; turn < turns; turn++) expect(await sandbox.files.read(`/work/${turn}`)).toBe('x');
});

test("a team's drives count as its stored bytes, and no other team can start or inherit them", async () => {
  const [red, blue] = [await addTeam(root, 'red'), await addTeam(root, 'blue')];
  await seedDrives(root, 'secret', { teamId: red.id, hello: 'x'.repeat(100_000) });
  await build(red, 'theirs', { fromTemplate: 'secret' });
  const storedBytes = async () =>
    (await root.api('GET', '/admin/teams')).body.find(({ name }) => name === 'red').use.storedBytes;
  await expect.poll(storedBytes).toBeGreaterThan(100_000);

  const attachedDrives = [{ driveID: 'more', source: { image: 'scratch' } }];
  for (const name of ['red/theirs', 'red/absent']) {
    const created = await blue.api('POST', '/v2/sandboxes', { templateID: name, attachedDrives });
    expect(created).toMatchObject(refusal(404, 'was not found'));
    await expect(buildWithDrives(blue, 'stolen', { fromTemplate: name })).rejects.toThrow('was not found');
  }
});

test('they move with a sandbox, and come back with its checkpoint when its host is lost', SLOW, async () => {
  const sandbox = await noted('moved', { metadata: { 'aenv.checkpoints': 'true' } });
  const from = fleet.hostOf(sandbox);
  await fleet.aenv(['node', 'drain', from.name]);
  await expectNote(sandbox, 'moved');
  const to = fleet.hostOf(sandbox);
  expect(to).not.toBe(from);
  expect(globSync(join(from.home, 'host/machines/*'))).toEqual([]);

  await write(sandbox, 'recovered');
  await fleet.simulation.powerOff(to);
  await to.destroy();
  await Promise.all([fleet.aenv(['node', 'remove', to.name]), fleet.addHost()]);
  await eventually(() => fleet.hostOf(sandbox));
  await expectNote(sandbox, 'recovered');
});
