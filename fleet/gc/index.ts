import type { Client } from '@temporalio/client';
import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import { storedHosts } from '../../store/hosts.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { inBatches } from '../../util/streams.ts';
import type { Channel } from '../channel/index.ts';
import { Doubts } from './doubts.ts';
import { SWEPT_FOLDERS } from './folders.ts';
import { RemoteInventory, isOnHost, SilentHost } from './hosts.ts';
import { mark, unmarked } from './mark.ts';
import { Marks } from './marks.ts';
import type { StorageMeter } from './meter.ts';
import { GcMetrics } from './metrics.ts';
import { removeObjects } from './remove.ts';
import type { MarkResult, SweepResult } from './schemas.ts';
import type { TimelineMarking } from './timelines.ts';
import { readList, writeList } from './unmarked.ts';

export interface GarbageCollectorOptions extends Pick<TimelineMarking, 'indexer' | 'retention'> {
  client: Client;
  store: ObjectStore;
  channel: Channel;
  meter: StorageMeter;
  /** How long a pass waits for a silent host. */
  waitMs: number;
  metrics: Registry;
  logger: Logger;
}

/** One pass of garbage collection is `mark`, then `sweep`. Either may be cut short or repeated. */
export class GarbageCollector {
  readonly #options: GarbageCollectorOptions;
  readonly #metrics: GcMetrics;

  constructor(options: GarbageCollectorOptions) {
    this.#options = options;
    this.#metrics = new GcMetrics(options.metrics);
  }

  /**
   * Writes the list of what nothing refers to, and what each team holds. Without the pins of every host that is not
   * lost, it writes neither.
   */
  async mark(graceMs: number, signal: AbortSignal): Promise<MarkResult> {
    const { client, store, indexer, meter, retention, logger } = this.#options;
    // Garbage is collected while the database is down, too.
    const unmeasured = (err: unknown): undefined => {
      logger.warn({ err }, 'could not measure the stored bytes');
    };
    const times = { startedAt: Date.now(), graceMs, now: Date.now };
    const doubts = new Doubts();
    const { damaged } = doubts;
    try {
      const pass = {
        client,
        store,
        indexer,
        retention,
        signal,
        graceMs,
        doubts,
        hosts: await this.#hosts(signal),
        marks: new Marks(),
        tally: await meter.begin().catch(unmeasured),
      };
      const garbage = unmarked(pass, await mark(pass));
      const written = await writeList(store, garbage, times, (list, message) => damaged.set(list, message));
      if (pass.tally) await meter.record(pass.tally).catch(unmeasured);
      for (const [key, reason] of damaged) {
        logger.error({ key, reason }, 'garbage collection keeps all that a damaged record may refer to');
      }
      this.#metrics.marked(written.unmarked, damaged.size);
      return { ...written, damaged: damaged.size };
    } catch (error) {
      if (!(error instanceof SilentHost)) return this.#fail(error);
      this.#metrics.stopped('silent-host');
      return { silentHost: error.host };
    }
  }

  /** Deletes what `list` says is due. */
  async sweep(list: string, graceMs: number, signal: AbortSignal): Promise<SweepResult> {
    const result = await this.#sweep(list, graceMs, signal).catch((error: unknown) => this.#fail(error));
    this.#metrics.swept(result);
    return result;
  }

  #fail(error: unknown): never {
    this.#metrics.stopped('failed');
    this.#options.logger.warn({ err: error }, 'a pass of garbage collection failed');
    throw error;
  }

  async #sweep(list: string, graceMs: number, signal: AbortSignal): Promise<SweepResult> {
    const { store } = this.#options;
    const hosts = new Set(await this.#hosts(signal));
    const result = { deletedFromStore: 0, deletedFromHosts: 0 };
    async function* dueKeys(): AsyncGenerator<string> {
      for await (const { key, due } of readList(store, list)) if (due) yield key;
    }
    for await (const due of inBatches(dueKeys())) {
      signal.throwIfAborted();
      for (const host of hosts) {
        // One that has fallen silent since it gave its pins is told by a later pass.
        result.deletedFromHosts += await host.discard(due).catch(() => (hosts.delete(host), 0));
      }
      const stored = due.filter((key) => !isOnHost(key));
      result.deletedFromStore += await removeObjects(store, stored, graceMs);
    }
    for (const folder of [...Object.keys(SWEPT_FOLDERS), 'gc/']) await store.tidy?.(folder, graceMs);
    return result;
  }

  /** Not from the database, whose list may be behind: a host that it missed would lose what it has pinned. */
  async #hosts(signal: AbortSignal): Promise<RemoteInventory[]> {
    return (await storedHosts(this.#options.store))
      .filter(({ lostAt }) => !lostAt)
      .map((host) => new RemoteInventory(host, { ...this.#options, signal }));
  }
}
