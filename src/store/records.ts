import type { z } from 'zod';
import { parseRecord } from '../domain/record.ts';
import type { ObjectStore } from './object-store.ts';

export async function getRecord<T>(store: ObjectStore, key: string, schema: z.ZodType<T>): Promise<T | undefined> {
  const object = await store.get(key);
  return object && parseRecord(schema, object.body.toString(), `The store's ${key}`);
}

/** Applies `change` to the newest version of a record, again if another writer got in between. Undefined writes nothing. */
export async function updateRecord<T>(
  store: ObjectStore,
  key: string,
  schema: z.ZodType<T>,
  change: (current: T | undefined) => T | undefined,
): Promise<T | undefined> {
  for (;;) {
    const object = await store.get(key);
    const next = change(object && parseRecord(schema, object.body.toString(), `The store's ${key}`));
    if (next === undefined || (await store.put(key, JSON.stringify(next), object?.version ?? null))) return next;
  }
}
