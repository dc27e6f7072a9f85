import { z } from 'zod';
import { FORMAT, Format } from '../domain/record.ts';
import { emptyRecord, SandboxRecord } from '../domain/timeline/record.ts';
import { hasFailed, Step } from '../domain/timeline/steps.ts';
import { inParallel } from '../util/streams.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, putRecord, updateRecord } from './records.ts';

/** Once its ended steps have this much, they leave the record, which is written whole each time. */
const PAGE_BYTES = 24 * 1024;

/** Ends the name of a page in which no step failed, so that a search for failures need not read it. */
const PASSED = '-passed.json';
const PAGES_AT_ONCE = 8;

const Page = z.object({ format: Format, steps: z.array(Step) });

const recordKey = (id: string): string => `${keys.records(id)}record.json`;
const pagesFolder = (id: string): string => `${keys.records(id)}steps/`;
const padded = (number: number): string => String(number).padStart(10, '0');

/** A page, with its lowest and highest step. A step that ends late is in a later page, so pages can overlap. */
interface PageName {
  key: string;
  first: number;
  last: number;
}

/** `count` steps, from the number `from` upwards (1) or downwards (-1). */
export interface StepSearch {
  from: number;
  way: 1 | -1;
  count: number;
}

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
      const paged = await this.#read(await this.#pages(id, first, last));
      for (const step of paged.filter(isWanted)) found.set(step.number, step);
    }
    return [...found.values()].sort((a, b) => a.number - b.number);
  }

  /** The nearest steps that failed, in the order of the search. Read `record` before the call. */
  async failures(id: string, record: SandboxRecord, { from, way, count }: StepSearch): Promise<Step[]> {
    const distance = (number: number): number => way * (number - from);
    const nearest = ({ first, last }: PageName): number => Math.min(distance(first), distance(last));
    const named = await (way > 0 ? this.#pages(id, from, Infinity) : this.#pages(id, 1, from));
    const pages = named.filter(({ key }) => !key.endsWith(PASSED)).sort((a, b) => nearest(a) - nearest(b));
    const found = new Map<number, Step>();
    for (let { steps } = record; ; steps = await this.#read(pages.splice(0, PAGES_AT_ONCE))) {
      for (const step of steps) if (distance(step.number) >= 0 && hasFailed(step)) found.set(step.number, step);
      const best = [...found.values()].sort((a, b) => way * (a.number - b.number)).slice(0, count);
      const [next, furthest] = [pages[0], best[count - 1]];
      if (!next || (furthest && distance(furthest.number) < nearest(next))) return best;
    }
  }

  /** Those that can have a step from `first` to `last`. */
  async #pages(id: string, first: number, last: number): Promise<PageName[]> {
    const [folder, pages] = [pagesFolder(id), [] as PageName[]];
    for await (const key of this.#store.list(folder, folder + padded(first))) {
      const [highest = 0, lowest = 0] = key.slice(folder.length).split('-').map(Number);
      if (lowest <= last) pages.push({ key, first: lowest, last: highest });
    }
    return pages;
  }

  async #read(names: PageName[]): Promise<Step[]> {
    const pages = await inParallel(names, ({ key }) => getRecord(this.#store, key, Page));
    return pages.flatMap((page) => page?.steps ?? []);
  }

  /** A page has only what the stored record had, so one that a crash or a stale writer leaves is a harmless copy. */
  async #turnPage(id: string, record: SandboxRecord): Promise<void> {
    const steps = record.steps.filter(({ endedAt }) => endedAt !== undefined);
    if (JSON.stringify(steps).length < PAGE_BYTES) return;
    const name = `${padded(steps.at(-1)?.number ?? 0)}-${steps[0]?.number}-${steps.length}`;
    await putRecord(this.#store, pagesFolder(id) + name + (steps.some(hasFailed) ? '.json' : PASSED), {
      format: FORMAT,
      steps,
    });
    record.steps = record.steps.filter(({ endedAt }) => endedAt === undefined);
  }
}
