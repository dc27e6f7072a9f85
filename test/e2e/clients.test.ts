// E2B's own clients and the examples, against one server.
import { afterAll, beforeAll, describe } from 'vitest';
import { cli } from './clients/cli.ts';
import { examples } from './clients/examples.ts';
import { sdks } from './clients/sdks.ts';
import { World } from './clients/world.ts';

const world = new World();
beforeAll(() => world.start());
afterAll(() => world.stop());

const PATIENT = { timeout: 300_000 };
describe('SDKs:', PATIENT, () => sdks(world));
describe("E2B's CLI:", PATIENT, () => cli(world));
describe('examples:', PATIENT, () => examples(world));
