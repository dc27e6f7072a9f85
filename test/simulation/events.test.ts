// The event feed, webhooks, usage and the audit log, for two teams on one fleet.
import { createHash, randomUUID } from 'node:crypto';
import { globSync, readFileSync, statSync } from 'node:fs';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { Database } from '../../db/database.ts';
import { EventType } from '../../domain/feed.ts';
import { WEBHOOK_QUEUE } from '../../domain/names.ts';
import { textOf, toJson } from '../samples/histories.ts';
import { startReceiver } from '../support/receiver.ts';
import { eventually } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { simulatedFleet } from './harness/index.ts';

const [ALLOWED, SECRET] = ['127.0.0.2', 'a secret that signs'];

let fleet, first, second, database;
beforeAll(async () => {
  fleet = await simulatedFleet({ hosts: 1, settings: { AENV_WEBHOOK_ALLOWED_RANGES: `${ALLOWED}/32` } });
  [first, second] = fleet.apiServers;
  database = await Database.open({ databaseUrl: fleet.database.env.AENV_DATABASE_URL });
});
afterAll(async () => {
  await database?.close();
  await fleet?.destroy();
});

let teams = 0;
const newTeam = () => addTeam(first, `team${++teams}`);
const create = (team, options) => Sandbox.create({ ...team.options, ...options });
const workflowOf = ({ sandboxId }) => fleet.temporal.workflow.getHandle(`sandbox/${sandboxId}`);
const deliveryOf = (webhook, { id }) => fleet.temporal.workflow.getHandle(`webhook/${webhook.id}/${id}`);
const short = (type) => type.split('.').at(-1);

async function get(caller, path, headers) {
  const { status, body } = await caller.api('GET', path, undefined, headers);
  expect(status, body.message).toBe(200);
  return body;
}

const feedOf = (team, { sandboxId }) => get(team, `/events/sandboxes/${sandboxId}?orderAsc=true&limit=100`);
const fieldsWith = (more) => ({ name: 'hook', events: EventType.options, signatureSecret: SECRET, ...more });

async function webhookOf(team, more) {
  const receiver = await startReceiver({ address: ALLOWED });
  const { status, body } = await team.api('POST', '/events/webhooks', fieldsWith({ url: receiver.url, ...more }));
  expect(status, body.message).toBe(201);
  const path = `/events/webhooks/${body.id}`;
  onTestFinished(() => team.api('DELETE', path).then(receiver.stop));
  const received = (count) => eventually(() => receiver.requests.length >= count && receiver.requests);
  return Object.assign(receiver, { id: body.id, path, received });
}

test('no API server polls for deliveries before there is a webhook', async () => {
  const { pollers } = await fleet.temporal.workflowService.describeTaskQueue({
    namespace: 'fleet',
    taskQueue: { name: WEBHOOK_QUEUE },
  });
  expect(pollers).toEqual([]);
});

test('the feed, the history and signed deliveries tell a whole life, and name the key of each call', async () => {
  const [team, other] = [await newTeam(), await newTeam()];
  const ops = await addKey(second, 'ops', { team: team.name });
  const [all, ends, foreign] = [
    await webhookOf(team),
    await webhookOf(team, { events: ['sandbox.lifecycle.killed'] }),
    await webhookOf(other),
  ];
  const sandbox = await create(team, { metadata: { job: 'é' } });
  const id = sandbox.sandboxId;
  await Sandbox.setTimeout(id, 600_000, ops.options);
  await ops.api('PUT', `/sandboxes/${id}/network`, { allowOut: ['a.test', '203.0.113.0/24'], denyOut: ['0.0.0.0/0'] });
  await sandbox.createSnapshot();
  await Sandbox.pause(id, ops.options);
  await sandbox.connect();
  await workflowOf(sandbox).executeUpdate('suspend', { args: [{ reason: 'a test' }] });
  await Sandbox.kill(id, ops.options);

  const feed = await feedOf(team, sandbox);
  const own = team.keyName;
  expect(feed.map(({ type, eventData }) => `${short(type)} ${eventData.key}`)).toEqual([
    ...[`created ${own}`, 'updated ops', 'updated ops', `checkpointed ${own}`],
    ...['paused ops', `resumed ${own}`, 'killed ops'],
  ]);
  expect(feed.map(({ eventData }) => eventData)).toMatchObject([
    { sandbox_metadata: { job: 'é' } },
    { set_timeout: expect.any(String) },
    { network_egress: { allowed_domains: ['a.test'], allowed_cidrs: ['203.0.113.0/24'], denied_cidrs: ['0.0.0.0/0'] } },
    {},
    { execution: { started_at: feed[0].timestamp } },
    {},
    { execution: { started_at: feed[5].timestamp }, kill_reason: 'request', end_reason: 'killed' },
  ]);
  expect(feed[0]).toMatchObject({ sandboxId: id, sandboxTeamId: team.id, sandboxBuildId: expect.stringMatching(/./) });
  expect(new Set(feed.map(({ sandboxExecutionId }) => sandboxExecutionId)).size).toBe(2);
  expect(await get(team, '/events/sandboxes?offset=1&limit=2')).toEqual([feed[5], feed[4]]);
  expect(await get(team, '/events/sandboxes?types=sandbox.lifecycle.paused')).toEqual([feed[4]]);
  const { events } = await get(team, `/sandboxes/${id}/events`);
  expect(events.map(({ type, key = '-' }) => `${type} ${key}`)).toEqual([
    ...[`start ${own}`, 'timeout-set ops', `snapshot ${own}`, 'pause ops', `resume ${own}`, 'suspend -', 'end ops'],
  ]);

  const requests = await all.received(feed.length);
  expect(requests.map(({ event }) => event.id).sort()).toEqual(feed.map((event) => event.id).sort());
  for (const { headers, body, event } of requests) {
    const signature = createHash('sha256').update(SECRET).update(body).digest('base64').slice(0, -1);
    expect(headers).toMatchObject({
      'e2b-signature': signature,
      'e2b-signature-version': 'v1',
      'e2b-webhook-id': all.id,
    });
    expect(event).toMatchObject({ version: 'v2', sandbox_id: id, sandbox_team_id: team.id });
  }
  expect((await ends.received(1)).map(({ event }) => event.event_data)).toEqual([feed[6].eventData]);
  expect([foreign.requests, await get(other, '/events/sandboxes')]).toEqual([[], []]);
  expect((await other.api('GET', `/events/sandboxes/${id}`)).status).toBe(404);
});

test('webhooks are managed by their team alone, within limits', async () => {
  const [team, other] = [await newTeam(), await newTeam()];
  const url = `http://${ALLOWED}:1/`;
  const add = (more) => team.api('POST', '/events/webhooks', fieldsWith({ url, ...more }));
  const { body: made } = await add();
  const shown = { name: 'hook', url, events: EventType.options, enabled: true, teamId: team.id };
  expect(made).toEqual({ ...shown, id: expect.any(String), createdAt: expect.any(String) });
  const path = `/events/webhooks/${made.id}`;
  const changed = { ...made, enabled: false };
  expect((await team.api('PATCH', path, { enabled: false, signatureSecret: 'new' })).body).toEqual(changed);
  expect((await team.api('PATCH', path, { name: 'hook' })).body).toEqual(changed);

  const unknown = randomUUID();
  for (const [method, tail, body] of [
    ['GET', ''],
    ['PATCH', '', {}],
    ['DELETE', ''],
    ['GET', '/deliveries'],
    ['GET', '/stats'],
  ]) {
    const answerFor = async (id) =>
      JSON.stringify((await other.api(method, `/events/webhooks/${id}${tail}`, body)).body).replace(id, '');
    expect([await answerFor(made.id), await answerFor(unknown)]).toEqual(
      Array(2).fill('{"code":404,"message":"Webhook  was not found."}'),
    );
  }
  expect([await get(team, path), await get(team, '/events/webhooks'), await get(other, '/events/webhooks')]).toEqual([
    changed,
    [changed],
    [],
  ]);

  const closed = await startReceiver();
  onTestFinished(closed.stop);
  const urls = [
    closed.url,
    `http://[::ffff:127.0.0.1]:${closed.port}`,
    'ftp://a.test',
    'a.test',
    `http://a:b@${ALLOWED}`,
  ];
  for (const bad of [
    ...urls.map((text) => ({ url: text })),
    { events: [] },
    { events: ['x'] },
    { signatureSecret: '' },
  ]) {
    for (const { body } of [await add(bad), await team.api('PATCH', path, bad)]) {
      expect(body).toEqual({ code: 400, message: expect.stringMatching(`^${Object.keys(bad)[0]}`) });
    }
  }
  const racing = await Promise.all(Array.from({ length: 12 }, () => add()));
  expect(racing.map(({ status }) => status).sort()).toEqual([...Array(9).fill(201), 429, 429, 429]);
  expect([(await team.api('DELETE', path)).status, (await team.api('GET', path)).status]).toEqual([200, 404]);
});

test('a name that leads to a closed address is not dialled, and the attempt says so', async () => {
  const [team, closed] = [await newTeam(), await startReceiver()];
  onTestFinished(closed.stop);
  const webhook = await webhookOf(team, { url: `http://localhost:${closed.port}` });
  await (await create(team)).kill();
  const attempt = await eventually(async () => (await get(team, `${webhook.path}/deliveries`)).data[0]?.attempts[0]);
  expect([attempt.errorClass, closed.connections]).toEqual(['request_error', 0]);
});

test('a delivery is retried through a crash of every API server, once, and its secret is shown nowhere', async () => {
  const team = await newTeam();
  const webhook = await webhookOf(team, { events: ['sandbox.lifecycle.created'] });
  await team.api('PATCH', webhook.path, { url: `${webhook.url}/token-in-the-url` });
  webhook.respond = (res) => res.writeHead(503).end('later');
  const sandbox = await create(team);
  const attempts = async () => (await get(team, `${webhook.path}/deliveries`)).data[0]?.attempts ?? [];
  await eventually(async () => (await attempts()).length > 0);
  await Promise.all([first, second].map((server) => server.stop('SIGKILL')));
  // As if they had also died between starting the workflow and noting that.
  const ofSandbox = (query) => query.where('sandbox_id', '=', sandbox.sandboxId).execute();
  await database.run((db) => ofSandbox(db.updateTable('events').set({ due_at: 0 })));
  const refused = webhook.requests.length;
  webhook.respond = (res) => res.end();
  await Promise.all([first.start(), second.start()]);

  const [{ event }] = webhook.requests;
  expect(await deliveryOf(webhook, event).result()).toBe('delivered');
  await expect
    .poll(() => database.run((db) => ofSandbox(db.selectFrom('events').select('due_at'))))
    .toEqual([{ due_at: null }]);
  expect(webhook.requests.map(({ body }) => body)).toEqual(Array(refused + 1).fill(webhook.requests[0].body));
  expect(new Set(webhook.requests.map(({ headers }) => headers['e2b-delivery-id'])).size).toBe(refused + 1);
  const shown = await attempts();
  expect([shown[0], shown.at(-1)]).toMatchObject([
    { status: 'failed', errorClass: 'http_error', responseHttpStatusCode: 503, responseBody: 'later' },
    {
      status: 'success',
      id: webhook.requests.at(-1).headers['e2b-delivery-id'],
      requestBody: webhook.requests[0].body,
    },
  ]);
  expect(await get(team, `${webhook.path}/stats`)).toMatchObject({ total: shown.length, failed: shown.length - 1 });

  const history = textOf(toJson(await deliveryOf(webhook, event).fetchHistory()));
  const operators = [history, first.log, second.log, JSON.stringify(await get(first, '/admin/audit'))].join();
  const files = globSync(`${fleet.settings.AENV_STORE}/webhooks/*`).filter((path) => statSync(path).isFile());
  const stored = files.map((path) => readFileSync(path, 'utf8')).join();
  expect(stored).toContain(webhook.id);
  expect([operators, stored, JSON.stringify(shown)].join()).not.toContain(SECRET);
  expect(operators).not.toContain('token-in-the-url');
  expect(JSON.stringify(shown)).not.toContain(webhook.requests[0].headers['e2b-signature']);
  await sandbox.kill();
});

test('a receiver that hangs holds up no sandbox and no other webhook', async () => {
  const [slow, other] = [await newTeam(), await newTeam()];
  const [hanging, sibling, foreign] = [await webhookOf(slow), await webhookOf(slow), await webhookOf(other)];
  const held = [];
  hanging.respond = (res) => held.push(res);
  const sandbox = await create(slow);
  await hanging.received(1);
  await sandbox.pause();
  await sandbox.kill();
  // At once, so that the kill may overtake the workflow's news of the start.
  await (await create(other)).kill();
  await Promise.all([sibling.received(3), foreign.received(2)]);

  await slow.api('PATCH', hanging.path, { enabled: false });
  for (const res of held) res.destroy();
  expect(await deliveryOf(hanging, hanging.requests[0].event).result()).toBe('unwanted');
});

test('usage adds up what the feed tells, for a team or for all, also of a terminated workflow', async () => {
  const [team, other] = [await newTeam(), await newTeam()];
  const webhook = await webhookOf(team, { events: ['sandbox.lifecycle.killed'] });
  const metadata = { job: '=1+1' };
  const [parent, terminated, open] = [await create(team, { metadata }), await create(team), await create(other)];
  const [fork] = await parent.fork();
  await fork.setTimeout(0);
  await workflowOf(fork).result();
  await parent.kill();
  await eventually(async () => (await feedOf(team, terminated)).length > 0);
  await workflowOf(terminated).terminate();
  const ends = (await webhook.received(3)).map(({ event }) => event.event_data);
  expect(ends.map(({ kill_reason }) => kill_reason).sort()).toEqual(['admin', 'request', 'timeout']);

  const hours = ends.reduce((sum, { execution }) => sum + execution.execution_time, 0) / 3_600_000;
  const { vcpu_count, memory_mb } = ends[0].execution;
  const { rows } = await get(team, '/usage');
  expect(rows).toEqual([
    {
      ...{ teamID: team.id, team: team.name, group: null, runs: 3, ended: { killed: 2, timeout: 1 } },
      sandboxHours: expect.closeTo(hours, 5),
      cpuHours: expect.closeTo(hours * vcpu_count, 5),
      memoryGiBHours: expect.closeTo((hours * memory_mb) / 1024, 5),
      storedBytes: expect.any(Number),
    },
  ]);
  expect((await get(first, '/usage?by=key', { 'x-team-id': team.name })).rows).toMatchObject([
    { group: team.keyName, runs: 3, storedBytes: null },
  ]);
  const ofOther = async () => (await get(first, '/usage')).rows.find((row) => row.team === other.name);
  const { sandboxHours } = await ofOther();
  await expect.poll(async () => (await ofOther()).sandboxHours).toBeGreaterThan(sandboxHours);
  const { snapshotId } = await open.createSnapshot({ name: 'kept' });
  const stored = async () => (await get(other, '/usage?by=template')).rows.filter(({ storedBytes }) => storedBytes > 0);
  await expect.poll(stored).toMatchObject([{ team: other.name, runs: 0 }]);
  await Promise.all([open.kill(), Sandbox.deleteSnapshot(snapshotId, other.options)]);
  for (const query of ['by=host', 'by=metadata.', 'since=2999-01-01T00:00:00Z', 'until=7d']) {
    expect((await team.api('GET', `/usage?${query}`)).status, query).toBe(400);
  }

  const env = { AENV_URL: second.url, AENV_API_KEY: team.key, HOME: fleet.folder };
  const usage = async (...args) => (await fleet.aenv(['usage', '--since', '7d', ...args], { env })).stdout;
  const csv = await usage('--by', 'metadata.job', '-o', 'csv');
  expect(csv).toMatch(/^"teamID","team","metadata.job","runs","sandboxHours",/);
  expect(csv).toContain(`\r\n"${team.id}","${team.name}","'=1+1",2,`);
  const served = await fetch(`${first.url}/usage?by=metadata.job&format=csv`, { headers: { 'x-api-key': team.key } });
  expect([served.headers.get('content-type'), await served.text()]).toEqual(['text/csv; charset=utf-8', `${csv}\r\n`]);
  expect(await usage('--by', 'template', '-o', 'table')).toMatch(
    /^TEAM +TEMPLATE +RUNS .*\n\w+ +base +3 .* killed=2 timeout=1$/,
  );
});

test('administrative changes are logged, also while the database is down, and refusals are not', async () => {
  const since = new Date().toISOString();
  const team = await addTeam(first, 'audited', { quotas: { maxSandboxes: 3 } });
  const webhook = await webhookOf(team);
  await team.api('POST', '/secrets', { name: 'model', value: SECRET });
  await first.api('DELETE', `/nodes/${fleet.hosts[0].name}/drain`);
  expect((await first.api('DELETE', '/keys/unknown')).status).toBe(404);
  expect((await team.api('GET', '/admin/audit')).status).toBe(403);
  await fleet.database.stop();
  try {
    expect((await first.api('DELETE', `/keys/${team.keyName}`)).status).toBe(204);
    expect((await team.api('GET', '/events/webhooks')).status).toBe(401);
    await first.untilLogged('"action":"DELETE /keys/{name}","subject":"audited-key"');
  } finally {
    await fleet.database.start();
  }
  const root = { key: '(root)', team: 'default', failed: false };
  const logged = async () => (await second.api('GET', `/admin/audit?since=${since}`)).body;
  await expect.poll(logged).toMatchObject([
    { ...root, action: 'DELETE /keys/{name}', subject: team.keyName },
    { ...root, action: 'DELETE /nodes/{id}/drain', subject: fleet.hosts[0].name },
    { key: team.keyName, action: 'POST /secrets', subject: 'model', details: { value: '[hidden]' } },
    { key: team.keyName, team: 'audited', subject: 'hook', details: { id: webhook.id, signatureSecret: '[hidden]' } },
    { ...root, action: 'POST /keys', subject: team.keyName, details: { team: 'audited' } },
    { ...root, action: 'POST /admin/teams', subject: 'audited', details: { quotas: { maxSandboxes: 3 } } },
  ]);
  expect(JSON.stringify(await logged())).not.toContain(team.key.slice(8));
  const { stdout } = await fleet.aenv(['audit', '--since', '1h', '--key', team.keyName, '-o', 'table']);
  expect(stdout).toMatch(
    /^TIME .*\n.* audited-key +audited +POST \/events\/webhooks +hook .*\n.* POST \/secrets +model .*$/,
  );
});

test('events wait out an outage of the database, and a new one has the runs again', { tags: ['full'] }, async () => {
  const team = await newTeam();
  const webhook = await webhookOf(team);
  const [running, ended] = [await create(team), await create(team)];
  await webhook.received(2);
  await fleet.database.stop();
  await workflowOf(ended).signal('kill');
  await expect.poll(() => fleet.simulation.machines(ended.sandboxId)).toEqual([]);
  await fleet.database.start();
  expect((await webhook.received(3))[2].event.type).toBe('sandbox.lifecycle.killed');
  await workflowOf(ended).result();

  const until = new Date().toISOString();
  const usage = async () => (await get(team, `/usage?by=key&until=${until}`)).rows;
  await second.stop();
  await database.run(async (db) => {
    for (const table of ['usage_sandboxes', 'events', 'sandboxes']) await db.deleteFrom(table).execute();
    await db.deleteFrom('meta').where('key', '=', 'sandbox-index').execute();
  });
  expect(await usage()).toEqual([]);
  await second.start();
  await expect.poll(usage).toMatchObject([{ runs: 2, ended: { killed: 1 } }]);
  await running.kill();
  expect((await webhook.received(4)).map(({ event }) => event.sandbox_id).slice(2)).toEqual([
    ended.sandboxId,
    running.sandboxId,
  ]);
});
