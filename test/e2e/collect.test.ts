import { afterAll, beforeAll, describe } from 'vitest';
import { merging } from './collect/merging.ts';
import { World } from './collect/world.ts';

const world = new World();
beforeAll(() => world.start());
afterAll(() => world.stop());

describe('merging', () => merging(world));
