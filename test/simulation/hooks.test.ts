// An operator's extension, and the hooks that it gets.
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { startExtension } from '../support/extension.ts';
import { holdToDocument } from '../support/openapi.ts';
import { eventually } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { marker, textOf } from '../support/traces.ts';
import { simulatedServer } from './harness/index.ts';

const PARAMS = '/custom-extension-params';

let server, extension, usualAnswers;
beforeAll(async () => {
  extension = await startExtension();
  usualAnswers = { ...extension.answers };
  server = await simulatedServer({ AENV_CUSTOM_EXTENSION_URL: `${extension.url}/` });
  await holdToDocument(server);
});
afterEach(() => {
  for (const hook of Object.keys(extension.answers)) extension.answers[hook] = usualAnswers[hook];
});
afterAll(async () => {
  await server?.destroy();
  extension?.stop();
});

function sandboxOf({ sandboxID: id }, { api } = { api: (...call) => server.api(...call) }) {
  const calls = () => extension.callsFor(id);
  return {
    id,
    calls,
    hooks: () => calls().map(({ hook }) => hook),
    call: (method, path, json) => api(method, `/sandboxes/${id}${path}`, json),
  };
}

const tryCreate = (body) => server.api('POST', '/v2/sandboxes', { templateID: 'base', ...body });
const create = async (body) => sandboxOf((await tryCreate(body)).body);

test('each machine has a start hook before it and a stop hook after it, as activities', async () => {
  const customExtensionParams = { vpn: { key: marker() } };
  const machinesAtCall = [];
  for (const hook of ['start-resume', 'start-fresh', 'stop']) {
    extension.answers[hook] = ({ sandboxId }) => void machinesAtCall.push(server.simulation.machines(sandboxId).length);
  }
  const { id, call, calls, hooks } = await create({ customExtensionParams });
  await call('POST', '/snapshots', {});
  await call('POST', '/pause', {});
  await call('POST', '/connect', {});
  await call('POST', '/pause', { memory: false });
  await call('POST', '/connect', {});
  await call('DELETE', '');

  expect(hooks()).toEqual(['start-resume', 'stop', 'start-resume', 'stop', 'start-fresh', 'stop']);
  expect(machinesAtCall).toEqual([0, 0, 0, 0, 0, 0]);
  const instances = calls().map(({ sandboxInstanceId }) => sandboxInstanceId);
  expect(instances.map((instance) => instances.indexOf(instance))).toEqual([0, 0, 2, 2, 4, 4]);
  for (const start of calls().filter(({ hook }) => hook !== 'stop')) {
    expect(start).toMatchObject({
      customExtensionParams,
      teamId: DEFAULT_TEAM_ID,
      hostInteractionIp: expect.stringMatching(/^127/),
    });
  }

  const { events } = await server.workflow(id).fetchHistory();
  const activities = events.flatMap((event) => event.activityTaskScheduledEventAttributes?.activityType.name ?? []);
  expect(activities.filter((name) => name.endsWith('Hook'))).toEqual(
    Array(3).fill(['callStartHook', 'callStopHook']).flat(),
  );
  expect(textOf(events) + server.log).not.toContain(customExtensionParams.vpn.key);
});

test('a patch keeps what the hook answers, and one that the hook refuses changes nothing', async () => {
  const { call, calls } = await create();
  expect((await call('GET', PARAMS)).body).toEqual({});
  extension.answers['patch-params'] = ({ patch }) => [200, { customExtensionParams: { got: patch } }];
  const kept = { got: { a: [null], secure: false } };
  expect((await call('PATCH', PARAMS, kept.got)).body).toEqual(kept);

  for (const [answer, reason] of [
    [[500, 'no such tunnel'], 'answered 500: no such tunnel'],
    [[200, '<html>'], 'not JSON'],
    [[204, ''], 'customExtensionParams'],
    [[200, { customExtensionParams: [] }], 'must be an object'],
    [[200, { customExtensionParams: { a: 'x'.repeat(20_000) } }], 'at most 16384 bytes'],
  ]) {
    extension.answers['patch-params'] = () => answer;
    expect(await call('PATCH', PARAMS, {})).toMatchObject({
      status: 400,
      body: { message: expect.stringContaining(reason) },
    });
  }
  await call('POST', '/pause', {});
  expect((await call('PATCH', PARAMS, {})).status).toBe(409);
  expect((await call('GET', PARAMS)).body).toEqual(kept);
  await call('POST', '/connect', {});
  expect(calls().at(-1)).toMatchObject({ hook: 'start-resume', customExtensionParams: kept });
});

test("forks and snapshots keep the parameters, a create's own win, and no other team or read-only key gets them", async () => {
  const customExtensionParams = { tunnel: 'a' };
  const { call, id } = await create({ customExtensionParams });
  const [{ sandbox: fork }] = (await call('POST', '/fork', {})).body;
  const { snapshotID: templateID } = (await call('POST', '/snapshots', {})).body;
  const given = ({ calls }) => calls()[0].customExtensionParams;
  expect(given(sandboxOf(fork))).toEqual(customExtensionParams);
  expect(given(await create({ templateID }))).toEqual(customExtensionParams);
  expect(given(await create({ templateID, customExtensionParams: { tunnel: 'b' } }))).toEqual({ tunnel: 'b' });
  expect(given(await create({ templateID, customExtensionParams: {} }))).toBeUndefined();

  await server.api('PATCH', `/templates/${templateID.split(':')[0]}`, { public: true });
  const other = await addTeam(server, 'other');
  const theirs = await other.api('POST', '/v2/sandboxes', { templateID });
  expect([theirs.status, given(sandboxOf(theirs.body))]).toEqual([201, undefined]);
  const reader = await addKey(server, 'reader', { readOnly: true });
  expect((await reader.api('GET', `/sandboxes/${id}${PARAMS}`)).status).toBe(403);
});

test('a start hook that fails starts nothing, and is followed by a stop hook, whose failure changes nothing', async () => {
  const { call, hooks } = await create();
  extension.answers.stop = () => [500, ''];
  expect((await call('POST', '/pause', {})).status).toBe(204);

  const before = server.simulation.machines();
  for (const [status, seen] of [
    [422, 400],
    [403, 403],
    [502, 500],
  ]) {
    extension.answers['start-resume'] = () => [status, 'not today'];
    const refused = { status: seen, body: { message: expect.stringContaining(`hook answered ${status}: not today`) } };
    expect(await call('POST', '/connect', {})).toMatchObject(refused);
    expect(await tryCreate()).toMatchObject(refused);
  }
  expect(server.simulation.machines().filter((machine) => machine.sandbox && !before.includes(machine))).toEqual([]);
  expect(hooks()).toEqual(Array(4).fill(['start-resume', 'stop']).flat());
  delete extension.answers['start-resume'];
  expect((await call('POST', '/connect', {})).status).toBe(201);
});

test('a kill during a start hook, and the death of a machine, each end in a stop hook', async () => {
  const resuming = await create();
  await resuming.call('POST', '/pause', {});
  const [reached, released] = [Promise.withResolvers(), Promise.withResolvers()];
  extension.answers['start-resume'] = () => (reached.resolve(), released.promise);
  const resume = resuming.call('POST', '/connect', {});
  await reached.promise;
  await server.workflow(resuming.id).signal('kill');
  released.resolve();
  await Promise.all([resume, server.workflow(resuming.id).result()]);
  expect(resuming.hooks()).toEqual(['start-resume', 'stop', 'start-resume', 'stop']);
  expect(server.simulation.machines(resuming.id)).toEqual([]);

  const dying = await create();
  await server.simulation.machines(dying.id)[0].kill();
  await eventually(() => dying.hooks().length === 2);
  expect(dying.hooks()).toEqual(['start-resume', 'stop']);
});

test('a machine that outlives its worker gets its stop hook from the next', async () => {
  const { call, calls } = await create();
  await server.stop('SIGKILL');
  await server.start();
  await call('DELETE', '');
  const [{ sandboxInstanceId }] = calls();
  expect(calls()).toMatchObject([{ hook: 'start-resume' }, { hook: 'stop', sandboxInstanceId }]);
});

test('without the extension, a sandbox with parameters does not start, and one without does', async () => {
  const [needing, plain] = [await create({ customExtensionParams: { vpn: 'a' } }), await create()];
  for (const { call } of [needing, plain]) await call('POST', '/pause', {});
  await server.stop('SIGKILL');
  delete server.settings.AENV_CUSTOM_EXTENSION_URL;
  await server.start();
  const refusal = { status: 503, body: { message: expect.stringContaining('AENV_CUSTOM_EXTENSION_URL') } };
  expect(await needing.call('POST', '/connect', {})).toMatchObject(refusal);
  expect((await plain.call('POST', '/connect', {})).status).toBe(201);
});
