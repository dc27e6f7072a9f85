import { appendFileSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { applyEntries, emptyRecord } from '../../domain/timeline/record.ts';
import { Recorder } from '../../host/timeline/recorder.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { SandboxRecords } from '../../store/sandbox-records.ts';
import { Random } from '../chaos/random.ts';
import { times } from '../support/size.ts';

const ID = 'a'.repeat(20);
const NEVER = 3_600_000;

let folder, store, records;
beforeEach(() => {
  folder = mkdtempSync(join(tmpdir(), 'aenv-records-'));
  store = new DirectoryStore(mkdtempSync(join(folder, 'store')));
  records = new SandboxRecords(store);
});
afterEach(() => rmSync(folder, { recursive: true }));

const openRecorder = () => Recorder.open(join(folder, 'backlog'), records, pino({ level: 'silent' }));
const begin = (key, epoch = 1) => ({ type: 'begin', key, epoch, at: 1, start: { kind: 'command', command: key } });
const end = (key, outcome = { exitCode: 0 }) => ({ type: 'end', key, at: 2, outcome });
const stepsIn = async (first, last) => records.steps(ID, await records.get(ID), first, last);

test('a long life keeps its first sample and all its latest, in bounded room', () => {
  const entries = times(5000, (number) => ({ writer: 'w', number, event: { type: 'sample', metric: number } }));
  const kept = applyEntries(emptyRecord(), entries).metrics;
  expect(kept.length).toBeLessThanOrEqual(360);
  expect(kept[0]).toBe(0);
  expect(kept.slice(-180)).toEqual(Array.from({ length: 180 }, (_, index) => 4820 + index));
});

test.for([1, 2, 3])('seed %i: each step is stored once, in order, through crashes and lost answers', async (seed) => {
  const random = new Random(seed);
  const put = store.put.bind(store);
  let isFlaky = true;
  vi.spyOn(store, 'put').mockImplementation(async (...call) => {
    const fault = isFlaky ? random.between(0, 7) : -1;
    if (fault === 0) throw new Error('refused');
    const isWritten = await put(...call);
    if (fault === 1) throw new Error('the answer was lost');
    return isWritten;
  });
  let recorder = await openRecorder();
  const open = [];
  for (let number = 1; number <= 150; number++) {
    recorder.add(ID, begin(`step ${number}`), NEVER);
    open.push(number);
    // Some stay open while pages of later steps are turned.
    for (const ended of random.between(0, 9) > 0 ? open.splice(random.between(0, open.length - 1), 1) : []) {
      recorder.add(ID, end(`step ${ended}`, { exitCode: ended, stdout: 'x'.repeat(2000) }), NEVER);
    }
    if (random.between(0, 5) === 0) await recorder.flush(ID).catch(() => undefined);
    if (random.between(0, 30) === 0) {
      appendFileSync(join(folder, 'backlog', ID), '\n{"writer":"torn');
      recorder.add = recorder.flush = async () => undefined;
      recorder = await openRecorder();
    }
  }
  isFlaky = false;
  await recorder.flush(ID);

  const all = await stepsIn(1, 1000);
  expect(all.map(({ number, command, exitCode }) => [number, command, exitCode])).toEqual(
    times(150, (at) => [at + 1, `step ${at + 1}`, open.includes(at + 1) ? undefined : at + 1]),
  );
  expect(await stepsIn(40, 45)).toEqual(all.slice(39, 45));
  expect((await records.get(ID)).steps.length).toBeLessThan(60);
  expect(readdirSync(join(folder, 'backlog'))).toEqual([]);
});

test('a machine that has been fenced adds no checkpoint, and its late steps count as interrupted', async () => {
  const recorder = await openRecorder();
  recorder.add(ID, begin('answered'), NEVER);
  await recorder.commit(ID, { snapshotId: 'first', epoch: 1, ends: [end('answered')] }, Promise.resolve());
  await records.update(ID, (record) => (record.epoch = 2));

  recorder.add(ID, begin('late'), NEVER);
  const late = recorder.commit(ID, { snapshotId: 'stale', epoch: 1, ends: [end('late')] }, Promise.resolve());
  await expect(late).rejects.toThrow('gone on elsewhere');
  await recorder.flush(ID);
  expect((await records.get(ID)).newest).toEqual({ snapshotId: 'first', epoch: 1, step: 1 });
  expect(await stepsIn(1, 2)).toMatchObject([{ checkpoint: 'first', exitCode: 0 }, { cause: 'interrupted' }]);
});

test('a checkpoint whose layers do not arrive never enters the record', async () => {
  const recorder = await openRecorder();
  const stored = Promise.withResolvers();
  const committed = recorder.commit(ID, { snapshotId: 'torn', epoch: 1, ends: [] }, stored.promise);
  stored.promise.catch(() => undefined);
  stored.reject(new Error('no room'));
  await expect(committed).rejects.toThrow('no room');
  expect((await records.get(ID)).newest).toBeUndefined();
});

test.for([1, 2])(
  'seed %i: a search for failures gives what a scan does, and reads no page without one',
  async (seed) => {
    const random = new Random(seed);
    const open = [];
    let number = 0;
    for (let step = 1; step <= 400; step += 10) {
      const events = times(10, (at) => step + at).flatMap((key) => {
        open.push(key);
        const ended = random.between(0, 19) > 0 ? open.splice(random.between(0, open.length - 1), 1) : [];
        const outcome = { exitCode: key > 100 && random.between(0, 9) === 0 ? 1 : 0, stdout: 'x'.repeat(2000) };
        return [begin(String(key)), ...ended.map((each) => end(String(each), outcome))];
      });
      const entries = events.map((event) => ({ writer: 'w', number: ++number, event }));
      await records.update(ID, (record) => applyEntries(record, entries));
    }
    const [record, failed] = [await records.get(ID), (await stepsIn(1, 400)).filter(({ exitCode }) => exitCode)];
    expect(failed.length).toBeGreaterThan(15);

    const read = vi.spyOn(store, 'get');
    for (let round = 0; round < 15; round++) {
      const search = { from: random.between(1, 400), way: random.pick([1, -1]), count: random.pick([1, 3, 100]) };
      const ordered = search.way > 0 ? failed : failed.toReversed();
      const expected = ordered.filter(({ number }) => search.way * (number - search.from) >= 0).slice(0, search.count);
      expect(await records.failures(ID, record, search), JSON.stringify(search)).toEqual(expected);
    }
    const keys = new Set(read.mock.calls.map(([key]) => key));
    expect(keys.size).toBeGreaterThan(8);
    for (const key of keys) expect(String((await store.get(key)).body)).toMatch(/"exitCode": ?1/);
  },
);
