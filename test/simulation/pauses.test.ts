// How long a paused sandbox is kept, and pauses of a guest that does not answer.
import { afterAll, beforeAll, expect, test } from 'vitest';
import { holdToDocument } from '../support/openapi.ts';
import { eventually } from '../support/server.ts';
import { simulatedServer } from './harness/index.ts';

const CENTURY = 3_153_600_000;

let server;
beforeAll(async () => {
  server = await simulatedServer();
  await holdToDocument(server);
});
afterAll(() => server?.destroy());

async function create(body) {
  const id = (await server.api('POST', '/v2/sandboxes', { templateID: 'base', ...body })).body.sandboxID;
  const call = (method, path, json) => server.api(method, `/sandboxes/${id}${path}`, json);
  return { id, call, detail: async () => (await call('GET', '')).body };
}

const hoursLeft = ({ expiresAt }) => expiresAt && Math.round((Date.parse(expiresAt) - Date.now()) / 3_600_000);

test.concurrent('a retention counts from each pause, or from a change while paused, and forks inherit it', async () => {
  const { call, detail } = await create({ pausedRetentionSeconds: 7_200 });
  const retain = (pausedRetentionSeconds) => call('PUT', '/paused-retention', { pausedRetentionSeconds });
  expect(await detail()).toMatchObject({ pausedRetentionSeconds: 7_200, expiresAt: null });
  const [{ sandbox: fork }] = (await call('POST', '/fork', {})).body;
  expect((await server.api('GET', `/sandboxes/${fork.sandboxID}`)).body.pausedRetentionSeconds).toBe(7_200);

  await call('POST', '/pause', {});
  expect(hoursLeft(await detail())).toBe(2);
  expect((await retain(CENTURY)).status).toBe(204);
  expect(hoursLeft(await detail())).toBe(CENTURY / 3_600);
  await call('POST', '/connect', {});
  await retain(3_600);
  expect(await detail()).toMatchObject({ state: 'running', pausedRetentionSeconds: 3_600, expiresAt: null });
  await call('POST', '/pause', {});
  expect(hoursLeft(await detail())).toBe(1);
  await retain(null);
  expect(await detail()).toMatchObject({ state: 'paused', pausedRetentionSeconds: null, expiresAt: null });
  for (const wrong of [3_599, CENTURY + 1, undefined]) expect((await retain(wrong)).status).toBe(400);
});

test.concurrent("a paused sandbox is deleted by its workflow's timer, and a running one is not", async () => {
  const { id, call, detail } = await create({ autoPause: true });
  // The API allows no less than an hour.
  await server.workflow(id).executeUpdate('setRetention', { args: [{ seconds: 1 }] });
  await call('POST', '/timeout', { timeout: 2 });
  expect((await detail()).state).toBe('running');
  expect(await server.workflow(id).result()).toEqual({ reason: 'expired' });
  const { events } = (await call('GET', '/events')).body;
  expect(events.map(({ type }) => type).slice(-2)).toEqual(['pause', 'end']);
  expect((await call('GET', '')).status).toBe(404);
  expect((await server.api('GET', '/v2/sandboxes?state=ended&endReason=expired')).body).toMatchObject([
    { sandboxID: id },
  ]);
});

test.concurrent.for([{ requireHealthyGuest: true }, { memory: false }])(
  'a pause with %o leaves a guest that does not answer running',
  async (body) => {
    const { id, call, detail } = await create();
    const hung = server.steps.hold('agent.setClock', { sandbox: id, every: true });
    expect(await call('POST', '/pause', body)).toMatchObject({
      status: 503,
      body: { message: expect.stringContaining('does not answer') },
    });
    expect((await detail()).state).toBe('running');
    hung.release();
    expect((await call('POST', '/pause', body)).status).toBe(204);
    expect((await detail()).envdUnresponsiveAtPause).toBeUndefined();
  },
);

async function pausedWhileSilent() {
  const sandbox = await create();
  const hung = server.steps.hold('agent.setClock', { sandbox: sandbox.id, every: true });
  expect((await sandbox.call('POST', '/pause', {})).status).toBe(204);
  hung.release();
  expect(await sandbox.detail()).toMatchObject({ state: 'paused', envdUnresponsiveAtPause: true });
  return sandbox;
}

test.concurrent('a guest that was only busy at its pause resumes with its memory', async () => {
  const { call, detail } = await pausedWhileSilent();
  expect((await call('POST', '/connect', {})).status).toBe(201);
  expect((await detail()).envdUnresponsiveAtPause).toBeUndefined();
});

test.concurrent("one that stays silent gets E2B's 409, and can still be booted", { tags: ['full'] }, async () => {
  const { id, call, detail } = await pausedWhileSilent();
  const hung = server.steps.hold('agent.initialize', { sandbox: id, every: true });
  expect(await call('POST', '/connect', {})).toMatchObject({
    status: 409,
    body: { error_code: 'sandbox_snapshot_guest_agent_unresponsive' },
  });
  hung.release();
  await eventually(async () => (await detail()).state === 'paused');
  expect((await call('POST', '/connect', { memory: false })).status).toBe(201);
});
