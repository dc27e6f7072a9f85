// Teams' quotas, through two API servers.
import { RateLimitError, Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { eventually } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { simulatedFleet } from './harness/index.ts';

let fleet, first, second;
beforeAll(async () => {
  fleet = await simulatedFleet({ apiServers: 2, hosts: 1 });
  [first, second] = fleet.apiServers;
});
afterAll(() => fleet?.destroy());
afterEach(() => fleet.steps.reset());

let teams = 0;
/** Its `via(server)` calls that API server. */
async function teamWith(quotas) {
  const team = await addTeam(first, `team-${++teams}`, { quotas });
  const via = (server) => (method, path, body, headers) =>
    server.api(method, path, body, { 'x-api-key': team.key, ...headers });
  const create = (body, server = first, headers = {}) =>
    via(server)('POST', '/v2/sandboxes', { templateID: 'base', ...body }, headers);
  const use = async () => (await second.api('GET', '/admin/teams')).body.find(({ name }) => name === team.name).use;
  return { ...team, via, create, use };
}

const statusCounts = (answers) =>
  Object.fromEntries([...Map.groupBy(answers, ({ status }) => status)].map(([status, all]) => [status, all.length]));
const refusal = (status, text) => ({ status, body: { message: expect.stringContaining(text) } });

test('50 racing creates through two API servers, against a quota of 10, make exactly 10', async () => {
  const [team, other] = [await teamWith({ maxSandboxes: 10 }), await teamWith({ maxSandboxes: 1 })];
  const answers = await Promise.all(Array.from({ length: 50 }, (_, at) => team.create({}, fleet.apiServers[at % 2])));
  expect(statusCounts(answers)).toEqual({ 201: 10, 429: 40 });
  expect(answers.find(({ status }) => status === 429)).toMatchObject(
    refusal(429, 'may have 10 running sandboxes (max-sandboxes)'),
  );
  expect((await team.api('GET', '/v2/sandboxes')).body).toHaveLength(10);
  expect(await other.create()).toMatchObject({ status: 201 });

  await team.api('DELETE', `/sandboxes/${answers.find(({ status }) => status === 201).body.sandboxID}`);
  expect([(await team.create({}, second)).status, (await team.create()).status]).toEqual([201, 429]);
  const { stderr } = await fleet.aenv(['team', 'kill', team.name]);
  expect(stderr).toBe('Sandboxes killed: 10.');
  expect(await team.use()).toMatchObject({ sandboxes: 0, cpus: 0, memoryMB: 0 });
});

test('forks, resumes, rollbacks and traffic that resumes all count, and paused sandboxes do not', async () => {
  const team = await teamWith({ maxSandboxes: 2 });
  const options = { ...team.options, retries: 0 };
  const paused = await Sandbox.create({ ...options, lifecycle: { onTimeout: 'pause', autoResume: true } });
  const path = `/sandboxes/${paused.sandboxId}`;
  const { snapshotId } = await paused.createSnapshot();
  await paused.pause();
  const running = await Sandbox.create(options);
  const fork = (count) => team.api('POST', `/sandboxes/${running.sandboxId}/fork`, { count });
  expect(await fork(2)).toMatchObject(refusal(429, 'it has 1, and this needs 2 more'));
  expect(await fork(1)).toMatchObject({ status: 201, body: [{ sandbox: {} }] });

  await expect(Sandbox.create(options)).rejects.toThrow(RateLimitError);
  const knock = () =>
    fetch(second.url, { headers: { 'e2b-sandbox-id': paused.sandboxId, 'e2b-sandbox-port': '8000' } });
  for (const answer of [
    await team.api('POST', `${path}/connect`, {}),
    await team.api('POST', `${path}/resume`, {}),
    await team.api('POST', `${path}/rollback`, { snapshotID: snapshotId }),
    await first.api('POST', `${path}/connect`, {}),
    await knock().then(async (response) => ({ status: response.status, body: await response.json() })),
  ]) {
    expect(answer).toMatchObject(refusal(429, 'max-sandboxes'));
  }
  expect(await team.api('POST', `/sandboxes/${running.sandboxId}/connect`, {})).toMatchObject({ status: 200 });

  await running.kill();
  const racing = await Promise.all(fleet.apiServers.map((server) => team.via(server)('POST', `${path}/connect`, {})));
  expect(statusCounts(racing)).toEqual({ 200: 1, 201: 1 });
  expect((await team.use()).sandboxes).toBe(2);
});

test('CPUs, memory and the TTL have limits that are named, and that can be changed while sandboxes run', async () => {
  const team = await teamWith({ maxTtlSeconds: 120 });
  const { sandboxID } = (await team.create()).body;
  const path = `/sandboxes/${sandboxID}`;
  const { cpuCount, memoryMB, startedAt, endAt } = (await team.api('GET', path)).body;
  expect(Date.parse(endAt) - Date.parse(startedAt)).toBeLessThan(240_000);
  for (const [route, body] of [
    ['/v2/sandboxes', { templateID: 'base', timeout: 121 }],
    [`${path}/timeout`, { timeout: 121 }],
    [`${path}/refreshes`, { duration: 121 }],
    [`${path}/connect`, { timeout: 121 }],
    [`${path}/fork`, { timeout: 121 }],
  ]) {
    expect(await team.api('POST', route, body), route).toMatchObject(refusal(400, '(max-ttl)'));
  }

  const set = (...flags) => fleet.aenv(['team', 'set', team.name, ...flags]);
  await set('--max-cpus', String(cpuCount), '--max-ttl', '2h');
  expect(await team.create()).toMatchObject(refusal(429, '(max-cpus)'));
  await set('--max-cpus', 'none', '--max-memory', `${2 * memoryMB - 1}MiB`);
  expect(await team.create()).toMatchObject(refusal(429, '(max-memory)'));
  await set('--max-memory', String(memoryMB - 1));
  expect(await team.create()).toMatchObject(refusal(400, `memoryMB: ${memoryMB} is more than`));
  expect(await team.api('POST', `${path}/connect`, {})).toMatchObject({ status: 200 });
  const { limits } = (await team.api('GET', `/unstable/teams/${team.id}/limits`)).body;
  expect(limits).toMatchObject({ maxLengthHours: 2, maxRamMb: memoryMB - 1 });
  await expect(set('--max-stored', '5')).rejects.toThrow('Write it like 500GiB');
});

test('requests over the limit get a 429 with the headers, and other teams and the root key do not', async () => {
  const team = await teamWith({ maxRequestsPerSecond: 1 });
  const answers = await Promise.all(Array.from({ length: 30 }, () => team.api('GET', '/teams')));
  const refused = answers.find(({ status }) => status === 429);
  expect(refused).toMatchObject(refusal(429, '(max-requests)'));
  expect(['retry-after', 'ratelimit-limit', 'ratelimit-remaining'].map((name) => refused.headers.get(name))).toEqual([
    '1',
    '1',
    '0',
  ]);
  expect(await first.api('GET', '/teams', undefined, { 'x-team-id': team.name })).toMatchObject({ status: 200 });
  await eventually(async () => (await team.api('GET', '/teams')).status === 200);
});

test('a start that fails gives its room back at once, and a repeat with an idempotency key needs none', async () => {
  const team = await teamWith({ maxSandboxes: 1 });
  fleet.steps.fail('agent.initialize', { every: true });
  expect((await team.create()).status).toBe(500);
  fleet.steps.reset();
  const repeat = () => team.create({}, first, { 'idempotency-key': 'once' });
  const [made, again] = [await repeat(), await repeat()];
  expect([made.status, again.status, again.body.sandboxID]).toEqual([201, 201, made.body.sandboxID]);
  const other = await (await teamWith({})).create({}, first, { 'idempotency-key': 'once' });
  expect(other.body.sandboxID).not.toBe(made.body.sandboxID);
});

test('a resume at a larger size that overtakes a pause is held to the quota', async () => {
  const team = await teamWith({ maxCpus: 2 });
  const { templateID, buildID } = (
    await team.api('POST', '/v3/templates', { name: 'elastic', cpuCount: 1, memoryMB: 256, maxCpuCount: 4 })
  ).body;
  const build = `/templates/${templateID}/builds/${buildID}`;
  await team.api('POST', `/v2${build}`, { stages: [{ from: { template: 'base' }, steps: [] }] });
  await eventually(async () => (await team.api('GET', `${build}/status`)).body.status === 'ready');
  const [{ sandboxID }] = [(await team.create({ templateID })).body, await team.create({ templateID })];
  const capture = fleet.steps.hold('machine.capture', { sandbox: sandboxID });
  const paused = team.api('POST', `/sandboxes/${sandboxID}/pause`, {});
  await capture.reached;
  const grow = (cpuCount) => team.api('POST', `/sandboxes/${sandboxID}/connect`, { memory: false, cpuCount });
  expect([await grow(2), await grow(4)]).toMatchObject([refusal(429, '(max-cpus)'), refusal(400, '(max-cpus)')]);
  capture.release();
  expect([(await paused).status, (await grow(1)).status]).toEqual([204, 201]);
});

test('a repeated fork is told its ids even when the quota has since been filled', async () => {
  const team = await teamWith({ maxSandboxes: 2 });
  const { sandboxID } = (await team.create()).body;
  const fork = async () =>
    (await team.api('POST', `/sandboxes/${sandboxID}/fork`, {}, { 'idempotency-key': 'once' })).body;
  const [{ sandbox }] = await fork();
  await team.api('POST', `/sandboxes/${sandbox.sandboxID}/pause`, {});
  await team.create();
  expect(await fork()).toMatchObject([{ sandbox: { sandboxID: sandbox.sandboxID } }]);
});

test('a read-only key reads, but changes nothing and gets no token', async () => {
  const team = await teamWith({});
  const { sandboxID } = (await team.create({ network: { allowPublicTraffic: false } })).body;
  const reader = await addKey(first, 'reader', { team: team.name, readOnly: true });
  const { status, body } = await reader.api('GET', `/sandboxes/${sandboxID}`);
  expect([status, body.envdAccessToken, body.trafficAccessToken]).toEqual([200, undefined, undefined]);
  expect(await reader.api('POST', `/sandboxes/${sandboxID}/connect`, {})).toMatchObject(refusal(403, 'read-only'));
});

test('an API server that dies leaks no reservation, and a sandbox that it had started still counts', async () => {
  const team = await teamWith({ maxSandboxes: 3 });
  const parent = (await team.create()).body.sandboxID;
  // The fork never happens, and the create does.
  const [capture, start] = [fleet.steps.hold('machine.capture'), fleet.steps.hold('agent.initialize', { every: true })];
  const lost = Promise.allSettled([team.api('POST', `/sandboxes/${parent}/fork`, {}), team.create()]);
  await Promise.all([capture.reached, start.reached]);
  await eventually(async () => (await team.use()).sandboxes === 3);
  await eventually(async () => {
    const { count } = await fleet.temporal.workflow.count("WorkflowType = 'sandbox' AND AenvState = 'starting'");
    return count > 0;
  });
  await first.stop('SIGKILL');
  await lost;
  expect(await team.create({}, second)).toMatchObject({ status: 429 });
  await fleet.temporal.workflow.getHandle(`sandbox/${parent}`).signal('kill');
  await eventually(async () => {
    const { events } = await fleet.temporal.workflow.getHandle(`sandbox/${parent}`).fetchHistory();
    return events.some((event) => event.activityTaskCancelRequestedEventAttributes);
  });
  capture.release();

  await eventually(async () => (await team.use()).sandboxes === 1);
  fleet.steps.reset();
  await eventually(async () => (await team.via(second)('GET', '/v2/sandboxes')).body.length === 1);
  const answers = await Promise.all([1, 2, 3].map(() => team.create({}, second)));
  expect(statusCounts(answers)).toEqual({ 201: 2, 429: 1 });
});
