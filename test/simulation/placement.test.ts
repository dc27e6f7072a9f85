// Where sandboxes go, in a fleet of two API servers and three small hosts.
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { Doubts } from '../../fleet/gc/doubts.ts';
import { Marks } from '../../fleet/gc/marks.ts';
import { markNames } from '../../fleet/gc/records.ts';
import { keys } from '../../store/keys.ts';
import { copyBase, buildOf, storeOf } from '../support/catalog.ts';
import { eventually, marked, output } from '../support/server.ts';
import { times } from '../support/size.ts';
import { simulatedFleet } from './harness/index.ts';

const PER_HOST = 4;

let fleet;
beforeAll(
  async () =>
    void (fleet = await simulatedFleet({
      hosts: 3,
      settings: { AENV_MAX_SANDBOXES: PER_HOST, AENV_MAX_GUEST_MEMORY: '16GiB' },
    })),
);
afterAll(() => fleet?.destroy());

const api = (...call) => fleet.apiServers[1].api(...call);
const create = () => marked({ timeoutMs: 900_000 });
const killAll = (sandboxes) => Promise.all(sandboxes.map((sandbox) => sandbox.kill()));
const detailOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}`)).body;
const eventsOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}/events`)).body;

test('a burst spreads, either API server serves and lists it, and a full fleet answers 429', async () => {
  const [first, second] = fleet.apiServers.map(({ options }) => options);
  const burst = await Promise.all(Array.from({ length: 6 }, () => Sandbox.create(first)));
  expect(new Set(burst.map((sandbox) => fleet.hostOf(sandbox))).size).toBe(3);

  const listed = async (state) => (await Sandbox.list({ ...second, query: { state } }).nextItems()).length;
  expect(await listed(['running'])).toBe(6);
  await burst[0].files.write('note', 'from the first');
  expect(await (await Sandbox.connect(burst[0].sandboxId, second)).files.read('note')).toBe('from the first');
  await burst[1].pause();
  expect(await listed(['paused'])).toBe(1);

  const rest = await Promise.all(Array.from({ length: 3 * PER_HOST - 5 }, () => Sandbox.create(second)));
  const keyed = () => api('POST', '/v2/sandboxes', { templateID: 'base' }, { 'idempotency-key': 'full' });
  const [refused, resume] = await Promise.all([keyed(), api('POST', `/v2/sandboxes/${burst[1].sandboxId}/connect`)]);
  expect([refused.status, refused.headers.get('retry-after'), resume.status]).toEqual([429, '1', 429]);
  expect(await detailOf(burst[1])).toMatchObject({ state: 'paused' });

  await killAll([...burst, ...rest]);
  expect(await listed(['running', 'paused'])).toBe(0);
  await Sandbox.kill((await keyed()).body.sandboxID);
});

test('forks fill their own host and spill to the others', async () => {
  const { sandbox, expectIntact } = await create();
  const forks = await sandbox.fork({ count: PER_HOST + 1 });
  expect(forks.filter((fork) => fleet.hostOf(fork) === fleet.hostOf(sandbox))).toHaveLength(PER_HOST - 1);
  for (const fork of forks) await expectIntact(fork);
  expect(await eventsOf(forks[0])).toMatchObject({ parentID: sandbox.sandboxId, endReason: null });
  await killAll([sandbox, ...forks]);
});

test(
  'a wake whose own host takes no sandboxes makes room on one other, and its log has both parts',
  { tags: ['full'] },
  async () => {
    const sleeper = await Sandbox.create({ metadata: { 'aenv.idleSeconds': '1' } });
    const own = fleet.hostOf(sleeper);
    await sleeper.files.write('/dev/shm/mark', 'kept');
    await output(sleeper, 'echo before');
    await eventually(() => !fleet.hostOf(sleeper));
    await fleet.aenv(['node', 'drain', own.name]);
    const others = await Promise.all(times(2 * PER_HOST, () => Sandbox.create()));

    expect(await sleeper.files.read('/dev/shm/mark')).toBe('kept');
    expect(others.filter((sandbox) => !fleet.hostOf(sandbox)).length).toBeGreaterThan(0);
    await output(sleeper, 'echo after');
    const { logs } = (await api('GET', `/v2/sandboxes/${sleeper.sandboxId}/logs?search=echo`)).body;
    expect(logs.map(({ fields }) => fields.command.split(' ').at(-1))).toEqual(['before', 'after']);
    await killAll([sleeper, ...others]);
    await fleet.aenv(['node', 'undrain', own.name]);
  },
);

test(
  "a host with another CPU boots a template for itself, which the collector keeps, and takes no user's snapshot",
  { tags: ['full'] },
  async () => {
    const [server] = fleet.apiServers;
    const original = await Sandbox.create();
    const { snapshotId } = await original.createSnapshot();
    const other = await fleet.addHost({ SIMULATED_CPU: 'another' });
    await Promise.all(fleet.apiServers.map((apiServer) => apiServer.api('GET', '/nodes')));
    const bootsOfBase = async () => (await buildOf(server, 'base')).boots ?? [];

    const sandbox = await eventually(async () => {
      const made = await Sandbox.create();
      return fleet.hostOf(made) === other ? made : void (await made.kill());
    });
    expect(await output(sandbox, 'echo alive')).toBe('alive');
    expect(await bootsOfBase()).toMatchObject([{ snapshot: { host: other.name } }]);
    const marks = new Marks();
    await markNames({
      store: await storeOf(server),
      marks,
      doubts: new Doubts(),
      signal: new AbortController().signal,
    });
    expect(marks.has(keys.manifest((await bootsOfBase())[0].snapshot.id))).toBe(true);

    const copies = await Promise.all(times(4, () => Sandbox.create(snapshotId)));
    expect(copies.map((copy) => fleet.hostOf(copy))).not.toContain(other);
    await killAll([original, sandbox, ...copies]);
    await api('POST', `/nodes/${other.name}/drain`);
  },
);

test('a size that only one class of host can hold starts there every time, and one that none can hold is a 400', async () => {
  const large = await fleet.addHost({ SIMULATED_CPU: 'large', AENV_MAX_GUEST_MEMORY: '64GiB' });
  await Promise.all(fleet.apiServers.map((apiServer) => apiServer.api('GET', '/nodes')));
  await copyBase(fleet.apiServers[0], 'sized', { cpuCount: 2, memoryMiB: 131_072 });

  for (let count = 0; count < 4; count++) {
    const { status, body } = await api('POST', '/v2/sandboxes', { templateID: 'sized', memoryMB: 32_768 });
    expect([status, fleet.hostOf({ sandboxId: body.sandboxID })]).toEqual([201, large]);
    await Sandbox.kill(body.sandboxID);
  }
  const { body } = await api('POST', '/v2/sandboxes', { templateID: 'sized', memoryMB: 131_072 });
  expect(body).toMatchObject({ code: 400, message: expect.stringContaining('a host promises at most') });
  await api('POST', `/nodes/${large.name}/drain`);
});

test(
  'a worker in a pod moves its sandboxes before it stops, or saves them if nothing can take them',
  { tags: ['full'] },
  async () => {
    const pod = await fleet.addHost({ AENV_KUBERNETES_NODE: 'node-1', AENV_MAX_SANDBOXES: 100 });
    await Promise.all(fleet.apiServers.map((apiServer) => apiServer.api('GET', '/nodes')));
    const createInPod = () =>
      eventually(async () => {
        const made = await create();
        return fleet.hostOf(made.sandbox) === pod ? made : void (await made.sandbox.kill());
      });
    const moved = await createInPod();
    expect(await pod.stop('SIGTERM')).toBe(0);
    expect(fleet.hostOf(moved.sandbox)).not.toBe(pod);
    await moved.expectIntact();

    await moved.sandbox.kill();
    await pod.start();
    const others = fleet.hosts.slice(0, 3).map(({ name }) => `/nodes/${name}/drain`);
    await Promise.all(others.map((path) => api('POST', path)));
    const saved = await createInPod();
    expect(await pod.stop('SIGTERM')).toBe(0);
    expect(fleet.simulation.machines(saved.sandbox.sandboxId)).toEqual([]);
    await Promise.all(others.map((path) => api('DELETE', path)));
    await saved.expectIntact();
    await saved.sandbox.kill();
  },
);

test('a snapshot starts elsewhere once its host has lost power', async () => {
  const { sandbox, expectIntact } = await marked();
  const host = fleet.hostOf(sandbox);
  const { snapshotId } = await sandbox.createSnapshot();
  const durability = async () => (await fleet.apiServers[0].api('GET', `/snapshots/${snapshotId}`)).body.durability;
  await expect.poll(durability).toBe('durable');
  await fleet.simulation.powerOff(host);
  const copy = await Sandbox.create(snapshotId, fleet.apiServers[1].options);
  await expectIntact(copy);
  expect(fleet.hostOf(copy)).not.toBe(host);
});
