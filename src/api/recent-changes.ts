/** Far longer than Temporal's list index lags. */
const KEPT_MS = 60_000;

/** The changes that were answered lately, which Temporal's list index may not show yet. */
export class RecentChanges {
  /** Oldest first. */
  readonly #changes = new Map<string, { revision: number; at: number }>();

  /** An ended sandbox has the revision Infinity. */
  add(id: string, revision: number): void {
    const known = this.#changes.get(id)?.revision ?? 0;
    this.#changes.delete(id);
    this.#changes.set(id, { revision: Math.max(known, revision), at: Date.now() });
    this.#dropOld();
  }

  ids(): string[] {
    this.#dropOld();
    return [...this.#changes.keys()];
  }

  /** Forgets a change that the index has caught up with. */
  indexed(id: string, revision: number): void {
    if ((this.#changes.get(id)?.revision ?? Infinity) <= revision) this.#changes.delete(id);
  }

  #dropOld(): void {
    for (const [id, { at }] of this.#changes) {
      if (at > Date.now() - KEPT_MS) return;
      this.#changes.delete(id);
    }
  }
}
