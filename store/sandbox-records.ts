import { z } from 'zod';
import { FORMAT, Format } from '../domain/record.ts';
import { emptyRecord, SandboxRecord } from '../domain/timeline/record.ts';
import { Step } from '../domain/timeline/steps.ts';
import { inParallel } from '../util/streams.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, putRecord, updateRecord } from './records.ts';

/** Once its ended steps have this much, they leave the record, which is written whole each time. */
const PAGE_BYTES = 24 * 1024;

const Page = z.object({ format: Format, steps: z.array(Step) });

const recordKey = (id: string): string => `${keys.records(id)}record.json`;
const pagesFolder = (id: string): string => `${keys.records(id)}steps/`;
const padded = (number: number): string => String(number).padStart(10, '0');

/** The sandboxes' records in the store. Each is one object that changes by conditional writes, and pages of old steps. */
export class SandboxRecords {
  readonly #store: ObjectStore;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async get(id: string): Promise<SandboxRecord> {
    return (await getRecord(this.#store, recordKey(id), SandboxRecord)) ?? emptyRecord();
  }

  /** `change` works on the record in place, and is called again if another writer got in between. */
  async update(id: string, change: (record: SandboxRecord) => unknown): Promise<void> {
    await updateRecord(this.#store, recordKey(id), SandboxRecord, async (record = emptyRecord()) => {
      await this.#turnPage(id, record);
      await change(record);
      return record;
    });
  }

  /** The steps with the numbers from `first` to `last`. Read `record` before the call. */
  async steps(id: string, record: SandboxRecord, first: number, last: number): Promise<Step[]> {
    const isWanted = ({ number }: Step): boolean => number >= first && number <= last;
    const found = new Map(record.steps.filter(isWanted).map((step) => [step.number, step]));
    if (found.size <= Math.min(last, record.stepCount) - first) {
      const [folder, pages] = [pagesFolder(id), [] as string[]];
      for await (const key of this.#store.list(folder, folder + padded(first))) {
        if (Number(key.slice(folder.length).split('-')[1]) <= last) pages.push(key);
      }
      for (const page of await inParallel(pages, (key) => getRecord(this.#store, key, Page))) {
        for (const step of page?.steps.filter(isWanted) ?? []) found.set(step.number, step);
      }
    }
    return [...found.values()].sort((a, b) => a.number - b.number);
  }

  /** A page has only what the stored record had, so one that a crash or a stale writer leaves is a harmless copy. */
  async #turnPage(id: string, record: SandboxRecord): Promise<void> {
    const steps = record.steps.filter(({ endedAt }) => endedAt !== undefined);
    if (JSON.stringify(steps).length < PAGE_BYTES) return;
    const name = `${padded(steps.at(-1)?.number ?? 0)}-${steps[0]?.number}-${steps.length}.json`;
    await putRecord(this.#store, pagesFolder(id) + name, { format: FORMAT, steps });
    record.steps = record.steps.filter(({ endedAt }) => endedAt === undefined);
  }
}
