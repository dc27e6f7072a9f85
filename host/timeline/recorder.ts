import { appendFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { readdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import { AenvError } from '../../domain/errors.ts';
import { randomId } from '../../domain/ids.ts';
import { isId } from '../../domain/names.ts';
import {
  applyCommit,
  applyEntries,
  type Commit,
  Entry,
  type RecordEvent,
  type SandboxRecord,
} from '../../domain/timeline/record.ts';
import { privateFolder } from '../../store/files.ts';
import type { SandboxRecords } from '../../store/sandbox-records.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';

/** How long an event may wait for others, since each batch costs the store a read and a write. */
export const BATCH_MS = 5_000;
const PARALLEL_WRITES = 16;
/** What one sandbox may have waiting, as in an outage of the store. Beyond it, new steps and samples go unrecorded. */
const MAX_BACKLOG_BYTES = 16 * 2 ** 20;

interface Backlog {
  entries: Entry[];
  bytes: number;
  dueAt: number;
  timer?: NodeJS.Timeout;
  hasWarned?: boolean;
}

/** The line end comes first, so that a line which a full disk has cut short spoils no other. */
const lineOf = (entry: Entry): string => `\n${JSON.stringify(entry)}`;

function entryIn(line: string): Entry[] {
  try {
    return [Entry.parse(JSON.parse(line))];
  } catch {
    return [];
  }
}

/** Adds this host's events to the sandboxes' records, in batches. Until then they are in a file, which outlives a crash. */
export class Recorder {
  readonly #directory: string;
  readonly #records: SandboxRecords;
  readonly #logger: Logger;
  readonly #writer = randomId();
  readonly #backlogs = new Map<string, Backlog>();
  readonly #turns = new KeyedMutex();
  readonly #limit = pLimit(PARALLEL_WRITES);
  #lastNumber = 0;

  private constructor(directory: string, records: SandboxRecords, logger: Logger) {
    this.#directory = directory;
    this.#records = records;
    this.#logger = logger;
  }

  static async open(directory: string, records: SandboxRecords, logger: Logger): Promise<Recorder> {
    const recorder = new Recorder(await privateFolder(directory), records, logger);
    for (const id of await readdir(directory)) {
      const text = isId(id) ? await readFile(join(directory, id), 'utf8') : '';
      const entries = text.split('\n').flatMap(entryIn);
      if (entries.length === 0) await rm(join(directory, id));
      else recorder.#backlogs.set(id, { entries, bytes: text.length, dueAt: Infinity });
      recorder.flushWithin(id, 0);
    }
    return recorder;
  }

  add(id: string, event: RecordEvent, withinMs = BATCH_MS): void {
    const backlog = this.#backlogs.get(id) ?? { entries: [], bytes: 0, dueAt: Infinity };
    const isNew = event.type === 'begin' || event.type === 'sample';
    if (backlog.bytes > (isNew ? 1 : 2) * MAX_BACKLOG_BYTES) return;
    const entry = { writer: this.#writer, number: ++this.#lastNumber, event };
    const line = lineOf(entry);
    backlog.entries.push(entry);
    backlog.bytes += line.length;
    this.#backlogs.set(id, backlog);
    this.#onDisk(id, (path) => appendFileSync(path, line));
    this.flushWithin(id, withinMs);
  }

  /** What the store may not have yet. Read it before the stored record, or an entry could be in neither. */
  pending(id: string): Entry[] {
    return [...(this.#backlogs.get(id)?.entries ?? [])];
  }

  async read(id: string): Promise<SandboxRecord> {
    const entries = this.pending(id);
    return applyEntries(await this.#records.get(id), entries);
  }

  flushWithin(id: string, milliseconds: number): void {
    const backlog = this.#backlogs.get(id);
    if (!backlog || backlog.dueAt <= Date.now() + milliseconds) return;
    const flush = async (): Promise<void> => {
      backlog.dueAt = Infinity;
      await this.flush(id).catch((err: unknown) => {
        this.#logger[backlog.hasWarned ? 'debug' : 'warn']({ err, sandbox: id }, "a sandbox's record is behind");
        backlog.hasWarned = true;
        this.flushWithin(id, BATCH_MS);
      });
    };
    clearTimeout(backlog.timer);
    backlog.dueAt = Date.now() + milliseconds;
    backlog.timer = setTimeout(() => void this.#limit(flush), milliseconds).unref();
  }

  flush(id: string): Promise<void> {
    return this.#turns.run(id, async () => (this.#backlogs.has(id) ? this.#write(id) : undefined));
  }

  async flushAll(): Promise<void> {
    await Promise.allSettled([...this.#backlogs.keys()].map((id) => this.#limit(() => this.flush(id))));
  }

  /** Makes a checkpoint the sandbox's newest, once it is `stored`. The record is read meanwhile. */
  commit(id: string, commit: Commit, stored: Promise<void>): Promise<void> {
    const conclude = (record: SandboxRecord): void => {
      if (!applyCommit(record, commit)) throw new AenvError('conflict', 'The sandbox has gone on elsewhere.');
    };
    return this.#turns.run(id, () => this.#write(id, stored, conclude));
  }

  async #write(id: string, ready?: Promise<void>, conclude?: (record: SandboxRecord) => void): Promise<void> {
    let written: Entry[] = [];
    await this.#records.update(id, async (record) => {
      await ready;
      applyEntries(record, (written = this.pending(id)));
      conclude?.(record);
    });
    const backlog = this.#backlogs.get(id);
    if (!backlog) return;
    backlog.entries = backlog.entries.slice(written.length);
    if (backlog.entries.length === 0) {
      clearTimeout(backlog.timer);
      this.#backlogs.delete(id);
      return this.#onDisk(id, (path) => rmSync(path, { force: true }));
    }
    const text = backlog.entries.map(lineOf).join('');
    backlog.bytes = text.length;
    this.#onDisk(id, (path) => {
      writeFileSync(`${path}.draft`, text);
      renameSync(`${path}.draft`, path);
    });
  }

  /** Nothing is synced, so none of it waits. On a full disk the entries are only in memory. */
  #onDisk(id: string, change: (path: string) => void): void {
    try {
      change(join(this.#directory, id));
    } catch (err) {
      this.#logger.debug({ err, sandbox: id }, 'could not keep a backlog on disk');
    }
  }
}
