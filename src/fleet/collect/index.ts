import type { Client } from '@temporalio/client';
import type { MarkResult, SweepResult } from '../../domain/collect.ts';
import { SWEPT_FOLDERS } from '../../store/collect/folders.ts';
import { Marks } from '../../store/collect/marks.ts';
import { removeObjects } from '../../store/collect/remove.ts';
import { inBatches } from '../../store/collect/streams.ts';
import { readList, writeList } from '../../store/collect/unmarked.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import type { Fleet } from '../index.ts';
import { HostHoldings, isOnHost, SilentHost } from './hosts.ts';
import { mark, unmarked } from './mark.ts';

export interface CollectorOptions {
  client: Client;
  store: ObjectStore;
  fleet: Fleet;
}

/** One pass of garbage collection is `mark`, then `sweep`. Either may be cut short or repeated. */
export class Collector {
  readonly #options: CollectorOptions;

  constructor(options: CollectorOptions) {
    this.#options = options;
  }

  /** Writes the list of what nothing refers to. Without the pins of every host that is not lost, it writes none. */
  async mark(graceMs: number, signal: AbortSignal): Promise<MarkResult> {
    const { client, store } = this.#options;
    const startedAt = Date.now();
    const pass = { client, store, signal, graceMs, hosts: await this.#hosts(), marks: new Marks() };
    try {
      return await writeList(store, unmarked(pass, await mark(pass)), { startedAt, graceMs, now: Date.now });
    } catch (error) {
      if (error instanceof SilentHost) return { silentHost: error.host };
      throw error;
    }
  }

  /** Deletes what `list` says is due. */
  async sweep(list: string, graceMs: number, signal: AbortSignal): Promise<SweepResult> {
    const { store } = this.#options;
    const hosts = new Set(await this.#hosts());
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

  async #hosts(): Promise<HostHoldings[]> {
    const { fleet } = this.#options;
    return (await fleet.read()).filter(({ lostAt }) => !lostAt).map((host) => new HostHoldings(fleet.channel, host));
  }
}
