import { afterAll, beforeAll, describe } from 'vitest';
import { merging } from './collect/merging.ts';
import { racing } from './collect/racing.ts';
import { evicting, givingBack } from './collect/space.ts';
import { World } from './collect/world.ts';

const world = new World();
beforeAll(() => world.start());
afterAll(() => world.stop());

describe.concurrent('merging and collecting', () => {
  racing(world);
  merging(world);
});
describe('evicting', () => evicting(world));
describe('giving space back', () => givingBack(world));
