import { Sandbox } from 'e2b';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { TestServer } from '../support/server.ts';

let server;
beforeAll(async () => void (server = await TestServer.start({ AENV_API_KEY: 'e2b_0123abcd' })));
afterAll(() => server?.destroy());

const UNKNOWN = 'a'.repeat(20);

async function listed(options) {
  const pages = Sandbox.list(options);
  const ids = [];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map(({ sandboxId }) => sandboxId));
  return ids;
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
    ['metadata.a', ...create({ metadata: { a: 1 } })],
    ['metadata', ...create({ metadata: { a: 'x'.repeat(40_000) } })],
    ['aenv.idleSeconds', ...create({ metadata: { 'aenv.idleSeconds': 'soon' } })],
    ['envVars', ...create({ envVars: { 'A=B': 'c' } })],
    ['volumeMounts', ...create({ volumeMounts: [{ name: 'v', path: '/v' }] })],
    ['memoryMB', ...create({ memoryMB: 4096 })],
    ['pausedRetentionSeconds', ...create({ pausedRetentionSeconds: 60 })],
    ['mcp', ...create({ mcp: {} })],
    ['iam', ...create({ iam: { tokens: { t: { audience: 'a', tokenType: 'JWT-SVID' } } } })],
    ['network.egressProxy', ...create({ network: { egressProxy: { address: 'proxy.invalid:1080' } } })],
    ['count', 'POST', `/sandboxes/${UNKNOWN}/fork`, { count: 101 }],
    ['timeout', 'POST', `/sandboxes/${UNKNOWN}/timeout`, {}],
    ['name', 'POST', `/sandboxes/${UNKNOWN}/snapshots`, { name: '../x' }],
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
  for (const call of [['GET', `/sandboxes/${id}`], ['DELETE', `/sandboxes/${id}`], ...calls]) {
    expect([call, (await server.api(...call)).body.code]).toEqual([call, 404]);
  }
  const traffic = await server.api('GET', '/health', undefined, { 'e2b-sandbox-id': id, 'e2b-sandbox-port': '49983' });
  expect(traffic).toMatchObject({ status: 502, body: { message: 'The sandbox was not found' } });
});

test('an unknown template is a 404 that names it, and a route that is not built says so', async () => {
  await expect(Sandbox.create('no-such')).rejects.toThrow(/404.*no-such/);
  expect(await server.api('GET', '/volumes')).toMatchObject({ status: 501, body: { error_code: 'unsupported' } });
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
