// The control plane with nothing behind it: its document, and what it refuses before it needs a service.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { createRequire } from 'node:module';
import { Validator } from '@seriousme/openapi-schema-validator';
import { Sandbox, Secret, Volume } from 'e2b';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { createApp } from '../../src/api/app.ts';
import { Keyring } from '../../src/api/keyring.ts';

const KEY = 'e2b_0123abcd';
const app = createApp({
  logger: pino({ level: 'error' }),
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
  expect(names().sort(), 'declare routes with `route`, in src/api/routes/index.ts').toEqual(served(app.router).sort());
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

test('each route needs the key, unless the document says that it does not', async () => {
  const open = operations().filter(({ security }) => security?.length === 0);
  expect(open.map(({ name }) => name).sort()).toEqual(['GET /health', 'GET /openapi.json', 'PUT /uploads/x']);
  for (const { name } of operations().filter(({ security }) => !security)) {
    expect([name, await statusOf(name)]).toEqual([name, 401]);
  }
});

test("each route in the SDK's own description of E2B is in the document, or says that it is not supported", async () => {
  const types = readFileSync(
    createRequire(import.meta.url)
      .resolve('e2b')
      .replace(/\.js$/, '.d.ts'),
    'utf8',
  );
  const [controlPlane] = /^interface paths\S* \{$.*?^\}/ms.exec(types);
  const published = [...controlPlane.matchAll(/^ {2}"(\/\S+)": \{$(.*?)^ {2}\}/gms)].flatMap(([, path, item]) =>
    [...item.matchAll(/^ {4}(get|put|post|patch|delete): \{/gm)].map(([, method]) => nameOf(method, path)),
  );
  expect(published).toContain('POST /v2/sandboxes');
  for (const name of published.filter((each) => !names().includes(each))) {
    expect([name, await statusOf(name)]).toEqual([expect.stringMatching(/ \/(volumes|secrets)/), 501]);
  }
  // A volume's content comes with a token of its own, and not as JSON.
  expect(await statusOf('PUT /volumecontent/v/file', { body: 'bytes' })).toBe(501);
});

const rules = { 'a.test': [{ transform: { headers: { a: 'b' } } }] };
test.each([
  ['Volumes are', () => Volume.create('v')],
  ['Volumes are', () => Volume.destroy('v')],
  ['Secrets are', () => Secret.create('s', 'value')],
  ['Secrets are', () => Secret.exists('s')],
  ['Mounting a volume is', () => Sandbox.create({ volumeMounts: { '/v': 'v' } })],
  ['Workload identity is', () => Sandbox.create({ iam: { tokens: { t: { audience: 'a', tokenType: 'JWT-SVID' } } } })],
  ['network.rules is', () => Sandbox.create({ network: { rules } })],
  ['network.rules is', () => Sandbox.updateNetwork('a'.repeat(20), { rules })],
  ['network.egressProxy is', () => Sandbox.create({ network: { egressProxy: { address: 'proxy.invalid:1080' } } })],
  ['MCP gateway: the option mcp is', () => Sandbox.create({ mcp: {} })],
])('the SDK is told "%s not supported", and asks only once', async (subject, call) => {
  const before = requests;
  await expect(call()).rejects.toThrow(`${subject} not supported`);
  expect(requests - before).toBe(1);
});
