import { isCancellation, patched, upsertMemo, upsertSearchAttributes } from '@temporalio/workflow';
import type { LifecycleEvent } from '../../domain/events.ts';
import type { SandboxEnd, SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';
import { SEARCH_ATTRIBUTES } from '../../domain/search-attributes.ts';
import { after, isIntent, type Transition } from '../../domain/transitions.ts';
import { showDetails } from './details.ts';
import { eventOf, type Occasion } from './events.ts';
import { IndexWriter } from './index-writer.ts';
import type { SandboxInput } from './messages.ts';

/**
 * Holds a sandbox's status, and publishes each change. The memo has them all. The index and the search attributes get
 * the outcomes, since clients see no change before a host has carried it out.
 */
export class StateMachine {
  readonly facts: SandboxFacts;
  status: SandboxStatus;
  /** The latest status that is no intent, or the first. */
  settled: SandboxStatus;
  /** The name of the key whose request is being carried out. */
  key: string | undefined;
  readonly #index: IndexWriter;
  readonly #indexed: boolean;

  constructor({ facts, status, indexed = false, progress }: SandboxInput) {
    this.facts = facts;
    this.status = this.settled = status;
    this.#index = new IndexWriter(facts, progress?.events);
    this.#indexed = indexed;
    showDetails(this);
  }

  /** Whether the index has every change. */
  get published(): boolean {
    return this.#index.idle;
  }

  get unpublishedEvents(): LifecycleEvent[] {
    return this.#index.events;
  }

  /** For a run that begins without a start. */
  republish(): void {
    if (this.#usesIndex()) this.#index.write(this.settled, { certain: false });
  }

  /** A change that needs no host. */
  set(status: SandboxStatus, occasion?: Occasion): void {
    this.#publish(status, { certain: false, occasion });
  }

  /** Tells of an activity's outcome that no change of status shows. Histories of 0.1.0 have no such write. */
  note(occasion: Occasion): void {
    if (patched('events')) this.#publish(this.status, { certain: true, occasion });
  }

  /** The outcome of the intent that the sandbox is in. */
  complete(status: SandboxStatus): void {
    this.#publish(status, { certain: true });
  }

  /** Records the intent in the task that schedules `work`, and then the status that `work` gives, or its failure. */
  async carryOut(
    event: Transition,
    work: (intent: SandboxStatus) => Promise<SandboxStatus>,
    planned: Partial<SandboxStatus> = {},
  ): Promise<void> {
    this.set({ ...after(this.status, event), ...planned });
    try {
      this.complete(await work(this.status));
    } catch (error) {
      // Only the end cancels work, and it is published next.
      if (!isCancellation(error)) this.#revert();
      throw error;
    }
  }

  /** A host that is short of room reads `garbage`, and deletes those snapshots before the collector would. */
  end(end: SandboxEnd, garbage: string[]): void {
    // A kill waits for this. After any other end, a client that finds the sandbox gone must find the reason recorded.
    this.#publish(
      { ...after(this.status, 'end'), end },
      { certain: end.reason === 'killed' },
      garbage.length > 0 ? { garbage } : {},
    );
  }

  /** A history of 0.1.0 has neither intents nor index writes. Its run takes them up at its first new task. */
  #usesIndex(): boolean {
    return this.#indexed || patched('index');
  }

  #revert(): void {
    const status = after(this.status, 'fail');
    if (this.#usesIndex()) this.set(status);
    else this.status = status;
  }

  #publish(next: SandboxStatus, { certain, occasion }: { certain: boolean; occasion?: Occasion }, memo = {}): void {
    const status = { ...next, revision: this.status.revision + 1 };
    this.status = status;
    showDetails(this);
    if (isIntent(status.state)) {
      if (this.#usesIndex()) upsertMemo({ status });
      return;
    }
    upsertMemo({ status, ...memo });
    const changed = (['state', 'host'] as const).filter((name) => status[name] !== this.settled[name]);
    if (changed.length > 0) {
      upsertSearchAttributes(changed.map((name) => ({ key: SEARCH_ATTRIBUTES[name], value: status[name] })));
    }
    const event = eventOf(this.settled, status, this.key, occasion);
    if (event) this.#index.add(event);
    this.settled = status;
    if (this.#usesIndex()) this.#index.write(status, { certain });
  }
}
