import { CancellationScope, proxyActivities, proxyLocalActivities } from '@temporalio/workflow';
import type { IndexActivities } from '../../activities/sandbox-index.ts';
import type { LifecycleEvent } from '../../domain/events.ts';
import type { SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';

const summary = 'Write the index';

/** While the database is down, events wait in the workflow, and must fit into one of Temporal's payloads. */
const MAX_WAITING = { events: 1_000, updates: 20 };

const local = proxyLocalActivities<IndexActivities>({
  summary,
  // The workflow's task stays open meanwhile, and so holds up every other request to the sandbox.
  startToCloseTimeout: '2s',
  retry: { maximumAttempts: 1 },
});

const untilDone = proxyActivities<IndexActivities>({
  summary,
  startToCloseTimeout: '15s',
  retry: { initialInterval: '200ms', maximumInterval: '3s' },
});

/** Writes a sandbox's latest status to the index, beside its other work, and retries until that succeeds. */
export class IndexWriter {
  idle = true;
  /** The events that no write has confirmed. */
  events: LifecycleEvent[];
  readonly #facts: SandboxFacts;
  #next: { status: SandboxStatus; certain: boolean } | undefined;

  constructor(facts: SandboxFacts, events: LifecycleEvent[] = []) {
    this.#facts = facts;
    this.events = events;
  }

  /** It goes with the next write. */
  add(event: LifecycleEvent): void {
    const all = [...this.events, event];
    const dropped = all.filter(({ type }) => type === 'updated').slice(0, -MAX_WAITING.updates);
    this.events = all.filter((each) => !dropped.includes(each)).slice(-MAX_WAITING.events);
  }

  /**
   * A local activity is cheaper, but runs before Temporal has recorded the task. So it serves only for a change that is
   * `certain`: one that follows from recorded events alone, and that a repeat of the task would make again.
   */
  write(status: SandboxStatus, { certain }: { certain: boolean }): void {
    this.#next = { status, certain };
    if (!this.idle) return;
    this.idle = false;
    void CancellationScope.nonCancellable(() => this.#drain());
  }

  async #drain(): Promise<void> {
    const facts = this.#facts;
    while (this.#next) {
      const { status, certain } = this.#next;
      this.#next = undefined;
      const { events } = this;
      // Its input goes into the history, so it leaves out the facts, whose metadata can be large.
      const change = { id: facts.id, startedAt: facts.startedAt, status, events };
      const retried = (): Promise<void> => untilDone.indexStatus(change);
      await (certain ? local.indexSandbox({ facts, status, events }).catch(retried) : retried());
      this.events = this.events.filter((event) => !events.includes(event));
    }
    this.idle = true;
  }
}
