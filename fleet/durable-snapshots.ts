import { type Client, WorkflowFailedError, WorkflowNotFoundError } from '@temporalio/client';
import { LRUCache } from 'lru-cache';
import type { DurabilityReport } from '../domain/durability.ts';
import { persistLabels } from '../domain/labels.ts';
import { Manifest, type SnapshotRef } from '../domain/manifest.ts';
import { PERSIST_WORKFLOW, persistWorkflowId, SHARED_QUEUE } from '../domain/names.ts';
import { keys } from '../store/keys.ts';
import type { ObjectStore } from '../store/object-store.ts';
import { getRecord } from '../store/records.ts';
import { within } from '../temporal/deadline.ts';
import { failureOf } from '../temporal/failures.ts';
import { messageOf } from '../util/errors.ts';
import { SingleFlight } from '../util/single-flight.ts';

const MAX_MANIFESTS = 1_000;
const TIMEOUT_MS = 15_000;

/** What any process can learn of a snapshot's way to the store. */
export class DurableSnapshots {
  readonly #store: ObjectStore;
  readonly #client: Client;
  readonly #manifests = new LRUCache<string, Manifest>({ max: MAX_MANIFESTS });
  readonly #reading = new SingleFlight<Manifest | undefined>();

  constructor(store: ObjectStore, client: Client) {
    this.#store = store;
    this.#client = client;
  }

  /** Undefined until the snapshot is durable. */
  async manifestOf(id: string): Promise<Manifest | undefined> {
    const manifest =
      this.#manifests.get(id) ??
      (await this.#reading.run(id, () => getRecord(this.#store, keys.manifest(id), Manifest)));
    if (manifest) this.#manifests.set(id, manifest);
    return manifest;
  }

  /** It asks Temporal first, because the store is likely to be down when the answer matters. */
  async report(id: string): Promise<DurabilityReport> {
    if (this.#manifests.has(id)) return { durability: 'durable' };
    const handle = this.#client.workflow.getHandle(persistWorkflowId(id));
    try {
      return await within(this.#client, TIMEOUT_MS, async () => {
        if ((await handle.describe()).status.name === 'RUNNING') return { durability: 'local' };
        await handle.result();
        return { durability: 'durable' };
      });
    } catch (error) {
      // Its history has expired, or it is just about to start.
      if (error instanceof WorkflowNotFoundError)
        return { durability: (await this.manifestOf(id)) ? 'durable' : 'local' };
      if (!(error instanceof WorkflowFailedError)) throw error;
      return { durability: 'failed', durabilityError: messageOf(failureOf(error)) };
    }
  }

  /** Starts the snapshot's persist, unless it is running. */
  async persist(snapshot: SnapshotRef): Promise<void> {
    await within(this.#client, TIMEOUT_MS, () =>
      this.#client.workflow.start(PERSIST_WORKFLOW, {
        workflowId: persistWorkflowId(snapshot.id),
        workflowIdConflictPolicy: 'USE_EXISTING',
        taskQueue: SHARED_QUEUE,
        args: [snapshot],
        ...persistLabels(snapshot),
      }),
    );
  }
}
