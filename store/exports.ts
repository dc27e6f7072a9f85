import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import { expiryOf, Export, type ExportOutcome, MAX_LISTED_EXPORTS, MAX_RUNNING_EXPORTS } from '../domain/exports.ts';
import { FORMAT, Format } from '../domain/record.ts';
import { KeyedMutex } from '../util/keyed-mutex.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, updateRecord } from './records.ts';

/** The oldest first. */
export const TeamExports = z.object({ format: Format, exports: z.array(Export) });

export const unexpired = (exports: Export[] = []): Export[] => exports.filter((each) => Date.now() < expiryOf(each));

const isRunning = ({ state }: Export): boolean => state === 'running';

/** An archive is never shared, since whoever has downloaded it deletes it. */
const isSameWork = (a: Export, b: Export): boolean =>
  a.snapshot.id === b.snapshot.id && a.image === b.image && !a.toArchive && !b.toArchive && a.force === b.force;

function withRoomFor(wanted: Export, exports: Export[]): Export[] {
  const running = exports.filter(isRunning);
  // Each would find the tag free, and the later would replace the earlier.
  const rival = running.find(({ image, toArchive }) => image === wanted.image && !toArchive && !wanted.toArchive);
  if (rival)
    throw new AenvError('conflict', `Export ${rival.id} is pushing to ${rival.image}; wait for it, or cancel it.`);
  if (running.length >= MAX_RUNNING_EXPORTS) {
    throw new AenvError(
      'exhausted',
      `A team may run ${MAX_RUNNING_EXPORTS} exports at once; try again when one has ended.`,
    );
  }
  if (exports.length < MAX_LISTED_EXPORTS) return exports;
  const oldest = exports.find((each) => !isRunning(each) && !each.archive);
  if (oldest) return exports.filter((each) => each !== oldest);
  throw new AenvError(
    'exhausted',
    `A team may keep ${MAX_LISTED_EXPORTS} archives; delete one with \`aenv export rm\`.`,
  );
}

/** A team's exports are one record, so API servers that race cannot pass its limits. */
export class Exports {
  readonly #store: ObjectStore;
  readonly #turns = new KeyedMutex();

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async list(teamId: string): Promise<Export[]> {
    return unexpired((await getRecord(this.#store, keys.exports(teamId), TeamExports))?.exports);
  }

  async find(teamId: string, id: string): Promise<Export | undefined> {
    return (await this.list(teamId)).find((each) => each.id === id);
  }

  /** Returns `wanted`, or a running export that does the same. */
  async add(teamId: string, wanted: Export): Promise<Export> {
    let same: Export | undefined;
    await this.#change(teamId, (exports) => {
      same = exports.find((each) => isRunning(each) && isSameWork(each, wanted));
      return same ? undefined : [...withRoomFor(wanted, exports), wanted];
    });
    return same ?? wanted;
  }

  /** The first outcome stands. */
  end(teamId: string, id: string, outcome: ExportOutcome): Promise<void> {
    const ending = { ...outcome, endedAt: new Date().toISOString(), sealedLogins: undefined };
    return this.#change(teamId, (exports) => {
      const ended = exports.find((each) => each.id === id && isRunning(each));
      return ended && exports.map((each) => (each === ended ? { ...each, ...ending } : each));
    });
  }

  /** For one that has ended. */
  async remove(teamId: string, { id, archive }: Export): Promise<void> {
    await this.#change(teamId, (exports) => exports.filter((each) => each.id !== id));
    if (archive) await this.#store.delete(keys.archive(id, archive.id));
  }

  /** The collector deletes their archives. */
  removeTeam(teamId: string): Promise<void> {
    return this.#store.delete(keys.exports(teamId));
  }

  /** Rewrites a record without what has expired. */
  async prune(teamId: string): Promise<void> {
    await updateRecord(this.#store, keys.exports(teamId), TeamExports, (current) => {
      const exports = unexpired(current?.exports);
      return current && exports.length < current.exports.length ? { ...current, exports } : undefined;
    });
  }

  async #change(teamId: string, change: (exports: Export[]) => Export[] | undefined): Promise<void> {
    await this.#turns.run(teamId, () =>
      updateRecord(this.#store, keys.exports(teamId), TeamExports, (current) => {
        const exports = change(unexpired(current?.exports));
        return exports && { format: FORMAT, exports };
      }),
    );
  }
}
