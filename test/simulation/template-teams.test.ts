// Two teams' templates, snapshots and builds, in a fleet of two API servers.
import { createHash, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { Sandbox, Template } from 'e2b';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { randomId } from '../../domain/ids.ts';
import { templateIdOf } from '../../store/catalog.ts';
import { HUB } from '../support/fleet.ts';
import { eventually, output } from '../support/server.ts';
import { times } from '../support/size.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { simulatedFleet } from './harness/index.ts';

const SMALL = { cpuCount: 1, memoryMB: 256 };

let fleet, root, red, blue, plain;
beforeAll(async () => {
  fleet = await simulatedFleet({ hosts: 1, settings: { AENV_MAX_GUEST_MEMORY: '64GiB' } });
  [root] = fleet.apiServers;
  [red, blue, plain] = [await addTeam(root, 'red'), await addTeam(root, 'blue'), await addKey(root, 'plain')];
});
afterEach(() => fleet.steps.reset());
afterAll(() => fleet?.destroy());

const run = (command) => ({ type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', command] });
const onBase = (...steps) => ({ stages: [{ from: { template: 'base' }, steps }] });
const refused = (status, text) => ({ status, body: { message: expect.stringContaining(text) } });

async function request(team, name, fields) {
  const { status, body } = await team.api('POST', '/v3/templates', { name, ...SMALL, ...fields });
  expect([status, body.message]).toEqual([202, undefined]);
  const path = `/templates/${body.templateID}/builds/${body.buildID}`;
  const statusOf = async () => (await team.api('GET', `${path}/status`)).body;
  return {
    ...body,
    path,
    start: (plan, through = team) => through.api('POST', `/v2${path}`, plan),
    ended: () => eventually(() => statusOf().then((now) => ['ready', 'error'].includes(now.status) && now)),
  };
}

async function build(team, name, plan, fields) {
  const requested = await request(team, name, fields);
  expect(await requested.start(plan)).toMatchObject({ status: 202 });
  const { status, reason, logEntries } = await requested.ended();
  expect([status, reason]).toEqual(['ready', undefined]);
  return { ...requested, log: logEntries.map(({ message }) => message) };
}

/** A template whose file /mark holds `mark`. */
const marked = (team, name, mark, fields) => build(team, name, onBase(run(`echo ${mark} > /mark`)), fields);

async function markIn(team, template) {
  const sandbox = await Sandbox.create(template, team.options);
  return output(sandbox, 'cat /mark').finally(() => sandbox.kill());
}

async function sandboxOf(team, options) {
  const sandbox = await Sandbox.create({ ...team.options, ...options });
  onTestFinished(() => sandbox.kill());
  return sandbox;
}

const listed = async (team, path = '/templates') => (await team.api('GET', path)).body.flatMap(({ names }) => names);

/** A registry at a private address, which counts who connects. */
async function privateRegistry() {
  const server = createServer((socket) => void (registry.connections++, socket.destroy()));
  await once(server.listen(0, HUB), 'listening');
  onTestFinished(() => void server.close());
  const registry = { image: `${HUB}:${server.address().port}/app:1`, connections: 0 };
  return registry;
}

const readsOf = (name) => [
  ...[
    '',
    '/builds',
    '/tags',
    '/tags/count',
    '/tags/exists?tag=default',
    '/tags/groups',
    '/tags/default/assignments',
  ].map((rest) => ['GET', `/templates/${encodeURIComponent(name)}${rest}`]),
  ['GET', `/templates/aliases/${encodeURIComponent(name)}`],
];

const changesOf = (name) => [
  ['PATCH', `/v2/templates/${encodeURIComponent(name)}`, { public: true }],
  ['POST', '/templates/tags', { target: name, tags: ['taken'] }],
  ['DELETE', '/templates/tags', { name, tags: ['default'] }],
  ['DELETE', `/templates/${encodeURIComponent(name)}:default`],
  ['DELETE', `/templates/${encodeURIComponent(name)}`],
  ['DELETE', `/snapshots/${encodeURIComponent(name)}`],
];

/** The answers to `callsOf(...names)`, with each name taken out. */
async function answers(team, callsOf, ...names) {
  const all = [];
  for (const call of callsOf(...names)) {
    const { status, body } = await team.api(...call);
    const text = names.reduce((rest, name) => rest.replaceAll(name, '…'), JSON.stringify(body ?? null));
    all.push(`${status} ${text}`);
  }
  return all;
}

describe('names', () => {
  test('are apart for each team, which may leave out its own namespace', async () => {
    const built = [
      await marked(red, 'app', 'red'),
      await marked(blue, 'blue/app', 'blue'),
      await marked(plain, 'app', 'default'),
    ];
    expect(built.map(({ names, aliases }) => [...names, ...aliases])).toEqual([
      ['red/app', 'app'],
      ['blue/app', 'app'],
      ['default/app', 'app'],
    ]);
    expect(built[2].templateID).toBe(templateIdOf('app'));
    const marks = [markIn(red, 'red/app'), markIn(blue, 'app'), markIn(plain, 'default/app')];
    expect(await Promise.all(marks)).toEqual(['red', 'blue', 'default']);
    expect([await listed(red), await listed(blue)]).toEqual([['red/app'], ['blue/app']]);
    expect((await listed(plain)).sort()).toEqual(['default/app', 'default/base']);
    expect((await root.api('GET', '/templates/app', undefined, { 'x-team-id': 'red' })).body.names).toEqual([
      'red/app',
    ]);
  });

  test("in another namespace are their maker's own, but only default has names in default's", async () => {
    expect((await marked(plain, 'red/app', 'mine')).templateID).toBe(templateIdOf('red/app'));
    expect([await markIn(plain, 'red/app'), await markIn(red, 'red/app')]).toEqual(['mine', 'red']);
    for (const name of ['default/app', 'default/absent']) {
      expect(await red.api('POST', '/v3/templates', { name })).toMatchObject(refused(403, 'belongs to team default'));
    }
  });

  test("of another team's templates and snapshots, and their ids, are answered like ones that do not exist", async () => {
    const [theirs, mine] = [await sandboxOf(red), await sandboxOf(blue)];
    const [built, ofDefault] = [await marked(red, 'hidden', 'red'), await marked(plain, 'older', 'default')];
    const unbuilt = await request(red, 'unbuilt');
    const unnamed = (await theirs.createSnapshot()).snapshotId.split(':')[0];
    expect(await theirs.createSnapshot({ name: 'moment' })).toMatchObject({ snapshotId: 'red/moment:default' });
    const child = await request(blue, 'child');

    const callsOf = (name) => [
      ...readsOf(name),
      ...changesOf(name),
      ['GET', `/snapshots/${encodeURIComponent(name)}`],
      ['GET', `/snapshots?name=${name}`],
      ['POST', `/snapshots/${encodeURIComponent(name)}/retry`],
      ['POST', '/v2/sandboxes', { templateID: name }],
      ['POST', `/sandboxes/${mine.sandboxId}/rollback`, { snapshotID: name }],
      ['POST', `/v2${child.path}`, { fromTemplate: name }],
      ['GET', `/templates/${encodeURIComponent(name)}/builds/${encodeURIComponent(name)}/status`],
    ];
    const absent = await answers(blue, callsOf, randomId());
    expect(new Set(absent.map((answer) => (answer === '200 []' ? '404' : answer.slice(0, 3))))).toEqual(
      new Set(['404']),
    );
    const ids = [built.templateID, ofDefault.templateID, unbuilt.templateID, unnamed];
    for (const name of [...ids, 'red/hidden', 'red/moment', 'red/unbuilt', 'hidden', 'older', 'default/older']) {
      expect(await answers(blue, callsOf, name), name).toEqual(absent);
    }

    const ofBuild = (id, buildId) => [
      ['GET', `/templates/${id}/builds/${buildId}/status`],
      ['GET', `/templates/${id}/builds/${buildId}/logs`],
      ['POST', `/v2/templates/${id}/builds/${buildId}`, onBase()],
    ];
    const noBuild = await answers(blue, ofBuild, randomId(), randomUUID());
    for (const { templateID, aliases, buildID } of [built, unbuilt, ofDefault]) {
      for (const id of [templateID, ...aliases]) expect(await answers(blue, ofBuild, id, buildID)).toEqual(noBuild);
    }
    expect([await listed(blue, '/snapshots'), await listed(red, '/snapshots')]).toEqual([[], ['red/moment:default']]);
    expect(await markIn(red, 'hidden')).toBe('red');
  });

  test("of another team's checkpoints, and its sandboxes' ids, are too", async () => {
    const theirs = await sandboxOf(red, { metadata: { 'aenv.checkpoints': 'true' } });
    const mine = await sandboxOf(blue);
    await theirs.commands.run('echo step > /mark');
    await theirs.createSnapshot();
    const callsOf = (id) => [
      ['POST', '/v2/sandboxes', { templateID: `${id}@1` }],
      ['POST', '/v2/sandboxes', { templateID: `${id}@99` }],
      ['POST', `/sandboxes/${mine.sandboxId}/rollback`, { snapshotID: `${id}@1` }],
      ['POST', `/snapshots/${id}/retry`],
      ['POST', `/snapshots/${id}@1/retry`],
      ['GET', `/snapshots?sandboxID=${id}`],
    ];
    expect(await answers(blue, callsOf, theirs.sandboxId)).toEqual(await answers(blue, callsOf, randomId()));
    expect(await markIn(red, `${theirs.sandboxId}@1`)).toBe('step');
    expect((await red.api('GET', `/snapshots?sandboxID=${theirs.sandboxId}`)).body).toHaveLength(1);
    expect((await red.api('POST', `/snapshots/${theirs.sandboxId}@1/retry`)).status).toBe(202);
  });
});

describe('a public template', () => {
  let shared;
  beforeAll(async () => {
    const plan = onBase(run('echo in-the-log && echo shared > /mark'));
    shared = await build(red, 'shared', plan, { public: true, maxCpuCount: 2, pull: { source: '/home/red/a.tar' } });
  });

  test('is started, read and built on by all, without its log or its source', async () => {
    for (const team of [blue, plain]) {
      for (const name of ['red/shared', shared.templateID]) {
        expect(await markIn(team, name)).toBe('shared');
        for (const call of readsOf(name)) expect((await team.api(...call)).status, call[1]).toBe(200);
      }
    }
    await expect(markIn(blue, 'shared')).rejects.toThrow('was not found');
    await Template.build(Template().fromTemplate('red/shared').setEnvs({ A: 'b' }), 'derived', {
      ...SMALL,
      ...blue.options,
    });
    expect(await markIn(blue, 'derived')).toBe('shared');

    const failed = await request(red, 'shared');
    await failed.start(onBase(run('echo in-the-log && exit 1')));
    await failed.ended();
    const paths = [
      '/templates/red%2Fshared',
      ...[shared, failed].flatMap(({ path }) => [`${path}/status`, `${path}/logs`]),
    ];
    const seenBy = async (team) => JSON.stringify(await Promise.all(paths.map((path) => team.api('GET', path))));
    expect(await seenBy(red)).toMatch(/a\.tar.*in-the-log/);
    expect(await seenBy(blue)).not.toMatch(/a\.tar|in-the-log|"error"/);
    expect((await blue.api('GET', paths[0])).body).toMatchObject({ names: ['red/shared'], public: true });
    expect(await listed(blue)).not.toContain('red/shared');
  });

  test('that a build has marked is in the audit log, and other builds are not', async () => {
    const entries = (await root.api('GET', '/admin/audit')).body.filter(
      ({ action }) => action === 'POST /v3/templates',
    );
    expect(entries).toMatchObject([{ key: red.keyName, details: { public: true, templateID: shared.templateID } }]);
  });

  test('is changed only by its owner', async () => {
    const { sandboxId } = await sandboxOf(blue);
    for (const name of ['red/shared', shared.templateID]) {
      const saves = ['/v3/templates', `/sandboxes/${sandboxId}/snapshots`].map((path) => ['POST', path, { name }]);
      for (const call of [...changesOf(name), ...saves, ['POST', `/v2${shared.path}`, onBase()]]) {
        expect(await blue.api(...call), call[1]).toMatchObject(refused(403, 'belongs to team red'));
      }
    }
  });

  test("boots at another size for any team, whatever either's quota of builds", async () => {
    const setLimit = (maxBuilds) =>
      Promise.all(['red', 'blue'].map((name) => root.api('PATCH', `/admin/teams/${name}`, { quotas: { maxBuilds } })));
    await setLimit(0);
    onTestFinished(() => setLimit(null));
    const { status, body } = await blue.api('POST', '/v2/sandboxes', { templateID: 'red/shared', cpuCount: 2 });
    expect([status, body.alias]).toEqual([201, 'red/shared']);
    expect((await blue.api('GET', `/sandboxes/${body.sandboxID}`)).body.cpuCount).toBe(2);
    await blue.api('DELETE', `/sandboxes/${body.sandboxID}`);
  });

  test('takes no snapshot under its name, and a snapshot is public only once it is marked', async () => {
    const sandbox = await sandboxOf(red);
    await expect(sandbox.createSnapshot({ name: 'shared:live' })).rejects.toThrow('give the snapshot another name');

    // The template becomes public while its second snapshot is being taken.
    await sandbox.commands.run('echo meant > /mark');
    await sandbox.createSnapshot({ name: 'saved' });
    const capture = fleet.steps.hold('machine.capture');
    const later = sandbox.createSnapshot({ name: 'saved:later' });
    await capture.reached;
    await red.api('PATCH', '/v2/templates/saved', { public: true });
    capture.release();
    await later;
    expect(await markIn(blue, 'red/saved')).toBe('meant');
    expect((await blue.api('GET', '/snapshots/red%2Fsaved')).body).not.toHaveProperty('sandboxID');
    await expect(markIn(blue, 'red/saved:later')).rejects.toThrow('was not found');

    await fleet.aenv(['template', 'unpublish', 'saved'], {
      env: { AENV_URL: root.url, AENV_API_KEY: red.key, HOME: fleet.folder },
    });
    await expect(markIn(blue, 'red/saved')).rejects.toThrow('was not found');
  });

  test("of default's is found by its bare name, until a team has its own", async () => {
    await marked(plain, 'code-interpreter-v1', 'operator');
    await fleet.aenv(['template', 'publish', 'code-interpreter-v1']);
    expect((await listed(blue, '/default-templates')).sort()).toEqual(['default/base', 'default/code-interpreter-v1']);
    expect(await markIn(blue, 'code-interpreter-v1')).toBe('operator');
    await expect(markIn(blue, 'blue/code-interpreter-v1')).rejects.toThrow('was not found');

    await marked(blue, 'code-interpreter-v1', 'own');
    const marks = [
      markIn(blue, 'code-interpreter-v1'),
      markIn(blue, 'default/code-interpreter-v1'),
      markIn(red, 'code-interpreter-v1'),
    ];
    expect(await Promise.all(marks)).toEqual(['own', 'operator', 'operator']);
  });

  test('is neither hidden nor added to by a pull that chooses its own name', async () => {
    const pull = { source: 'docker.io/swe/base:1', otherNames: ['swe/base'] };
    for (const team of [blue, plain]) expect((await request(team, 'base:1', { pull })).names).toEqual(['swe/base']);
    expect((await request(red, 'shared:1', { pull })).names).toEqual(['swe/base']);
  });

  test('that is base is changed only by the root key', async () => {
    const { sandboxId } = await sandboxOf(plain);
    const saves = ['/v3/templates', `/sandboxes/${sandboxId}/snapshots`].map((path) => [
      'POST',
      path,
      { name: 'base' },
    ]);
    for (const call of [...changesOf('base'), ...saves]) {
      expect(await plain.api(...call), call[1]).toMatchObject(refused(403, 'only the root key'));
    }
    for (const call of changesOf('base')) expect(await red.api(...call)).toMatchObject(refused(403, 'team default'));
    expect(await (await request(root, 'base')).start(onBase(), plain)).toMatchObject(refused(403, 'only the root key'));
    expect((await root.api('POST', '/templates/tags', { target: 'base', tags: ['kept'] })).status).toBe(201);
    expect((await root.api('PATCH', '/templates/base', { public: false })).status).toBe(400);
  });
});

describe('teams share', () => {
  test('no step, snapshot or run of a build', async () => {
    const plan = onBase(run('echo same > /mark'));
    const boot = fleet.steps.hold('machine.boot');
    const held = await request(red, 'same');
    await held.start(plan);
    await boot.reached;
    expect((await build(blue, 'same', plan)).log.join()).not.toContain('CACHED');
    boot.release();
    await held.ended();
    expect((await build(plain, 'same', plan)).log.join()).not.toContain('CACHED');
    expect((await build(blue, 'again', plan)).log).toEqual(['CACHED RUN', 'CACHED the snapshot']);

    await build(red, 'bare', onBase());
    expect((await build(blue, 'bare', onBase())).log).not.toContain('CACHED the snapshot');
  });

  test("no upload, and a link is for its own team's", async () => {
    const filesHash = createHash('sha256').update('files').digest('hex');
    const slotOf = (team) => team.api('GET', `/templates/any/files/${filesHash}`);
    const put = async (url) => (await fetch(url, { method: 'PUT', body: 'files' })).status;
    const { url } = (await slotOf(red)).body;
    expect([await put(url.replace(red.id, blue.id)), await put(url.replace(`&team=${red.id}`, ''))]).toEqual([
      401, 401,
    ]);
    expect(await put(url)).toBe(200);
    const slots = await Promise.all([red, blue, plain].map(slotOf));
    expect(slots.map(({ body }) => body.present)).toEqual([true, false, false]);

    const copy = { type: 'COPY', label: '', from: { filesHash }, sources: ['.'], dest: '/' };
    expect(await (await request(blue, 'copier')).start(onBase(copy))).toMatchObject(refused(400, 'not been uploaded'));
    const reader = await addKey(root, 'reader', { team: 'red', readOnly: true });
    expect(await slotOf(reader)).toMatchObject(refused(403, 'read-only'));
  });

  test('no import', async () => {
    const registry = await privateRegistry();
    const start = async (team) => (await team.api('POST', '/imports', { images: [registry.image] })).body.importID;
    const [id, other] = [await start(red), await start(blue)];
    expect(id).not.toBe(other);
    const callsOf = (id) => ['GET', 'DELETE'].map((method) => [method, `/imports/${id}`]);
    for (const team of [blue, plain])
      expect(await answers(team, callsOf, id)).toEqual(await answers(team, callsOf, randomId()));

    const progress = async (team, id) => (await team.api('GET', `/imports/${id}`)).body;
    const failures = [{ message: expect.stringContaining('aenv team set red --private-registries') }];
    await expect.poll(() => progress(red, id)).toMatchObject({ state: 'finished', failures });
    await expect.poll(() => progress(blue, other)).toMatchObject({ state: 'finished' });
    expect(registry.connections).toBe(0);
  });
});

describe('the quota of builds', () => {
  const through = ({ key }, server) => ({
    api: (...[method, path, body]) => server.api(method, path, body, { 'x-api-key': key }),
  });
  const unique = () => onBase(run(`echo ${randomId()} > /mark`));

  test('lets exactly so many of those that race through two API servers run', async () => {
    const team = await addTeam(root, 'racing', { quotas: { maxBuilds: 3 } });
    const builds = await Promise.all(times(12, (at) => request(team, `app-${at}`)));
    const plans = builds.map(unique);
    const boots = fleet.steps.hold('machine.boot', { every: true });
    const start = (at) => builds[at].start(plans[at], through(team, fleet.apiServers[at % 2]));
    const started = await Promise.all(times(12, start));
    const [admitted, late] = [202, 429].map((code) =>
      times(12, (at) => at).filter((at) => started[at].status === code),
    );
    expect([admitted.length, late.length]).toEqual([3, 9]);
    expect(started[late[0]]).toMatchObject(refused(429, 'may run 3 builds at once (max-builds)'));
    expect(await team.api('POST', '/v3/templates', { name: 'early' })).toMatchObject(refused(429, 'max-builds'));
    expect((await start(admitted[0])).status).toBe(202);

    boots.release();
    for (const at of admitted) expect((await builds[at].ended()).status).toBe('ready');
    expect((await start(late[0])).status).toBe(202);
    expect((await builds[late[0]].ended()).status).toBe('ready');
  });

  test('counts a build from before it was set, and not one that was terminated or deleted', async () => {
    const team = await addTeam(root, 'late');
    const [first, second, third] = await Promise.all(times(3, (at) => request(team, `app-${at}`)));
    const boots = fleet.steps.hold('machine.boot', { every: true });
    await first.start(unique());
    await boots.reached;
    await root.api('PATCH', '/admin/teams/late', { quotas: { maxBuilds: 1 } });
    const plan = unique();
    expect((await second.start(plan)).status).toBe(429);

    await fleet.temporal.workflow.getHandle(`build/${first.buildID}`).terminate();
    await expect.poll(async () => (await second.start(plan)).status).toBe(202);
    expect((await third.start(plan)).status).toBe(429);
    await team.api('DELETE', `/templates/${second.templateID}`);
    expect((await third.start(plan)).status).toBe(202);
    boots.release();
    expect((await third.ended()).status).toBe('ready');
  });

  test('makes an import wait', async () => {
    const team = await addTeam(root, 'importing', { quotas: { maxBuilds: 0 } });
    const { importID } = (await team.api('POST', '/imports', { images: [(await privateRegistry()).image] })).body;
    const progress = async () => (await team.api('GET', `/imports/${importID}`)).body;
    await expect
      .poll(progress)
      .toMatchObject({ state: 'running', failed: 0, waitingFor: expect.stringContaining('max-builds') });
    await root.api('PATCH', '/admin/teams/importing', { quotas: { maxBuilds: 1 } });
    await expect.poll(progress).toMatchObject({ failures: [{ message: expect.stringContaining('private address') }] });
  });

  test("keeps a team's imports from taking the API servers' room for activities", async () => {
    const [team, { image }] = [await addTeam(root, 'flooding', { quotas: { maxBuilds: 0 } }), await privateRegistry()];
    const start = async (at) => (await team.api('POST', '/imports', { images: [`${image}${at}`] })).body.importID;
    const ids = await Promise.all(times(10, start));
    const all = () => Promise.all(ids.map(async (id) => (await team.api('GET', `/imports/${id}`)).body));
    const count = async (why) => (await all()).filter(({ waitingFor }) => waitingFor?.includes(why)).length;
    await expect.poll(async () => (await all()).every(({ waitingFor }) => waitingFor)).toBe(true);
    expect(await count('Other imports')).toBeGreaterThanOrEqual(2);
    await root.api('PATCH', '/admin/teams/flooding', { quotas: { maxBuilds: null } });
    await expect.poll(async () => (await all()).every(({ state }) => state === 'finished')).toBe(true);
  });
});

test("a machine that alone is over the team's CPUs or memory is refused", async () => {
  const team = await addTeam(root, 'small');
  const early = await request(team, 'app', { cpuCount: 2 });
  await root.api('PATCH', '/admin/teams/small', { quotas: { maxCpus: 1, maxMemoryMB: 256 } });
  expect(await early.start(onBase())).toMatchObject(refused(400, 'max-cpus'));
  const large = { ...SMALL, memoryMB: 512 };
  expect(await team.api('POST', '/v3/templates', { name: 'app', ...large })).toMatchObject(refused(400, 'max-memory'));
  expect(await team.api('POST', '/imports', { images: [(await privateRegistry()).image], ...large })).toMatchObject(
    refused(400, 'max-memory'),
  );
});

test('a team with no room in the store gets no build, upload, import or snapshot', async () => {
  const team = await addTeam(root, 'full');
  const [early, { sandboxId }] = [await request(team, 'app'), await sandboxOf(team)];
  const slot = ['GET', `/templates/any/files/${'a'.repeat(64)}`];
  const { pathname, search } = new URL((await team.api(...slot)).body.url);
  await root.api('PATCH', '/admin/teams/full', { quotas: { maxStoredBytes: 0 } });
  for (const call of [
    slot,
    ['PUT', pathname + search],
    ['POST', '/v3/templates', { name: 'app' }],
    ['POST', `/v2${early.path}`, onBase()],
    ['POST', '/imports', { images: [(await privateRegistry()).image] }],
    ['POST', `/sandboxes/${sandboxId}/snapshots`, {}],
  ]) {
    expect(await team.api(...call), call[1]).toMatchObject(refused(429, 'max-stored'));
  }
});
