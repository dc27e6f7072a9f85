import { once } from 'node:events';
import { request } from 'node:http';
import { text } from 'node:stream/consumers';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { file, image, layer } from '../support/images.ts';
import { holdToDocument } from '../support/openapi.ts';
import { startRegistry } from '../support/registry.ts';
import { eventually } from '../support/server.ts';
import { CLOSED_PORT, simulatedServer } from './harness/index.ts';

let server;
beforeAll(async () => {
  server = await simulatedServer({ AENV_API_KEY: 'e2b_0123abcd' });
  await holdToDocument(server);
});
afterAll(() => server?.destroy());

const UNKNOWN = 'a'.repeat(20);

async function listed(options) {
  const pages = Sandbox.list(options);
  const ids = [];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map(({ sandboxId }) => sandboxId));
  return ids;
}

/** The body of an answer that must be a success. */
async function ok(method, path, body) {
  const answer = await server.api(method, path, body);
  expect(answer.status, `${method} ${path}: ${answer.body?.message}`).toBeLessThan(300);
  return answer.body;
}

test('the API needs the key', async () => {
  for (const key of ['', 'e2b_0123abce', 'e2b_0123abcd0']) {
    const { status, body } = await server.api('GET', '/v2/sandboxes', undefined, { 'x-api-key': key });
    expect([status, body.code]).toEqual([401, 401]);
  }
  expect((await server.api('GET', '/v2/sandboxes', undefined, { 'x-api-key': 'e2b_0123abcd' })).status).toBe(200);
});

describe('bad input gets a 400 that names the field', () => {
  const create = (fields) => ['POST', '/v2/sandboxes', { templateID: 'base', ...fields }];
  test.each([
    ['templateID', 'POST', '/v2/sandboxes', {}],
    ['body', 'POST', '/v2/sandboxes', '{"templateID'],
    ['timeout', ...create({ timeout: -1 })],
    ['timeout', ...create({ timeout: '5' })],
    ['__proto__', 'POST', '/v2/sandboxes', '{"templateID": "base", "metadata": {"__proto__": "a"}}'],
    ['metadata.a', ...create({ metadata: { a: 1 } })],
    ['metadata', ...create({ metadata: { a: 'x'.repeat(40_000) } })],
    ['aenv.idleSeconds', ...create({ metadata: { 'aenv.idleSeconds': 'soon' } })],
    ['envVars', ...create({ envVars: { 'A=B': 'c' } })],
    ['volumeMounts.0.path', ...create({ volumeMounts: [{ name: 'v' }] })],
    ['customExtensionParams', ...create({ customExtensionParams: { a: 1 } })],
    ['memoryMB', ...create({ memoryMB: 4096 })],
    ['pausedRetentionSeconds', ...create({ pausedRetentionSeconds: 60 })],
    ['mcp', ...create({ mcp: {} })],
    ['iam', ...create({ iam: { tokens: { t: { audience: 'a', tokenType: 'JWT-SVID' } } } })],
    ['network.egressProxy', ...create({ network: { egressProxy: { address: 'no port' } } })],
    ['count', 'POST', `/sandboxes/${UNKNOWN}/fork`, { count: 101 }],
    ['timeout', 'POST', `/sandboxes/${UNKNOWN}/timeout`, {}],
    ['name', 'POST', `/sandboxes/${UNKNOWN}/snapshots`, { name: '../x' }],
    ['steps.0.type', 'POST', '/v2/templates/a/builds/b', { steps: [{ type: 'EXPOSE', args: ['80'] }] }],
    ['stages.0.steps', 'POST', '/v2/templates/a/builds/b', { stages: [{ from: { image: 'a' } }] }],
    ['start', 'GET', `/sandboxes/${UNKNOWN}/metrics?start=today`],
    ['sandbox_ids', 'GET', '/sandboxes/metrics'],
    ['level', 'GET', `/v2/sandboxes/${UNKNOWN}/logs?level=loud`],
    ['state', 'GET', '/sandboxes?state=paused'],
    ['limit', 'GET', '/v2/sandboxes?limit=0'],
    ['state', 'GET', '/v2/sandboxes?state=asleep'],
    ['nextToken', 'GET', "/v2/sandboxes?nextToken=1'--"],
    ['metadata', 'GET', '/v2/sandboxes?metadata=a%3D%2525zz'],
  ])('%s in %s %s', async (field, method, path, body) => {
    const answer = await server.api(method, path, body);
    expect([answer.status, answer.body.code]).toEqual([400, 400]);
    expect(answer.body.message).toContain(field);
  });
});

test.each([UNKNOWN, 'nonexistingsandbox'])('the unknown sandbox %s is a 404, and a 502 to its traffic', async (id) => {
  const calls = ['pause', 'resume', 'connect', 'timeout', 'refreshes', 'fork', 'snapshots'].map((verb) => [
    'POST',
    `/sandboxes/${id}/${verb}`,
    { timeout: 5 },
  ]);
  const reads = ['', '/metrics', '/logs'].map((part) => ['GET', `/sandboxes/${id}${part}`]);
  for (const call of [...reads, ['DELETE', `/sandboxes/${id}`], ...calls]) {
    expect([call, (await server.api(...call)).body.code]).toEqual([call, 404]);
  }
  const traffic = await server.api('GET', '/health', undefined, { 'e2b-sandbox-id': id, 'e2b-sandbox-port': '49983' });
  expect(traffic).toMatchObject({ status: 502, body: { message: 'The sandbox was not found' } });
});

test('an unknown template is a 404 that names it', async () => {
  await expect(Sandbox.create('no-such')).rejects.toThrow(/404.*no-such/);
});

test('the routes from before /v2 create, connect and resume', async () => {
  const created = await server.api('POST', '/sandboxes', { templateID: 'base', timeout: 300, secure: true });
  expect(created).toMatchObject({ status: 201, body: { alias: 'base', envdVersion: '0.6.4' } });
  const path = `/sandboxes/${created.body.sandboxID}`;
  const status = async (verb) => (await server.api('POST', `${path}/${verb}`, { timeout: 300 })).status;
  expect([await status('connect'), await status('resume')]).toEqual([200, 409]);
  expect([await status('pause'), await status('timeout'), await status('connect')]).toEqual([204, 409, 201]);
  expect([await status('pause'), await status('resume')]).toEqual([204, 201]);
  expect((await server.api('GET', path)).body.envdAccessToken).toBe(created.body.envdAccessToken);
  expect((await server.api('GET', '/sandboxes')).body).toMatchObject([{ sandboxID: created.body.sandboxID }]);
  await server.api('DELETE', path);
});

test('secure: false gives a sandbox that needs no token', async () => {
  const { body } = await server.api('POST', '/sandboxes', { templateID: 'base', timeout: 300, secure: false });
  expect(body.envdAccessToken).toBeUndefined();
  const sbx = await Sandbox.connect(body.sandboxID);
  expect((await sbx.commands.run('echo open')).stdout).toBe('open\n');
  await sbx.kill();
});

describe('a request without its token', () => {
  const metadata = { 'aenv.idleSeconds': '1' };
  const eventsOf = async ({ sandboxId }) => (await ok('GET', `/sandboxes/${sandboxId}/events`)).events;
  const wakesOf = async (sandbox) => (await eventsOf(sandbox)).filter(({ type }) => type === 'wake').length;
  async function isSuspended(sandbox) {
    const { type, durationMs, error } = (await eventsOf(sandbox)).at(-1) ?? {};
    return type === 'suspend' && durationMs !== undefined && error === undefined;
  }

  /** The status, and the code in the body. */
  async function knock({ sandboxId }, port, path, headers = {}, method = 'GET') {
    const routing = { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': port };
    const sent = request(server.url + path, { method, headers: { ...routing, ...headers }, agent: false }).end();
    const [answer] = await once(sent, 'response');
    return [answer.statusCode, JSON.parse((await text(answer)) || '{}').code];
  }

  test('neither keeps a sandbox from being suspended nor wakes it', async () => {
    const sbx = await Sandbox.create({ metadata, network: { allowPublicTraffic: false } });
    const expired = await sbx.downloadUrl('/etc/hostname', { useSignatureExpiration: -60 });
    const forged = (await sbx.downloadUrl('/etc/hostname')).replace('hostname', 'passwd');
    const wrong = { 'x-access-token': 'wrong', 'e2b-traffic-access-token': 'wrong' };
    const websocket = { connection: 'Upgrade', upgrade: 'websocket' };
    async function knockOnAll() {
      for (const headers of [{}, wrong]) {
        expect(await knock(sbx, 49983, '/envs', headers)).toEqual([401, 401]);
        expect(await knock(sbx, 49983, '/process.Process/List', headers, 'POST')).toEqual([401, 'unauthenticated']);
        expect(await knock(sbx, 49983, '/health', headers)).toEqual([204, undefined]);
        expect(await knock(sbx, 49983, '/files', headers, 'OPTIONS')).toEqual([204, undefined]);
        expect(await knock(sbx, CLOSED_PORT, '/', headers)).toEqual([403, 403]);
        expect(await knock(sbx, CLOSED_PORT, '/', { ...headers, ...websocket })).toEqual([403, 403]);
      }
      expect(await knock(sbx, 49983, forged.replace(server.url, ''))).toEqual([401, 401]);
      expect(await (await fetch(expired)).json()).toEqual({ code: 401, message: 'signature is already expired' });
    }
    await eventually(() => knockOnAll().then(() => isSuspended(sbx)), 40_000);
    await knockOnAll();
    expect([await isSuspended(sbx), await wakesOf(sbx)]).toEqual([true, 0]);
    expect(await sbx.isRunning()).toBe(true);
    await eventually(() => isSuspended(sbx));
    const token = { 'e2b-traffic-access-token': sbx.trafficAccessToken };
    expect(await knock(sbx, CLOSED_PORT, '/', token)).toEqual([502, 502]);
    expect(await wakesOf(sbx)).toBe(2);
    await sbx.kill();
  });

  test('wakes a sandbox that needs none', async () => {
    const { sandboxID } = await ok('POST', '/sandboxes', { templateID: 'base', timeout: 300, secure: false, metadata });
    const sbx = { sandboxId: sandboxID };
    for (const [index, [port, status]] of [
      [49983, 200],
      [CLOSED_PORT, 502],
    ].entries()) {
      await eventually(() => isSuspended(sbx));
      expect((await knock(sbx, port, '/envs'))[0]).toBe(status);
      expect(await wakesOf(sbx)).toBe(index + 1);
    }
    await Sandbox.kill(sandboxID);
  });
});

test('one idempotency key makes one sandbox, and refuses another body', async () => {
  const create = (timeout) =>
    server.api('POST', '/v2/sandboxes', { templateID: 'base', timeout }, { 'idempotency-key': 'k' });
  const answers = await Promise.all(Array.from({ length: 20 }, () => create(300)));
  expect(new Set(answers.map(({ status }) => status))).toEqual(new Set([201]));
  expect(await listed()).toEqual([answers[0].body.sandboxID]);
  expect((await create(301)).body.error_code).toBe('idempotency_request_mismatch');
  await Sandbox.kill(answers[0].body.sandboxID);
  expect((await create(300)).body).toEqual(answers[0].body);
  expect(await listed()).toEqual([]);
});

test('a listing filters, pages in both orders, and shows each answered call at once', async () => {
  const odd = { 'a "b"': "c&d='%", Case: 'Upper' };
  const made = [];
  for (let index = 0; index < 5; index++) {
    made.push(await Sandbox.create({ metadata: index % 2 ? odd : { Case: 'upper' } }));
    expect(await listed()).toHaveLength(index + 1);
  }
  const ids = made.map(({ sandboxId }) => sandboxId);
  expect(await listed({ limit: 2 })).toEqual(ids.toReversed());
  expect(await listed({ limit: 2, order: 'asc' })).toEqual(ids);
  expect(await listed({ limit: 1, query: { metadata: odd } })).toEqual([ids[3], ids[1]]);
  expect(await listed({ query: { metadata: { Case: 'upper' } } })).toEqual([ids[4], ids[2], ids[0]]);
  expect(await listed({ query: { startedAfter: (await made[3].getInfo()).startedAt } })).toEqual([ids[4], ids[3]]);
  expect(await listed({ query: { template: 'base' } })).toHaveLength(5);
  expect(await listed({ query: { template: "x' OR '1'='1" } })).toEqual([]);

  await made[2].pause();
  expect(await listed({ query: { state: ['paused'] } })).toEqual([ids[2]]);
  expect(await listed({ query: { state: ['running'] } })).toEqual([ids[4], ids[3], ids[1], ids[0]]);
  for (const [index, sandbox] of made.entries()) {
    await sandbox.kill();
    expect(await listed({ order: 'asc' })).toEqual(ids.slice(index + 1));
  }
});

test('snapshots are listed, found, renewed by name and deleted, and their sandboxes live on', async () => {
  const [sbx, other] = [await Sandbox.create(), await Sandbox.create()];
  const [plain, foreign] = [await sbx.createSnapshot(), await other.createSnapshot()];
  await sbx.createSnapshot({ name: 'checkpoint' });
  await sbx.files.write('version', '2');
  const named = await sbx.createSnapshot({ name: 'checkpoint' });
  expect(named).toEqual({ snapshotId: 'default/checkpoint:default', names: ['default/checkpoint:default'] });

  const snapshots = async (pages) => {
    const ids = [];
    while (pages.hasNext) ids.push(...(await pages.nextItems()).map(({ snapshotId }) => snapshotId));
    return ids.sort();
  };
  const idsOf = (...list) => list.map(({ snapshotId }) => snapshotId).sort();
  expect(await snapshots(Sandbox.listSnapshots({ limit: 1 }))).toEqual(idsOf(plain, foreign, named));
  expect(await snapshots(sbx.listSnapshots())).toEqual(idsOf(plain, named));
  expect(await snapshots(Sandbox.listSnapshots({ name: 'checkpoint' }))).toEqual(idsOf(named));
  expect((await server.api('GET', `/snapshots/${plain.snapshotId}`)).body.snapshotID).toBe(plain.snapshotId);

  const clone = await Sandbox.create('checkpoint');
  expect(await Sandbox.deleteSnapshot(named.snapshotId)).toBe(true);
  expect(await Sandbox.deleteSnapshot(named.snapshotId)).toBe(false);
  expect(await snapshots(sbx.listSnapshots())).toEqual(idsOf(plain));
  await clone.pause();
  await clone.connect();
  expect(await clone.files.read('version')).toBe('2');
  await Promise.all([sbx, other, clone].map((sandbox) => sandbox.kill()));
});

test("a sandbox's log has its life and its commands, also after its end", async () => {
  const sbx = await Sandbox.create();
  const path = `/sandboxes/${sbx.sandboxId}/logs`;
  await expect(sbx.commands.run('exit 3', { envs: { TOKEN: 'not-for-logs' } })).rejects.toThrow('exit status 3');
  await sbx.pause();
  await sbx.kill();

  const { logs, logEntries } = await ok('GET', path);
  const lines = logs.map(({ line }) => JSON.parse(line));
  expect(lines.filter(({ logger }) => logger === 'lifecycle').map(({ event }) => event)).toEqual([
    'start',
    'pause',
    'end',
  ]);
  expect(lines.filter(({ logger }) => logger === 'process')).toMatchObject([
    { level: 'info', user: 'user', command: 'exit 3', step: '1' },
    { level: 'warn', status: 'exit status 3' },
  ]);
  expect(JSON.stringify(logs)).not.toContain('not-for-logs');
  expect((await ok('GET', `${path}?start=${Date.parse(logs.at(-1).timestamp) + 1}`)).logs).toEqual([]);

  const found = async (query) => (await ok('GET', `/v2${path}?${query}`)).logs;
  expect(await found('direction=backward&limit=2')).toEqual(logEntries.toReversed().slice(0, 2));
  expect(await found('level=warn')).toMatchObject([{ message: 'Command ended' }]);
  expect(await found('search=exit+3')).toMatchObject([{ message: 'Command started' }]);
});

test('a tag tells which builds it has named', async () => {
  const { sandboxID } = await ok('POST', '/v2/sandboxes', { templateID: 'base' });
  await ok('POST', `/sandboxes/${sandboxID}/pause`);
  const builds = [];
  for (const tag of ['v1', 'v2']) {
    await ok('POST', `/sandboxes/${sandboxID}/snapshots`, { name: `tagged:${tag}` });
    builds.unshift((await ok('POST', '/templates/tags', { target: `tagged:${tag}`, tags: ['Stable'] })).buildID);
  }
  const tags = '/templates/tagged/tags';
  const page = await ok('GET', `${tags}/stable/assignments?limit=1`);
  const rest = await ok('GET', `${tags}/stable/assignments?cursor=${encodeURIComponent(page.nextCursor)}`);
  expect([...page.data, ...rest.data].map(({ buildId }) => buildId)).toEqual(builds);
  expect(rest.nextCursor).toBeNull();

  const groups = await ok('GET', `${tags}/groups?sort=name_asc&tagsLimit=2&assignmentLimit=1`);
  expect(groups.tags).toMatchObject([
    { tag: 'stable', assignments: page.data, hasMore: true },
    { tag: 'v1', hasMore: false },
  ]);
  expect((await ok('GET', `${tags}/groups?sort=name_asc&tagsCursor=${groups.nextCursor}`)).tags).toMatchObject([
    { tag: 'v2' },
  ]);
  expect((await ok('GET', `${tags}/groups?search=v`)).tags).toMatchObject([{ tag: 'v2' }, { tag: 'v1' }]);

  expect(await ok('GET', `${tags}/exists?tag=STABLE`)).toEqual({ exists: true, normalizedTag: 'stable' });
  await ok('DELETE', '/templates/tags', { name: 'tagged', tags: ['stable'] });
  expect((await ok('GET', `${tags}/exists?tag=stable`)).exists).toBe(false);
  expect([await ok('GET', `${tags}/count`), (await ok('GET', tags)).length]).toEqual([{ total: 2 }, 2]);
  await ok('DELETE', `/sandboxes/${sandboxID}`);
  await ok('DELETE', '/snapshots/tagged');
});

describe('the other routes answer as the OpenAPI document says', () => {
  test('sandboxes and snapshots', async () => {
    const network = { allowPublicTraffic: false, denyOut: ['192.0.2.0/24'] };
    const { sandboxID } = await ok('POST', '/v2/sandboxes', { templateID: 'base', network });
    const path = `/sandboxes/${sandboxID}`;
    await ok('POST', `/v2${path}/connect`);
    await ok('POST', `${path}/timeout`, { timeout: 300 });
    await ok('POST', `${path}/refreshes`, { duration: 400 });
    await ok('PUT', `${path}/network`, { allow_internet_access: false });
    const { snapshotID } = await ok('POST', `${path}/snapshots`);
    await ok('POST', `${path}/rollback`, { snapshotID });
    const [{ sandbox: fork }] = await ok('POST', `${path}/fork`);
    for (const list of ['/v2/sandboxes', `/snapshots?sandboxID=${sandboxID}`])
      expect(await ok('GET', list)).not.toEqual([]);
    for (const id of [sandboxID, fork.sandboxID]) await ok('DELETE', `/sandboxes/${id}`);
    expect((await ok('GET', `/sandboxes/${fork.sandboxID}/events`)).parentID).toBe(sandboxID);
  });

  test('templates, builds and images', async () => {
    expect(await ok('GET', '/default-templates')).toMatchObject([{ aliases: ['base'] }]);
    for (const path of ['/templates', '/v2/templates', '/templates/aliases/base']) await ok('GET', path);
    for (const prefix of ['', '/v2']) await ok('PATCH', `${prefix}/templates/base`, { public: false });

    const { buildID } = await ok('POST', '/v3/templates', { name: 'failing' });
    const build = `/templates/failing/builds/${buildID}`;
    await ok('GET', `/templates/failing/files/${'0'.repeat(64)}`);
    const registry = await startRegistry();
    try {
      const name = await registry.push('app:1', image([layer([file('a', 'b')])]));
      await ok('POST', '/images/inspect', { image: name });
      await ok('POST', `/v2${build}`, { fromImage: `${name}0`, steps: [{ type: 'RUN', args: ['true'] }] });
      await eventually(async () => (await ok('GET', `${build}/status`)).reason);

      const path = `/imports/${(await ok('POST', '/imports', { images: [`${name}0`] })).importID}`;
      await expect.poll(() => ok('GET', path)).toMatchObject({ state: 'finished', failures: [{ image: `${name}0` }] });
      await ok('DELETE', path);
    } finally {
      await registry.stop();
    }
    await ok('GET', `${build}/logs`);
    expect((await ok('GET', '/templates/failing')).builds).toMatchObject([{ status: 'error' }]);
    await ok('DELETE', '/templates/failing');
  });

  test('the team and the nodes', async () => {
    expect((await ok('GET', '/unstable/teams/default/limits')).limits).toMatchObject({
      concurrentSandboxes: 4000,
      maxVcpu: 32,
      eventsTtlDays: 30,
    });
    for (const path of ['/health', '/unstable/teams/default/status']) await ok('GET', path);
    const path = `/nodes/${(await server.node()).id}`;
    await ok('GET', path);
    for (const method of ['POST', 'DELETE']) await ok(method, `${path}/drain`);
  });
});
