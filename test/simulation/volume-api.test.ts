// Volumes on one server, through the stock SDKs. Garbage collection runs only when a test asks for a pass.
import { randomBytes, randomUUID } from 'node:crypto';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { AuthenticationError, Sandbox, Volume, VolumeError, VolumeNotFoundError, VolumePathNotFoundError } from 'e2b';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { SHARED_QUEUE } from '../../domain/names.ts';
import { User } from '../e2e/clients/user.ts';
import { holdToDocument } from '../support/openapi.ts';
import { AENV } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { fetchContent, folderOf } from '../support/volumes.ts';
import { simulatedServer } from './harness/index.ts';
import { cliTests } from './volumes/cli.ts';

const MIB = 2 ** 20;
const YEARS = 10 * 365 * 86_400;

const user = new User();
const world = { user };
let server;
beforeAll(async () => {
  server = world.server = await simulatedServer({ AENV_GC_INTERVAL_SECONDS: YEARS });
  await holdToDocument(server);
});
afterAll(async () => {
  await server?.destroy();
  user.stop();
});

const recordPath = (team) => join(server.home, `store/volumes/${team.id}.json`);
const recordOf = (team) => JSON.parse(readFileSync(recordPath(team), 'utf8'));
const writeRecord = (team, volumes, pending) =>
  writeFileSync(recordPath(team), JSON.stringify({ format: 1, volumes, pending }));
const namesOf = async (team) => (await Volume.list(team.options)).map(({ name }) => name);

test("a volume's life through the JS SDK", async () => {
  const made = await Volume.create('data');
  await expect(Volume.create('data')).rejects.toThrow(/400.*There is a volume called data/);
  expect(await Volume.list()).toEqual([{ volumeId: made.volumeId, name: 'data' }]);
  const volume = await Volume.connect(made.volumeId);

  const bytes = randomBytes(3 * MIB);
  const written = await volume.writeFile('/a b/ü+%', new Blob([bytes]).stream(), { force: true, uid: 7, mode: 0o644 });
  expect(written).toMatchObject({ name: 'ü+%', type: 'file', path: '/a b/ü+%', size: 3 * MIB, uid: 7, mode: 0o644 });
  expect(bytes.equals(await volume.readFile('/a b/ü+%', { format: 'bytes' }))).toBe(true);
  await volume.writeFile('/empty', '');
  expect(await volume.readFile('/empty')).toBe('');
  expect(await volume.updateMetadata('/empty', { gid: 5, mode: 0o600 })).toMatchObject({ gid: 5, mode: 0o600 });
  expect((await volume.list('/', { depth: 2 })).map(({ path }) => path)).toEqual(['/a b', '/a b/ü+%', '/empty']);
  await expect(volume.writeFile('/empty', randomBytes(20 * MIB))).rejects.toThrow(/409/);
  await expect(volume.makeDir('/no/parent')).rejects.toBeInstanceOf(VolumePathNotFoundError);
  await expect(volume.remove('/')).rejects.toBeInstanceOf(VolumeError);
  const { body } = await server.api('GET', '/volumes/data');
  expect(body).toMatchObject({ volumeID: made.volumeId, sizeMB: 65_536, limitBytes: 65_536 * MIB });
  expect(Math.floor(body.usedBytes / MIB)).toBe(3);
  await volume.remove('/a b');
  expect(await volume.exists('/a b/ü+%')).toBe(false);

  expect(existsSync(folderOf(server, made))).toBe(true);
  expect([await Volume.destroy(made.volumeId), await Volume.destroy(made.volumeId)]).toEqual([true, false]);
  await expect(Volume.connect(made.volumeId)).rejects.toBeInstanceOf(VolumeNotFoundError);
  expect(existsSync(folderOf(server, made))).toBe(false);
  const heir = await Volume.create('data');
  expect([await heir.list('/'), await volume.exists('/')]).toEqual([[], false]);
  const { body: entries } = await server.api('GET', '/admin/audit');
  expect(entries.map(({ action, subject }) => `${action} ${subject}`)).toEqual([
    'POST /volumes data',
    `DELETE /volumes/{id} ${made.volumeId}`,
    'POST /volumes data',
  ]);
  expect(JSON.stringify(entries) + server.log).not.toContain(made.token.slice(-64));
});

test("a volume's life through the Python SDK", async () => {
  const program = join(import.meta.dirname, '../e2e/clients/volumes.py');
  expect((await user.python([program, 'Volume'], { env: server.env })).stdout).toBe('done');
});

test.for([
  [{ name: 'a/b' }, /^name: /],
  [{ name: 'v', sizeMB: 0 }, /^sizeMB: /],
  [{ name: 'v', size_mb: 1 }, /write sizeMB/],
  [{ name: 'v', mode: 'ro' }, /^mode: .* not supported/],
  [{ name: 'v', fromVolume: 'data' }, /^fromVolume: .* not supported/],
  [{ name: 'v', image: 'busybox' }, /^image: .* not supported/],
])('a create with %j is refused', async ([fields, message]) => {
  expect(await server.api('POST', '/volumes', fields)).toMatchObject({
    status: 400,
    body: { message: expect.stringMatching(message) },
  });
});

test('bad input to a content route gets a 400 that names the field, with a code that is text', async () => {
  const volume = await Volume.create('strict');
  for (const [method, route, message, options] of [
    ['GET', 'path', /^path: /],
    ['GET', 'path?path=a&path=b', /^path: /],
    ['GET', 'file?path=a%00b', /^path: .*NUL/],
    ['GET', `file?path=${'é'.repeat(2049)}`, /^path: .*4095/],
    ['GET', 'dir?path=/&depth=11', /^depth: .*10/],
    ['POST', 'dir?path=a&uid=', /^uid: /],
    ['POST', 'dir?path=a&gid=4294967295', /^gid: /],
    ['POST', 'dir?path=a&mode=0o755', /^mode: /],
    ['PUT', 'file?path=a&force=maybe', /^force: /],
    ['PUT', 'file?path=a', /^content-encoding: /, { headers: { 'content-encoding': 'gzip' }, body: 'x' }],
    ['PATCH', 'path?path=/', /^mode: .*4095/, { body: '{"mode":4096}' }],
    ['PATCH', 'path?path=/', /^body: /, { body: '{' }],
  ]) {
    const answer = await fetchContent(server, volume, method, route, options);
    expect([answer.status, await answer.json()], route).toEqual([
      400,
      { code: 'bad_request', message: expect.stringMatching(message) },
    ]);
  }
  expect(await volume.list('/')).toEqual([]);
});

test('a browser is told to run no file', async () => {
  const volume = await Volume.create('pages');
  await volume.writeFile('/index.html', '<script>alert(1)</script>');
  for (const method of ['GET', 'HEAD']) {
    const answer = await fetchContent(server, volume, method, 'file?path=/index.html');
    expect(Object.fromEntries(answer.headers)).toMatchObject({
      'content-length': '25',
      'content-type': 'application/octet-stream',
      'content-disposition': 'attachment',
      'content-security-policy': expect.stringContaining('sandbox'),
      'x-content-type-options': 'nosniff',
    });
  }
});

test('a volume is not deleted while a sandbox has it mounted, be that paused or a fork', async () => {
  const [{ volumeId }, other] = [await Volume.create('mounted'), await Volume.create('unmounted')];
  const started = await user.node(
    [AENV, 'start', 'base', '-d', '--volume', '/a=b=mounted:ro', '--metadata', `volumeId=${other.volumeId}`],
    { env: server.env },
  );
  const sandbox = await Sandbox.connect(started.stdout);
  expect((await server.api('GET', `/sandboxes/${sandbox.sandboxId}`)).body.volumeMounts).toEqual([
    { name: 'mounted', path: '/a=b', readOnly: true },
  ]);
  expect(await Volume.destroy(other.volumeId)).toBe(true);
  const [fork] = await sandbox.fork();
  await sandbox.kill();
  await fork.pause();
  await expect(Volume.destroy(volumeId)).rejects.toThrow(`is mounted in ${fork.sandboxId}; kill`);
  await fork.kill();
  expect(await Volume.destroy(volumeId)).toBe(true);
});

test('a token opens one volume, does only what its key may, and ends with that key', async () => {
  const team = await addTeam(server, 'tokens');
  const [volume, other] = [await Volume.create('one', team.options), await Volume.create('other', team.options)];
  await volume.writeFile('/file', 'text');
  await expect(other.list('/', { token: volume.token })).rejects.toBeInstanceOf(AuthenticationError);

  const reader = await addKey(server, 'reader', { team: team.name, readOnly: true });
  const reading = await Volume.connect(volume.volumeId, reader.options);
  expect(await reading.readFile('/file')).toBe('text');
  for (const change of [
    () => reading.writeFile('/file', 'changed', { force: true }),
    () => reading.makeDir('/folder'),
    () => reading.updateMetadata('/file', { mode: 0 }),
    () => reading.remove('/file'),
  ]) {
    await expect(change()).rejects.toThrow(/read-only/);
  }

  await server.api('DELETE', '/keys/reader');
  await addKey(server, 'reader', { team: team.name });
  await expect(reading.readFile('/file')).rejects.toBeInstanceOf(AuthenticationError);
  const { body: ofRoot } = await server.api('GET', '/volumes/one', undefined, { 'x-team-id': team.name });
  expect(await volume.readFile('/file', { token: ofRoot.token })).toBe('text');
});

test('a full volume refuses its own writers alone, and keeps what it had', async () => {
  const { body } = await server.api('POST', '/volumes', { name: 'small', sizeMB: 1 });
  const [small, roomy] = [await Volume.connect(body.volumeID), await Volume.create('roomy')];
  await small.writeFile('/file', 'before');
  const answer = await fetchContent(server, small, 'PUT', 'file?path=/file&force=true', {
    body: Buffer.alloc(20 * MIB),
  });
  expect([answer.status, await answer.json()]).toEqual([
    507,
    { code: 'insufficient_storage', message: expect.stringContaining('full') },
  ]);
  expect(await small.readFile('/file')).toBe('before');
  expect((await roomy.writeFile('/file', Buffer.alloc(2 * MIB))).size).toBe(2 * MIB);
});

test("volumes count as a team's stored bytes, and can grow only by what its quota has left", async () => {
  const team = await addTeam(server, 'metered', { quotas: { maxStoredBytes: 10 * MIB } });
  const [first, second] = [await Volume.create('first', team.options), await Volume.create('second', team.options)];
  const write = (volume, mib) => volume.writeFile(`/${randomUUID()}`, Buffer.alloc(mib * MIB, 1));
  const untilLimits = (...mib) =>
    expect
      .poll(async () => (await team.api('GET', '/volumes')).body.map(({ limitBytes }) => Math.round(limitBytes / MIB)))
      .toEqual(mib);
  await expect(write(first, 11)).rejects.toThrow(/507/);
  await write(first, 8);
  // No call asks for this measurement.
  await untilLimits(10, 2);
  await expect(write(second, 3)).rejects.toThrow(/507/);
  const listed = (await server.api('GET', '/admin/teams')).body.find(({ name }) => name === team.name);
  expect(Math.round(listed.use.storedBytes / MIB)).toBe(8);
  await pass();
  const usageBy = async (by) => (await team.api('GET', `/usage?by=${by}`)).body.rows;
  for (const by of ['team', 'template']) {
    expect(await usageBy(by)).toMatchObject([{ group: null, storedBytes: listed.use.storedBytes }]);
  }

  await server.api('PATCH', `/admin/teams/${team.id}`, { quotas: { maxStoredBytes: 5 * MIB } });
  expect(await team.api('POST', '/volumes', { name: 'third' })).toMatchObject({
    status: 429,
    body: { message: expect.stringContaining('max-stored') },
  });
  await untilLimits(8, 0);
  await Volume.destroy(first.volumeId, team.options);
  await untilLimits(5);
  await write(second, 3);
  await server.api('PATCH', `/admin/teams/${team.id}`, { quotas: { maxStoredBytes: null } });
  await usageBy('team');
  await untilLimits(65_536);
});

test('a team has at most 1,000 volumes', async () => {
  const team = await addTeam(server, 'many');
  await Volume.create('real', team.options);
  const {
    volumes: [real],
  } = recordOf(team);
  const others = Array.from({ length: 999 }, (_, at) => ({ ...real, id: randomUUID(), name: `other-${at}` }));
  writeRecord(team, [...others, real], []);
  expect(await namesOf(team)).toHaveLength(1000);
  await expect(Volume.create('more', team.options)).rejects.toThrow(/409.*1000 volumes/);
  await Volume.destroy(real.id, team.options);
  await Volume.create('more', team.options);
});

const pass = (graceSeconds = 3_600) =>
  server.temporal.workflow.execute('collectGarbage', {
    taskQueue: SHARED_QUEUE,
    workflowId: randomUUID(),
    args: [{ graceSeconds }],
  });

test('garbage collection finishes what a crash left of a create or a delete, and touches nothing else', async () => {
  const team = await addTeam(server, 'crashed');
  const volumes = {};
  for (const name of ['live', 'inFlight', 'halfMade', 'halfDeleted', 'unknown', 'restored'])
    volumes[name] = await Volume.create(name, team.options);
  await volumes.restored.writeFile('/file', 'text');
  const pending = [
    { id: volumes.inFlight.volumeId, state: 'creating', since: Date.now() },
    { id: volumes.halfMade.volumeId, state: 'creating', since: 0 },
    { id: volumes.halfDeleted.volumeId, state: 'removing', since: 0 },
    { id: randomUUID(), state: 'creating', since: 0 },
    { id: volumes.restored.volumeId, state: 'creating', since: 0 },
  ];
  writeRecord(
    team,
    recordOf(team).volumes.filter(({ name }) => name === 'live'),
    pending,
  );
  // Its folder is still there.
  await expect.poll(() => volumes.halfDeleted.exists('/')).toBe(false);
  await Volume.create('halfMade', team.options);

  const folders = () => Object.keys(volumes).filter((name) => existsSync(folderOf(server, volumes[name])));
  await pass();
  expect(folders()).toEqual(['live', 'inFlight', 'unknown', 'restored']);
  expect([await namesOf(team), recordOf(team).pending]).toEqual([['halfMade', 'live'], pending.slice(0, 1)]);

  await pass(0);
  expect([folders(), recordOf(team).pending]).toEqual([['live', 'unknown', 'restored'], []]);
  const strangers = JSON.stringify([volumes.unknown.volumeId, volumes.restored.volumeId].sort());
  await expect.poll(() => server.log).toContain(`"volumes":${strangers}`);
});

test('a team with a volume is not removed, and nothing of its volumes outlives it', { tags: ['full'] }, async () => {
  const team = await addTeam(server, 'leaving');
  const [volume, halfMade] = [await Volume.create('kept', team.options), await Volume.create('half', team.options)];
  const pending = [{ id: halfMade.volumeId, state: 'creating', since: 0 }];
  writeRecord(
    team,
    recordOf(team).volumes.filter(({ name }) => name === 'kept'),
    pending,
  );
  const remove = () => server.api('DELETE', `/admin/teams/${team.id}`);
  expect(await remove()).toMatchObject({ status: 409, body: { message: expect.stringContaining('aenv volume ls') } });
  await Volume.destroy(volume.volumeId, team.options);
  expect((await remove()).status).toBe(204);
  await expect(volume.list('/')).rejects.toBeInstanceOf(AuthenticationError);
  await pass();
  expect([folderOf(server, volume), folderOf(server, halfMade), recordPath(team)].filter(existsSync)).toEqual([]);
  expect(await namesOf(await addTeam(server, 'leaving'))).toEqual([]);
});

describe('the CLI', () => cliTests(world));

test('the server has blamed itself for nothing', () => {
  expect(server.log).not.toMatch(/"level":"(error|fatal)"|a request failed|an RPC failed|could not (collect|remove)/);
});
