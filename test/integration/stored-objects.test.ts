import { describe, expect, onTestFinished, test } from 'vitest';
import { Database } from '../../db/database.ts';
import { PLATFORM, StoredObjects } from '../../db/stored-objects.ts';
import { withEngines } from '../support/engines.ts';

const GIB = 2 ** 30;
const object = (key, more) => ({ key, bytes: 3 * GIB, templateId: 'first', ...more });

const { ENGINES } = withEngines();

describe.for(Object.keys(ENGINES))('%s', (engine) => {
  async function empty() {
    const database = await Database.open(await ENGINES[engine]());
    onTestFinished(() => database.close());
    return new StoredObjects(database);
  }

  test('a team pays for each object once, unless another has published it first', async () => {
    const objects = await empty();
    await objects.put(PLATFORM, [object('base', { publicSince: 0 })]);
    await objects.put('a', [object('base'), object('published', { publicSince: 1 }), object('private')]);
    await objects.put('a', [object('private', { templateId: 'second' })]);
    await objects.put('b', [object('base'), object('published', { publicSince: 2 }), object('private')]);
    expect(await Promise.all(['a', 'b', 'c'].map((team) => objects.total(team)))).toEqual([6 * GIB, 3 * GIB, 0]);
    const row = (teamId, templateId) => ({ teamId, templateId, bytes: 3 * GIB });
    expect(new Set(await objects.usage())).toEqual(new Set([row('a', 'first'), row('a', 'second'), row('b', 'first')]));
    expect(await objects.usage('b')).toEqual([row('b', 'first')]);
  });

  test('a measurement removes any number of rows, but none that was written after it began', async () => {
    const objects = await empty();
    const keys = Array.from({ length: 1_000 }, (_, at) => `layers/${at}`);
    const begunAt = Date.now();
    await objects.put(
      'a',
      keys.map((key) => object(key)),
    );
    await objects.remove('a', keys, begunAt);
    expect([(await objects.all('a')).size, (await objects.among('a', keys)).size]).toEqual([1_000, 1_000]);
    await objects.remove('a', keys, Date.now() + 1);
    expect(await objects.teamIds()).toEqual([]);
  });
});
