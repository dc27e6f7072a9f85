// The code interpreter's template, through E2B's SDKs. It takes minutes to assemble and build.
import { rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Sandbox } from '@e2b/code-interpreter';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { startModelApi } from '../support/model-api.ts';
import { startOutside } from '../support/outside.ts';
import { AENV, requireNoRouteOut } from '../support/server.ts';
import { addTeam } from '../support/teams.ts';
import { pythonWithOldSdk } from '../support/toolchain.ts';
import { clientsOf, PYTHON_PROGRAM } from './clients/domain.ts';
import { interpreter, OPTIONS, SLOW } from './clients/interpreter.ts';
import { javascript } from './clients/javascript.ts';
import { World } from './clients/world.ts';

const world = new World();
let outside, model;

/** Its cache can hold nothing, and the suite has no network. */
const offline = (...args) =>
  world.node([AENV, 'interpreter', ...args], { env: { AENV_CACHE_DIR: join(world.home, 'no-cache') }, reject: false });

beforeAll(async () => {
  requireNoRouteOut();
  [outside, model] = await Promise.all([startOutside(), startModelApi()]);
  await world.start({ AENV_DNS_SERVERS: outside.resolver, AENV_EGRESS_CA: model.authority.cert });
  await writeFile(join(world.home, 'no-cache'), '');
  const withoutServer = { AENV_CACHE_DIR: process.env.AENV_CACHE_DIR, E2B_API_URL: undefined, E2B_API_KEY: undefined };
  await world.node([AENV, 'interpreter', '--save', 'image.tar'], { env: withoutServer });
  const { exitCode, stderr } = await offline('--from-file', 'image.tar', '--cpu', '1');
  expect(exitCode, stderr).toBe(0);
  await rm(join(world.home, 'image.tar'));
}, 900_000);
afterAll(() => Promise.all([world.stop(), outside?.stop(), model?.stop()]));

test.for([
  [['--from-file', 'missing.tar'], 'missing.tar is not a file'],
  [['--save', 'missing/image.tar'], 'give --save a file in a folder that exists'],
  [['--save', '.'], 'give --save a file in a folder that exists'],
  [['--save', 'a.tar', '--from-file', 'b.tar'], 'cannot be used with'],
])('the command refuses %j', async ([args, reason]) => {
  expect(await offline(...args)).toMatchObject({ failed: true, stderr: expect.stringContaining(reason) });
});

const PATIENT = { timeout: 300_000 };
describe('Python and Bash:', PATIENT, () => interpreter(world));
describe('JavaScript:', PATIENT, javascript);

test('code in each kernel reaches a name with a header rule', PATIENT, async () => {
  const rules = { 'model.test': [{ transform: { headers: { 'X-Key': 'added' } } }] };
  const sandbox = await Sandbox.create({ ...OPTIONS, network: { rules } });
  const calls = {
    python: 'import requests; print(requests.get("https://model.test").text)',
    javascript: 'console.log(await (await fetch("https://model.test")).text())',
  };
  for (const [language, code] of Object.entries(calls)) {
    const { error, logs } = await sandbox.runCode(code, { ...SLOW, language });
    expect([error, logs.stdout.join('')]).toEqual([undefined, 'a completion\n']);
  }
  expect((await model.requests()).map(({ headers }) => headers['x-key'])).toEqual(['added', 'added']);
  await sandbox.kill();
});

test("another team's stock SDK starts the operator's template", PATIENT, async () => {
  const sandbox = await Sandbox.create({ ...OPTIONS, ...(await addTeam(world.server, 'red')).options });
  expect((await sandbox.runCode('6 * 7', SLOW)).text).toBe('42');
  await sandbox.kill();
});

describe('by E2B_DOMAIN alone:', PATIENT, () => {
  let clients, id;
  beforeAll(async () => {
    const { server } = world;
    await server.stop();
    server.settings.AENV_LOCAL_TLS = 'true';
    await server.start();
    // The old Python client asks the C library for names under .localhost.
    await world.useResolver({ wildcard: true });
    world.env = await world.evaluate(server, ['--domain-only']);
    clients = clientsOf(world);
    id = (await server.api('POST', '/v2/sandboxes', { templateID: 'code-interpreter-v1', timeout: 900 })).body
      .sandboxID;
  }, PATIENT.timeout);

  test.for(['@e2b/code-interpreter', 'code-interpreter-2.0'])('%s runs code', async (client) => {
    expect(await clients.js('run', id, client)).toBe('42');
  });

  test.for(['Sandbox', 'AsyncSandbox'])(
    "Python's %s runs code, in the newest client and an old one",
    async (flavour) => {
      expect(await clients[flavour]('run', id)).toBe('42');
      expect((await world.run(await pythonWithOldSdk(), [PYTHON_PROGRAM, flavour, 'run', id])).stdout).toBe('42');
    },
  );
});
