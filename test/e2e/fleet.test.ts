/**
 * Later tests build on earlier ones.
 * @module-tag again
 */
import { text } from 'node:stream/consumers';
import { connect } from 'node:tls';
import { Sandbox, Template } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Channel } from '../../fleet/channel/index.ts';
import { diskSpace } from '../../store/disk-space.ts';
import { TestFleet } from '../support/fleet.ts';
import { S3_MISSING } from '../support/s3.ts';
import { AENV, eventually, marked, output } from '../support/server.ts';
import { SmallDisk } from '../support/small-disk.ts';
import { startTemporalGate } from '../support/temporal-gate.ts';
import { operations } from './fleet/operations.ts';
import { outages, pauseWithFailedPersist } from './fleet/outages.ts';

const PER_HOST = 4;
const LOST_SECONDS = 18;

describe.skipIf(S3_MISSING)(`two API servers and three hosts${S3_MISSING ? ` (${S3_MISSING})` : ''}`, () => {
  let fleet;
  let api;
  let gate;
  const secured = operations();
  beforeAll(async () => {
    const settings = { AENV_MAX_SANDBOXES: PER_HOST, AENV_HOST_LOST_SECONDS: LOST_SECONDS, AENV_PERSIST_ATTEMPTS: 2 };
    fleet = await TestFleet.start({ apiServers: 2, hosts: 3, settings, hostSettings: secured.hostSettings() });
    gate = await startTemporalGate(fleet);
    api = (...call) => fleet.apiServers[1].api(...call);
  });
  afterAll(async () => {
    await fleet?.destroy();
    gate?.close();
    secured.remove();
  });

  const create = (options) => marked({ timeoutMs: 900_000, ...options });
  const killAll = (sandboxes) => Promise.all(sandboxes.map((sandbox) => sandbox.kill()));
  const detailOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}`)).body;
  const eventsOf = async ({ sandboxId }) => (await api('GET', `/sandboxes/${sandboxId}/events`)).body;
  const nodeOf = async ({ name }) => (await api('GET', `/nodes/${name}`)).body;

  /** A sandbox on that host, since placement is not to be told. */
  async function createOn(host) {
    const spare = [];
    for (;;) {
      const sandbox = await Sandbox.create({ timeoutMs: 900_000 });
      if (fleet.hostOf(sandbox) === host) return killAll(spare).then(() => marked(sandbox));
      spare.push(sandbox);
    }
  }

  test('the hosts have joined, in a namespace that they registered themselves', async () => {
    const nodes = JSON.parse((await fleet.aenv(['node', 'ls'])).stdout);
    expect(nodes.map(({ id, state }) => [id, state])).toEqual(fleet.hosts.map(({ name }) => [name, 'ready']).sort());
    const { config } = await fleet.temporal.workflowService.describeNamespace({ namespace: 'fleet' });
    expect(Number(config.workflowExecutionRetentionTtl.seconds)).toBe(30 * 86_400);
    expect((await api('GET', '/nodes/nowhere')).status).toBe(404);
  });

  test('an API server and a host each prove that they know the cluster secret', async () => {
    const [{ name, address }, other] = fleet.hosts;
    const host = { name, url: `https://${address}:8001` };
    const report = async (secret, record) => {
      const channel = new Channel(new ClusterSecret(secret));
      return channel.call(record, 'report', {}).finally(() => channel.close());
    };
    const secret = fleet.settings.AENV_CLUSTER_SECRET;
    await expect(report(secret, host)).resolves.toHaveProperty('load');
    await expect(report('wrong', host)).rejects.toThrow('cannot be reached');
    await expect(report(secret, { ...host, name: other.name })).rejects.toThrow('cannot be reached');
    const stranger = connect({ host: address, port: 8001, rejectUnauthorized: false });
    stranger.write('POST /rpc/report HTTP/1.1\r\nHost: host\r\nConnection: close\r\n\r\n');
    expect(await text(stranger).catch(() => '')).toBe('');
  });

  test.each([
    ['cluster secret', { AENV_CLUSTER_SECRET: 'x'.repeat(32) }],
    ['Temporal namespace', { TEMPORAL_NAMESPACE: 'default' }],
  ])('a process with another %s does not start', async (what, wrong) => {
    const env = { ...fleet.apiServers[0].settings, ...wrong };
    const { stderr } = await execa(process.execPath, [AENV, 'api'], { env, reject: false });
    expect(stderr).toContain(`aenv: This store belongs to another ${what}`);
  });

  test('a process that may not register its namespace says what an administrator must run', async () => {
    const env = { ...fleet.apiServers[0].settings, ...gate.env, TEMPORAL_NAMESPACE: 'managed' };
    const { stderr } = await execa(process.execPath, [AENV, 'api'], { env, reject: false });
    expect(stderr).toMatch(/^aenv: .*administrator to run: temporal operator namespace create --namespace managed .*$/);
  });

  secured.describeTests(() => fleet);

  test(
    'a worker restarts, now with TLS and a key for Temporal, without its machines, and a command sent meanwhile waits for it',
    { tags: ['full'] },
    async () => {
      const { sandbox, expectIntact } = await create();
      const host = fleet.hostOf(sandbox);
      const vmm = host.vmmOf(sandbox.sandboxId);
      expect(await host.stop('SIGTERM')).toBe(0);
      expect((await nodeOf(host)).state).toBe('unreachable');
      Object.assign(host.settings, gate.env);
      await Promise.all([expectIntact(), host.start()]);
      expect(host.vmmOf(sandbox.sandboxId)).toBe(vmm);
      await sandbox.kill();
    },
  );

  test(
    'a drain moves sandboxes with their processes, while they are in use, and ends once all is durable',
    { tags: ['full'] },
    async () => {
      const running = await create();
      const host = fleet.hostOf(running.sandbox);
      const paused = await marked((await running.sandbox.fork({ timeoutMs: 900_000 }))[0]);
      await paused.sandbox.pause();
      const { endAt } = await detailOf(running.sandbox);

      const drain = fleet.aenv(['node', 'drain', host.name]);
      await eventually(() => !host.vmmOf(running.sandbox.sandboxId));
      await running.expectIntact();
      await drain;
      expect(await nodeOf(host)).toMatchObject({ state: 'drained', load: { sandboxCount: 0, localSnapshotCount: 0 } });
      expect(await detailOf(running.sandbox)).toMatchObject({ state: 'running', endAt });
      expect((await eventsOf(running.sandbox)).events.at(-1)).toMatchObject({
        type: 'move',
        node: fleet.hostOf(running.sandbox).name,
      });
      await paused.sandbox.connect();
      expect(fleet.hostOf(paused.sandbox)).not.toBe(host);
      await paused.expectIntact();

      await fleet.aenv(['node', 'undrain', host.name]);
      expect((await nodeOf(host)).state).toBe('ready');
      await killAll([running.sandbox, paused.sandbox]);
    },
  );

  outages(() => fleet, createOn);

  test('when one host is destroyed and another cut off, what was durable lives on and the rest says why it ended', async () => {
    const [destroyed, cutOff, survivor] = fleet.hosts;
    const neverDurable = await createOn(destroyed);
    await pauseWithFailedPersist(fleet, neverDurable.sandbox);
    const setDraining = (method) =>
      Promise.all([cutOff, survivor].map(({ name }) => api(method, `/nodes/${name}/drain`)));
    await setDraining('POST');
    // It ends only on a host that comes to it after the loss.
    const step = `[ $(date +%s) -gt ${Math.ceil(Date.now() / 1000) + LOST_SECONDS} ] || sleep 999; touch built`;
    const recipe = Template().fromTemplate('base').runCmd(step);
    const build = await Template.buildInBackground(recipe, 'moved', { cpuCount: 1, memoryMB: 256 });
    await eventually(async () => (await nodeOf(destroyed)).load.sandboxCount === 1);
    await setDraining('DELETE');

    const [durable, running, stale] = [await createOn(destroyed), await createOn(destroyed), await createOn(cutOff)];
    await fleet.aenv(['pause', '--wait', durable.sandbox.sandboxId]);
    const { snapshotId } = await running.sandbox.createSnapshot();
    await eventually(async () => (await api('GET', `/snapshots/${snapshotId}`)).body.durability === 'durable');

    await destroyed.destroy();
    cutOff.cutOff();
    const latePause = api('POST', `/sandboxes/${stale.sandbox.sandboxId}/pause`);
    await durable.sandbox.connect({ timeoutMs: 900_000 });
    expect(fleet.hostOf(durable.sandbox)).toBe(survivor);
    await durable.expectIntact();

    for (const { sandbox } of [running, neverDurable, stale]) {
      expect(await eventually(async () => (await eventsOf(sandbox)).endReason, 90_000)).toBe('host-lost');
      expect(await sandbox.isRunning()).toBe(false);
    }
    expect((await latePause).status).toBe(404);
    expect([(await nodeOf(destroyed)).state, (await nodeOf(cutOff)).state]).toEqual(['lost', 'lost']);
    await running.expectIntact(await Sandbox.create(snapshotId));
    await durable.expectIntact();

    // Not even an API server that has missed the news would get through.
    expect(cutOff.vmmOf(stale.sandbox.sandboxId)).toBeDefined();
    const channel = new Channel(new ClusterSecret(fleet.settings.AENV_CLUSTER_SECRET));
    const record = { name: cutOff.name, url: `https://${cutOff.address}:8001` };
    cutOff.heal();
    const firstAnswer = await eventually(() =>
      channel.call(record, 'findSandbox', { id: stale.sandbox.sandboxId }).then(
        (found) => ({ found }),
        () => undefined,
      ),
    );
    channel.close();
    expect(firstAnswer).toEqual({ found: null });
    expect(cutOff.vmmOf(stale.sandbox.sandboxId)).toBeUndefined();
    expect(
      await fleet.s3.count(`snapshots/${stale.sandbox.sandboxId.slice(0, 2)}/${stale.sandbox.sandboxId}-1.json`),
    ).toBe(0);

    await eventually(async () => (await nodeOf(cutOff)).state === 'ready');
    expect(await output((await createOn(cutOff)).sandbox, 'echo back')).toBe('back');

    await eventually(async () => (await Template.getBuildStatus(build)).status !== 'building', 90_000);
    expect(await (await Sandbox.create('moved')).files.exists('built')).toBe(true);
  }, 240_000);

  test(
    'a host with a full disk gets no sandbox, and one that paused there resumes elsewhere',
    { tags: ['full'] },
    async () => {
      const disk = new SmallDisk();
      onTestFinished(() => disk.remove());
      const others = fleet.hosts.filter(({ namespace }) => namespace);
      const setDraining = (method) => Promise.all(others.map(({ name }) => api(method, `/nodes/${name}/drain`)));
      for (const { sandboxId } of await Sandbox.list().nextItems()) await Sandbox.kill(sandboxId);
      const full = await fleet.addHost({}, disk.path);
      await setDraining('POST');
      const { sandbox, expectIntact } = await createOn(full);
      await setDraining('DELETE');

      disk.leave(diskSpace(disk.path).reserveBytes);
      await sandbox.pause();
      await sandbox.connect();
      await expectIntact();
      const created = await Sandbox.create();
      for (const each of [sandbox, created]) expect(others).toContain(fleet.hostOf(each));
      expect((await nodeOf(full)).problem).toContain('disk is full');
      expect((await api('GET', '/health')).status).toBe(204);
    },
  );
});
