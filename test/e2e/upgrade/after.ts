// What must hold once this checkout has taken over from the release. The tests run in order, on one deployment.
import { Sandbox, Template } from 'e2b';
import { beforeAll, expect, test } from 'vitest';
import { ageTemplate, buildOf } from '../../support/catalog.ts';
import { leftBy } from '../../support/leftovers.ts';
import { eventually, marked, output } from '../../support/server.ts';
import { LONG_LIVED } from '../../support/size.ts';
import { eventsOf, makeScene, markAtPort, readAll, statusOf } from './before.ts';

const SET_UP_TIMEOUT_MS = 1_200_000;

const idsOf = (sandboxes) => sandboxes.map(({ sandboxId }) => sandboxId).sort();
const listed = async (query) => idsOf(await Sandbox.list({ query }).nextItems());

/**
 * `startRelease` gives a deployment: its API `server`, its `hosts`, a `temporal` client, and the two halves of its
 * upgrade, `stopRelease` and `startCheckout`.
 */
export function upgradeTests(startRelease) {
  let deployment, server, scene, vmmsBefore, stoppedAt;
  const vmmOf = ({ sandboxId }) => deployment.hosts.map((host) => host.vmmOf(sandboxId)).find(Boolean);
  const vmms = () => [scene.running.sandbox, scene.fork, scene.paused.sandbox, scene.suspended].map(vmmOf);

  beforeAll(async () => {
    deployment = await startRelease();
    ({ server } = deployment);
    scene = await makeScene(server);
    vmmsBefore = vmms();
    await deployment.stopRelease();
    stoppedAt = Date.now();
    await deployment.startCheckout();
  }, SET_UP_TIMEOUT_MS);

  test('machines that ran are adopted, and no other is started', () => {
    expect(vmmsBefore).toEqual([expect.any(Number), expect.any(Number), undefined, undefined]);
    expect(vmms()).toEqual(vmmsBefore);
  });

  test('gets and lists answer as they did', async () => {
    expect(scene.answers).toMatchObject({ listed: { length: 4 }, snapshots: { length: 1 }, template: { length: 1 } });
    expect(await readAll(server)).toMatchObject(scene.answers);
  });

  test('lists filter by metadata, state and template, and come in pages', async () => {
    const { running, fork, paused, suspended, answers } = scene;
    const metadata = { kept: 'yes' };
    expect(await listed({ metadata: { 'odd "key"': "it's é&=%" } })).toEqual(idsOf([running.sandbox, fork]));
    expect(await listed({ metadata: { ...metadata, role: 'suspended' } })).toEqual(idsOf([suspended]));
    expect(await listed({ metadata, state: ['paused'] })).toEqual(idsOf([paused.sandbox]));
    expect(await listed({ metadata, state: ['running'] })).toEqual(idsOf([running.sandbox, fork, suspended]));
    const countOf = async (template) =>
      (await server.api('GET', `/v2/sandboxes?metadata=kept%3Dyes&template=${template}`)).body.length;
    expect([await countOf('base'), await countOf('built')]).toEqual([4, 0]);

    const paged = [];
    for (const pages = Sandbox.list({ query: { metadata }, limit: 3 }); pages.hasNext;) {
      paged.push(...(await pages.nextItems()));
    }
    expect(paged.map(({ sandboxId }) => sandboxId)).toEqual(answers.listed.map(({ sandboxID }) => sandboxID));
  });

  test('a sandbox that had ended stays so, and keeps its history', async () => {
    expect((await server.api('GET', `/sandboxes/${scene.killed.sandboxId}`)).status).toBe(404);
    expect(await eventsOf(server, scene.killed)).toMatchObject({ endReason: 'killed' });
    const ended = async () => (await server.api('GET', '/v2/sandboxes?state=ended&metadata=kept%3Dyes')).body;
    await expect.poll(ended).toMatchObject([{ sandboxID: scene.killed.sandboxId, endReason: 'killed' }]);
  });

  test('an added key works, and a revoked one does not', async () => {
    const statusWith = async (key) =>
      (await server.api('GET', '/v2/sandboxes', undefined, { 'x-api-key': key })).status;
    expect([await statusWith(scene.keys.added), await statusWith(scene.keys.revoked)]).toEqual([200, 401]);
  });

  test("a sandbox with the release's agent and block daemon has steps and a diff", async () => {
    const { fork } = scene;
    const get = async (path) => (await server.api('GET', `/sandboxes/${fork.sandboxId}/${path}`)).body;
    const unwatched = await fork.commands.run('sleep 2; echo x > /tmp/new; exit 5', { background: true });
    await unwatched.disconnect();
    await expect.poll(() => get('steps')).toMatchObject({ steps: [{ number: 1, exitCode: 5 }] });
    expect((await get('diff?path=/tmp')).changes).toEqual([{ path: '/tmp/new', change: 'added', size: 2 }]);
  });

  test('a running sandbox keeps its processes, files, variables, port and signed URL', async () => {
    const { running, fork, waitingPid, signedUrl } = scene;
    const { sandbox } = running;
    for (const each of [sandbox, fork]) {
      await running.expectIntact(each);
      expect(await output(each, 'echo $SECRET; cat on-disk')).toBe('sealed\nwritten by the release');
      expect(await markAtPort(server, each)).toBe(sandbox.sandboxId);
    }
    expect(await (await fetch(signedUrl)).text()).toBe('written by the release');
    const waiting = await sandbox.commands.connect(waitingPid);
    await sandbox.commands.sendStdin(waitingPid, 'through\n');
    expect(await waiting.wait()).toMatchObject({ stdout: 'got through\n' });
  });

  test('a suspended sandbox wakes, and a paused one resumes, with their memory', async () => {
    const { suspended, paused } = scene;
    expect(await output(suspended, 'cat /proc/$(cat /dev/shm/pid)/comm')).toBe('sleep');
    await paused.sandbox.connect(LONG_LIVED);
    await paused.expectIntact();
    expect(await listed({ metadata: { kept: 'yes' }, state: ['paused'] })).toEqual([]);
  });

  test('TTLs that the release set run out, with a kill or a pause', async () => {
    const { expiring, autoPausing } = scene;
    const whenDid = (type, sandbox) =>
      eventually(async () => {
        const event = (await eventsOf(server, sandbox)).events.find((each) => each.type === type);
        return event && Date.parse(event.timestamp);
      });
    expect(await whenDid('end', expiring)).toBeGreaterThan(stoppedAt);
    expect(await eventsOf(server, expiring)).toMatchObject({ endReason: 'timeout' });
    await expect.poll(() => vmmOf(expiring)).toBeUndefined();

    expect(await whenDid('pause', autoPausing.sandbox)).toBeGreaterThan(stoppedAt);
    await expect.poll(() => listed({ state: ['paused'] })).toEqual(idsOf([autoPausing.sandbox]));
    await autoPausing.sandbox.connect(LONG_LIVED);
    await autoPausing.expectIntact();
    await autoPausing.sandbox.kill();
  });

  test('the build that was under way ends well, with each step done once', async () => {
    await eventually(async () => (await statusOf(server, scene.build)).status !== 'building', 200_000);
    const { status, reason, logEntries } = await statusOf(server, scene.build);
    expect({ status, reason }).toMatchObject({ status: 'ready' });
    expect(Date.parse(logEntries.at(-1).timestamp)).toBeGreaterThan(stoppedAt);
    const sandbox = await Sandbox.create('under-way');
    expect(await output(sandbox, 'cat steps')).toBe('first\nsecond');
    await sandbox.kill();
  });

  test('a snapshot and a template start with their processes, and a build can stand on the template', async () => {
    const restored = await Sandbox.create(scene.snapshotId);
    await scene.running.expectIntact(restored);
    const built = await Sandbox.create('built');
    expect(await output(built, 'cat built /proc/$(cat /dev/shm/pid)/comm')).toBe('built\nsleep');
    await Promise.all([restored.kill(), built.kill()]);

    await Template.build(Template().fromTemplate('built').runCmd('echo again >>built'), 'above', {
      cpuCount: 1,
      memoryMB: 256,
    });
    const above = await Sandbox.create('above');
    expect(await output(above, 'cat built')).toBe('built\nagain');
    await above.kill();
  });

  test('a template that no host can restore is booted again, with its start command', async () => {
    await ageTemplate(server, 'aged');
    const sandbox = await Sandbox.create('aged', { requestTimeoutMs: 200_000 });
    expect(await output(sandbox, 'cat built /proc/$(cat lock/pid)/comm')).toBe('built\nsleep');
    expect((await buildOf(server, 'aged')).boots).toHaveLength(1);
    await sandbox.kill();
  });

  test("the release's sandbox can be paused, resumed, forked and rolled back, and so can a new one", async () => {
    const fresh = await marked(LONG_LIVED);
    const { snapshotId } = await fresh.sandbox.createSnapshot();
    for (const [{ sandbox, expectIntact }, snapshotID] of [
      [scene.running, scene.snapshotId],
      [fresh, snapshotId],
    ]) {
      await sandbox.files.write('later', 'kept');
      await sandbox.pause();
      await sandbox.connect(LONG_LIVED);
      const [fork] = await sandbox.fork({ count: 1 });
      await expectIntact(fork);
      expect(await fork.files.read('later')).toBe('kept');
      await fork.kill();
      const { status } = await server.api('POST', `/sandboxes/${sandbox.sandboxId}/rollback`, { snapshotID });
      expect(status).toBeLessThan(300);
      await expectIntact();
      expect(await sandbox.files.exists('later')).toBe(false);
    }
  });

  test('killing everything leaves no sandbox, machine or open workflow, and a stop leaves nothing', async () => {
    for (const id of await listed()) expect(await Sandbox.kill(id)).toBe(true);
    expect(await listed()).toEqual([]);

    const { hosts, temporal } = deployment;
    const openWorkflows = async () => {
      const open = await Array.fromAsync(temporal.workflow.list({ query: "ExecutionStatus = 'Running'" }));
      return open.map(({ workflowId }) => workflowId).filter((id) => !/^(host|gc)\//.test(id));
    };
    await expect.poll(openWorkflows, { timeout: 200_000, interval: 500 }).toEqual([]);
    const processes = () => hosts.flatMap((host) => host.processes().map(({ command }) => command));
    await expect.poll(() => processes().filter((line) => /^\S*(qemu-system|firecracker)/.test(line))).toEqual([]);

    expect(await Promise.all(hosts.map((host) => host.stop('SIGTERM')))).toEqual(hosts.map(() => 0));
    await expect.poll(() => hosts.flatMap(leftBy)).toEqual([]);
  });
}
