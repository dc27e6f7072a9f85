// The control plane with nothing behind it: its document, and what it refuses before it needs a service.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { createRequire } from 'node:module';
import { Validator } from '@seriousme/openapi-schema-validator';
import { Sandbox } from 'e2b';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { createApp } from '../../api/http/app.ts';
import { Keyring } from '../../api/http/keyring.ts';

const KEY = 'e2b_0123abcd';
const app = createApp({
  logger: pino({ level: 'silent' }),
  keyring: new Keyring({ apiKey: KEY }),
  metrics: new Registry(),
});
const server = createServer(app);
let requests = 0;
let url;
let document;

beforeAll(async () => {
  await once(server.on('request', () => requests++).listen(0, '127.0.0.1'), 'listening');
  url = `http://127.0.0.1:${server.address().port}`;
  for (const [name, value] of Object.entries({ E2B_API_URL: url, E2B_DOMAIN: 'localhost', E2B_API_KEY: KEY })) {
    vi.stubEnv(name, value);
  }
  document = await (await fetch(`${url}/openapi.json`)).json();
});
afterAll(() => void server.close().closeAllConnections());

const nameOf = (method, path) => `${method.toUpperCase()} ${path.replace(/:\w+|\{\w+\}/g, 'x')}`;
const operations = () =>
  Object.entries(document.paths).flatMap(([path, item]) =>
    Object.entries(item).map(([method, operation]) => ({ name: nameOf(method, path), ...operation })),
  );
const names = () => operations().map(({ name }) => name);

async function statusOf(name, options) {
  const [method, path] = name.split(' ');
  return (await fetch(url + path, { method, ...options })).status;
}

test('the document is valid OpenAPI', async () => {
  expect(await new Validator().validate(structuredClone(document))).toEqual({ valid: true });
  expect(new Set(operations().map(({ operationId }) => operationId)).size).toBe(operations().length);
});

test('it has each route that is served, and no other', () => {
  const served = ({ stack = [] }) =>
    stack.flatMap(({ route, handle }) =>
      route ? Object.keys(route.methods).map((method) => nameOf(method, String(route.path))) : served(handle),
    );
  expect(names().sort(), 'declare routes with `route`, in api/routes/index.ts').toEqual(served(app.router).sort());
});

test('it has the bounds and defaults that requests are parsed with', () => {
  const { paths, components } = document;
  expect(components.schemas.NewSandbox.required).toEqual(['templateID']);
  expect(paths['/sandboxes/{id}/timeout'].post.requestBody).toMatchObject({
    required: true,
    content: { 'application/json': { schema: { properties: { timeout: { minimum: 0, maximum: 31_536_000 } } } } },
  });
  expect(paths['/v2/sandboxes'].get.parameters.find(({ name }) => name === 'limit')).toMatchObject({
    in: 'query',
    required: false,
    schema: { type: 'integer', minimum: 1, maximum: 100, default: 100 },
  });
});

test('each route needs the key or a token, unless the document says that it does not', async () => {
  const open = operations().filter(({ security }) => security?.length === 0);
  expect(open.map(({ name }) => name).sort()).toEqual(['GET /health', 'GET /openapi.json', 'PUT /uploads/x']);
  for (const { name } of operations().filter(({ security }) => security?.length !== 0)) {
    expect([name, await statusOf(name)]).toEqual([name, 401]);
  }
});

function publishedByE2b() {
  const types = readFileSync(
    createRequire(import.meta.url)
      .resolve('e2b')
      .replace(/\.js$/, '.d.ts'),
    'utf8',
  );
  const [controlPlane] = /^interface paths\S* \{$.*?^\}/ms.exec(types);
  return [...controlPlane.matchAll(/^ {2}"(\/\S+)": \{$(.*?)^ {2}\}/gms)].flatMap(([, path, item]) =>
    [...item.matchAll(/^ {4}(get|put|post|patch|delete): \{/gm)].map(([, method]) => nameOf(method, path)),
  );
}

test("each route in the SDK's own description of E2B is in the document", () => {
  const published = publishedByE2b();
  expect(published).toContain('POST /v2/sandboxes');
  expect(published.filter((each) => !names().includes(each))).toEqual([]);
});

/** With no service behind it, a request that is accepted ends in a 500. */
async function send(name, body, query = '') {
  const [method, path] = name
    .replace('/uploads/x', `/uploads/${'0'.repeat(64)}`)
    .replace('/steps/x', '/steps/1')
    .split(' ');
  const answer = await fetch(url + path + query, { method, headers: { 'x-api-key': KEY }, body: JSON.stringify(body) });
  return `${answer.status} ${await answer.text()}`;
}

/** Where a schema allows a field that it does not name. A map has no named fields. */
function openObjects(schema, path) {
  if (typeof schema !== 'object' || schema === null) return [];
  if (schema.$ref) return openObjects(document.components.schemas[schema.$ref.split('/').at(-1)], path);
  const here = schema.properties && schema.additionalProperties !== false ? [path] : [];
  return [...here, ...Object.entries(schema).flatMap(([key, inner]) => openObjects(inner, `${path}.${key}`))];
}

test("each route that is not E2B's refuses an unknown field, as its description says, and E2B's do not", async () => {
  // The JS SDK's description lacks these.
  const theirs = [...publishedByE2b(), 'GET /health', 'GET /templates/x/builds', 'GET /unstable/sandboxes/x/record'];
  theirs.push(...names().filter((name) => / \/(events|volumecontent)\/|\/paused-retention$/.test(name)));
  expect(names().filter((name) => !theirs.includes(name))).toContain('POST /keys');
  for (const { name, description, parameters, requestBody } of operations()) {
    const isOurs = !theirs.includes(name);
    const answers = [await send(name, undefined, '?novelty=1')];
    // Those two hand their bodies on.
    // A query that lacks what it needs would be refused before the body.
    const query = parameters.some((each) => each.name === 'startedBefore') ? '?startedBefore=2030-01-01T00:00:00Z' : '';
    if (!/^GET|uploads|extension-params/.test(name)) answers.push(await send(name, { novelty: 1 }, query));
    for (const answer of answers)
      expect(/^400 .*novelty/.test(answer), `${name}: ${answer}`).toBe(
        isOurs || (name.endsWith('/network') && answer === answers[1]),
      );
    expect(description.includes('gets a 400'), name).toBe(isOurs);
    if (isOurs) expect(openObjects(requestBody, name), 'use z.strictObject').toEqual([]);
  }
});

test("the CLI's kind of build refuses an unknown field, though its route is E2B's", async () => {
  const { content } = document.paths['/v2/templates/{id}/builds/{buildId}'].post.requestBody;
  const ours = content['application/json'].schema.anyOf.find(({ required }) => required?.includes('stages'));
  expect(openObjects(ours, 'stages')).toEqual([]);
  const stages = [{ from: { image: 'a' }, steps: [{ type: 'USER', label: '', user: 'a', novelty: 1 }] }];
  expect(await send('POST /v2/templates/x/builds/x', { stages })).toMatch(/^400 .*stages.0.steps.0.*novelty/);
});

const CREATE = 'POST /v2/sandboxes';
test.each([
  [CREATE, { allowInternetAccess: false }],
  [CREATE, { 'Allow-Internet-Access': false }],
  [CREATE, { allow_internet_acess: false }],
  [CREATE, { internetAccess: false }],
  [CREATE, { allow_internet_access: 'false' }],
  [CREATE, { denyOut: ['0.0.0.0/0'] }],
  [CREATE, { allow_public_traffic: false }],
  [CREATE, { netwrok: { denyOut: ['0.0.0.0/0'] } }],
  [CREATE, { network: { deny_out: ['0.0.0.0/0'] } }],
  [CREATE, { network: { allowInternetAccess: false } }],
  [CREATE, { network: { allowPublicTraffic: 0 } }],
  [CREATE, { options: [{ inner: { allowPublicTraffic: false } }] }],
  [CREATE, { autoResume: { enabled: false, autoPause: true } }],
  [CREATE, { lifecycle: { onTimeout: 'pause' } }],
  [CREATE, { timeoutMs: 3_600_000 }],
  [CREATE, { env_vars: { A: 'b' } }],
  [CREATE, { metadata: { 'aenv.idle_seconds': '0' } }],
  ['POST /sandboxes', { Secure: true }],
  ['POST /sandboxes/x/fork', { allow_internet_access: false }],
  ['POST /sandboxes/x/fork', { network: { denyOut: ['0.0.0.0/0'] } }],
  ['POST /sandboxes/x/resume', { allowInternetAccess: false }],
  ['POST /v2/sandboxes/x/connect', { secure: true }],
  ['POST /sandboxes/x/pause', { keepMemory: false }],
  ['POST /sandboxes/x/snapshots', { mode: 'filesystem' }],
  ['PUT /sandboxes/x/network', { allowInternetAccess: false }],
  ['PUT /sandboxes/x/network', { network: { denyOut: ['0.0.0.0/0'] } }],
])('%s refuses the near miss %j', async (name, fields) => {
  const template = name.includes('/x/') ? {} : { templateID: 'base' };
  expect(await send(name, { ...template, ...fields })).toMatch(new RegExp(`^400 .*${Object.keys(fields)[0]}`));
});

test('a near miss in the query is refused too, and what only a newer SDK knows is not', async () => {
  const body = { templateID: 'base' };
  expect(await send(CREATE, body, '?allow_internet_access=false')).toMatch(/^400 .*allow_internet_access/);
  const newer = { gpu: { memory: 1, timeout: 5 }, secrets: ['a'], region: 'eu', allowInternetAccess: null };
  const maps = { metadata: { network: 'a' }, envVars: { SECURE: '1' } };
  expect(await send(CREATE, { ...body, ...newer, ...maps })).toMatch(/^500/);
});

test.each([
  ['Workload identity is', () => Sandbox.create({ iam: { tokens: { t: { audience: 'a', tokenType: 'JWT-SVID' } } } })],
  ['MCP gateway: the option mcp is', () => Sandbox.create({ mcp: {} })],
])('the SDK is told "%s not supported", and asks only once', async (subject, call) => {
  const before = requests;
  await expect(call()).rejects.toThrow(`${subject} not supported`);
  expect(requests - before).toBe(1);
});
