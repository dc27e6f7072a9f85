// The export workflow and its records. A simulated disk has no file system, so an export here waits at its registry, and
// then finds that its tag stands for the snapshot already.
import { randomBytes, randomUUID } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { EXPORT_KEPT_MS } from '../../domain/exports.ts';
import { randomId } from '../../domain/ids.ts';
import { imageOf, LAYER_TYPE } from '../../host/exports/image.ts';
import { digestOf } from '../../host/images/source.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { Exports, TeamExports } from '../../store/exports.ts';
import { keys } from '../../store/keys.ts';
import { updateRecord } from '../../store/records.ts';
import { User } from '../e2e/cli-user.ts';
import { listen } from '../support/image-server.ts';
import { eventually } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { filesWith, marker, textOf } from '../support/traces.ts';
import { simulatedFleet, simulatedServer } from './harness/index.ts';

const SLOW = { tags: ['full'] };

let server, store, records;
beforeAll(async () => {
  server = await simulatedServer({
    AENV_GC_INTERVAL_SECONDS: 1,
    AENV_GC_GRACE_SECONDS: 1,
    AENV_RECORD_KEEP_SECONDS: 1,
  });
  store = new DirectoryStore(join(server.home, 'store'));
  records = new Exports(store);
});
afterAll(() => server?.destroy());

const newTeam = (change) => addTeam(server, randomId(), { privateRegistries: true, ...change });
const isStored = (key) => existsSync(join(server.home, 'store', key));
const viewOf = async (team, id) => (await team.api('GET', `/exports/${id}`)).body;
const untilState = (team, id, state) => expect.poll(async () => (await viewOf(team, id)).state).toBe(state);

/** It answers nothing until `release` has been given the snapshot that every tag stands for. */
async function slowRegistry() {
  const released = Promise.withResolvers();
  const { host, requests } = await listen(async (req, res) => {
    if (!req.headers.authorization) return res.writeHead(401, { 'www-authenticate': 'Basic' }).end();
    const snapshot = { id: await released.promise, createdAt: '' };
    const { manifest } = imageOf({ snapshot, layer: { mediaType: LAYER_TYPE }, env: {}, settings: {} });
    res.writeHead(req.method === 'POST' ? 202 : 200, { location: '/upload' }).end(manifest);
  });
  const password = marker();
  const waiting = () => requests.filter(({ headers, socket }) => headers.authorization && !socket.destroyed);
  const push = (team, snapshotID, tag = 'latest') =>
    team.api('POST', '/exports', {
      snapshotID,
      image: `${host}/app:${tag}`,
      logins: { [host]: { username: 'u', password } },
    });
  return { host, password, waiting, push, release: released.resolve };
}

async function gcPasses(count) {
  const schedule = server.temporal.schedule.getHandle('aenv-gc');
  for (let after = new Date(); count > 0; count--) {
    const next = async () => (await schedule.describe()).info.recentActions.find(({ takenAt }) => takenAt > after);
    const { action, takenAt } = await eventually(next);
    await server.temporal.workflow.getHandle(action.workflow.workflowId).result();
    after = takenAt;
  }
}

/** What a finished export to an archive leaves. */
async function addArchive(team, bytes) {
  const archive = { id: randomUUID(), bytes: bytes.length, digest: digestOf(bytes) };
  const [id, createdAt] = [randomId(), new Date().toISOString()];
  const record = { id, snapshotName: 'gone', snapshot: { id, host: 'host' }, templateId: id, image: 'localhost/app:1' };
  await records.add(team.id, { ...record, toArchive: true, force: false, state: 'running', createdAt });
  await store.upload(keys.archive(id, archive.id), Readable.from([bytes]));
  const result = { digest: archive.digest, layers: 1, sourceLayers: 0, notes: ['A note.'] };
  await records.end(team.id, id, { state: 'finished', result, archive });
  return { id, key: keys.archive(id, archive.id) };
}

test('an export keeps its snapshot and its login only until it is cancelled, and shows the login nowhere', async () => {
  const [team, registry] = [await newTeam(), await slowRegistry()];
  const sandbox = await Sandbox.create(team.options);
  const { snapshotId } = await sandbox.createSnapshot({ name: 'saved' });
  const { status, body } = await registry.push(team, 'saved');
  const { exportID: id } = body;
  expect([status, body]).toMatchObject([
    202,
    { state: 'running', snapshotID: 'saved', image: `${registry.host}/app:latest` },
  ]);
  await expect.poll(async () => (await viewOf(team, id)).progress).toEqual({ phase: 'preparing' });

  const manifest = keys.manifest((await records.find(team.id, id)).snapshot.id);
  await eventually(() => isStored(manifest));
  await Promise.all([sandbox.kill(), Sandbox.deleteSnapshot(snapshotId, team.options)]);
  await gcPasses(5);
  expect(isStored(manifest)).toBe(true);
  expect((await server.api('DELETE', `/admin/teams/${team.id}`)).body.message).toContain('aenv export ls');
  expect(await filesWith(join(server.home, 'store'), registry.password)).toEqual([]);

  expect((await team.api('DELETE', `/exports/${id}`)).status).toBe(204);
  await untilState(team, id, 'cancelled');
  await expect.poll(registry.waiting).toEqual([]);
  await eventually(() => !isStored(manifest));
  expect(await records.find(team.id, id)).not.toHaveProperty('sealedLogins');
  const history = await server.temporal.workflow.getHandle(`export/${id}`).fetchHistory();
  const audit = JSON.stringify((await server.api('GET', '/admin/audit')).body);
  expect(textOf(history) + server.log + audit).not.toContain(registry.password);
  expect(textOf(history)).not.toContain('sealed.v1');
  for (const text of ['POST /exports', 'DELETE /exports/{id}', id, `${registry.host}/app`])
    expect(audit).toContain(text);
});

test('a repeated request joins, a rival for the tag is refused, and a team runs only so many', async () => {
  const [team, registry] = [await newTeam(), await slowRegistry()];
  const answers = await Promise.all([1, 1, 2, 3, 4, 5].map((tag) => registry.push(team, 'base', tag)));
  const ids = new Set(answers.flatMap(({ body }) => body.exportID ?? []));
  expect([ids.size, answers.map(({ status }) => status)]).toEqual([4, expect.arrayContaining([202, 429])]);
  const [{ exportID: first, image }] = (await team.api('GET', '/exports')).body;
  expect((await registry.push(team, 'base', image.at(-1))).body.exportID).toBe(first);
  expect((await team.api('POST', '/exports', { snapshotID: 'base', image, force: true })).status).toBe(409);

  await server.temporal.workflow.getHandle(`export/${first}`).terminate();
  expect((await registry.push(team, 'base', 6)).status).toBe(202);
  expect(await viewOf(team, first)).toMatchObject({
    state: 'failed',
    error: expect.stringContaining('without a result'),
  });
  registry.release((await records.find(team.id, first)).snapshot.id);
  const states = async () => (await team.api('GET', '/exports')).body.map(({ state }) => state).sort();
  await expect.poll(states).toEqual(['failed', ...Array(4).fill('finished')]);
});

test("a push obeys its team's rule for private registries, and bad names are refused at once", async () => {
  const [team, registry] = [await newTeam({ privateRegistries: false }), await slowRegistry()];
  const { exportID: id } = (await registry.push(team, 'base')).body;
  await untilState(team, id, 'failed');
  expect((await viewOf(team, id)).error).toContain('--private-registries');
  expect((await team.api('GET', `/exports/${id}/archive`)).status).toBe(409);
  for (const image of ['Upper', `app@sha256:${'a'.repeat(64)}`, 'https://example.test/app'])
    expect((await team.api('POST', '/exports', { snapshotID: 'base', image })).status).toBe(400);
  expect((await team.api('POST', '/exports', { snapshotID: 'absent', image: 'app' })).status).toBe(404);
});

test("an archive is read in ranges, and counts as its team's until it expires", async () => {
  const [team, bytes] = [await newTeam({ quotas: { maxStoredBytes: 9_000_000 } }), randomBytes(9_000_000)];
  const { id, key } = await addArchive(team, bytes);
  const { key: reader } = await addKey(server, randomId(), { team: team.name, readOnly: true });
  async function read(headers) {
    const response = await fetch(`${server.url}/exports/${id}/archive`, {
      headers: { 'x-api-key': reader, ...headers },
    });
    return [response.status, digestOf(Buffer.from(await response.arrayBuffer()))];
  }
  expect(await read()).toEqual([200, digestOf(bytes)]);
  expect(await read({ range: 'bytes=5-' })).toEqual([206, digestOf(bytes.subarray(5))]);
  expect(await read({ range: 'bytes=5-', 'if-range': '"other"' })).toEqual([200, digestOf(bytes)]);

  const stored = async () =>
    (await server.api('GET', '/admin/teams')).body.find(({ name }) => name === team.name).use.storedBytes;
  await expect.poll(stored).toBe(bytes.length);
  expect((await team.api('POST', '/exports', { snapshotID: 'base', image: 'app', archive: true })).status).toBe(429);
  await gcPasses(3);
  expect(isStored(key)).toBe(true);

  const endedAt = new Date(Date.now() - EXPORT_KEPT_MS).toISOString();
  await updateRecord(store, keys.exports(team.id), TeamExports, (all) => ({
    ...all,
    exports: [{ ...all.exports[0], endedAt }],
  }));
  expect((await read())[0]).toBe(404);
  await eventually(() => !isStored(key));
  await expect.poll(stored).toBe(0);
  expect((await server.api('DELETE', `/admin/teams/${team.id}`)).status).toBe(204);
  expect(isStored(keys.exports(team.id))).toBe(false);
});

test('the CLI saves an archive whole or not at all, and then deletes it on the server', SLOW, async () => {
  const [team, user, bytes] = [await newTeam(), new User(), randomBytes(100_000)];
  onTestFinished(() => rmSync(user.home, { recursive: true }));
  await user.ok('auth', '--url', server.url, '--api-key', team.key);
  const [{ id, key }, path] = [await addArchive(team, bytes), join(user.home, 'out/app.tar')];
  user.write({ 'out/app.tar': 'mine' });
  expect(await user.refusal('export', 'watch', id, path)).toContain('--force');
  expect(await user.refusal('snapshot', 'export', 'base', path)).toContain('--force');

  writeFileSync(join(server.home, 'store', key), Buffer.alloc(bytes.length));
  expect((await user.run(['export', 'watch', id, path, '--force'])).stderr).toContain('does not match its digest');
  expect([readFileSync(path, 'utf8'), readdirSync(join(user.home, 'out'))]).toEqual(['mine', ['app.tar']]);

  writeFileSync(join(server.home, 'store', key), bytes);
  expect(await user.run(['export', 'watch', id, path, '--force'])).toMatchObject({
    stdout: path,
    stderr: expect.stringContaining('A note.'),
  });
  expect([digestOf(readFileSync(path)), isStored(key), await user.json('export', 'ls')]).toEqual([
    digestOf(bytes),
    false,
    [],
  ]);
});

test('an export outlives the death of its API server and its worker', SLOW, async () => {
  const [team, registry] = [await newTeam(), await slowRegistry()];
  const { exportID: id } = (await registry.push(team, 'base')).body;
  await eventually(() => registry.waiting().length > 0);
  await server.stop('SIGKILL');
  await server.start();
  registry.release((await records.find(team.id, id)).snapshot.id);
  await untilState(team, id, 'finished');
});

test('an export goes to another host when its own is lost', SLOW, async () => {
  const fleet = await simulatedFleet({ apiServers: 1, settings: { AENV_HOST_LOST_SECONDS: 21 } });
  onTestFinished(fleet.destroy);
  const [api] = fleet.apiServers;
  const { snapshotId: snapshotID } = await (await Sandbox.create(api.options)).createSnapshot();
  await eventually(
    async () => (await api.api('GET', `/snapshots/${encodeURIComponent(snapshotID)}`)).body.durability === 'durable',
  );
  const reached = fleet.hosts.map((host) => fleet.steps.hold('blocks.sealDisk', { host }).reached.then(() => host));
  await api.api('POST', '/exports', { snapshotID, image: 'app', archive: true });
  const first = await Promise.race(reached);
  await fleet.simulation.powerOff(first);
  expect(new Set(await Promise.all(reached)).size).toBe(2);
});
