// The code interpreter's template, through E2B's SDKs. It takes minutes to assemble and build.
import { rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { AENV } from '../support/server.ts';
import { interpreter } from './clients/interpreter.ts';
import { javascript } from './clients/javascript.ts';
import { World } from './clients/world.ts';

const world = new World();

/** Its cache can hold nothing, and the suite has no network. */
const offline = (...args) =>
  world.node([AENV, 'interpreter', ...args], { env: { AENV_CACHE_DIR: join(world.home, 'no-cache') }, reject: false });

beforeAll(async () => {
  await world.start();
  await writeFile(join(world.home, 'no-cache'), '');
  const withoutServer = { AENV_CACHE_DIR: process.env.AENV_CACHE_DIR, E2B_API_URL: undefined, E2B_API_KEY: undefined };
  await world.node([AENV, 'interpreter', '--save', 'image.tar'], { env: withoutServer });
  const { exitCode, stderr } = await offline('--from-file', 'image.tar', '--cpu', '1');
  expect(exitCode, stderr).toBe(0);
  await rm(join(world.home, 'image.tar'));
}, 900_000);
afterAll(() => world.stop());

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
