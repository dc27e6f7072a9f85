/** A template that has had no create for so long gets no pool. */
const MEMORY_MS = 300_000;
/** About as long as refilling takes to catch up, so a pool must cover the creates of such a span. */
const BURST_MS = 2_000;
const MAX_REMEMBERED = 256;
const MAX_PER_SNAPSHOT = 32;

/** How many warm machines each snapshot deserves, from its recent creates. */
export class Demand {
  /** The times of each snapshot's creates. The snapshot that was asked for last comes last. */
  readonly #creates = new Map<string, number[]>();

  note(snapshotId: string, now = Date.now()): void {
    const times = [...(this.#creates.get(snapshotId) ?? []), now].slice(-MAX_REMEMBERED);
    this.#creates.delete(snapshotId);
    this.#creates.set(snapshotId, times);
  }

  forget(snapshotId: string): void {
    this.#creates.delete(snapshotId);
  }

  /** Shares `budget` machines out, one at a time, the latest in demand first. One create alone is no demand. */
  targets(budget: number, now = Date.now()): Map<string, number> {
    const wanted = new Map<string, number>();
    for (const [snapshotId, all] of [...this.#creates].reverse()) {
      const times = all.filter((time) => time > now - MEMORY_MS);
      if (times.length === 0) this.forget(snapshotId);
      if (times.length < 2) continue;
      let [peak, first] = [1, 0];
      for (const [last, time] of times.entries()) {
        while ((times[first] ?? time) <= time - BURST_MS) first++;
        peak = Math.max(peak, last - first + 1);
      }
      wanted.set(snapshotId, Math.min(peak, MAX_PER_SNAPSHOT));
    }
    const targets = new Map<string, number>();
    for (let round = 1, left = budget; round <= MAX_PER_SNAPSHOT; round++) {
      for (const [snapshotId, count] of wanted) if (count >= round && left-- > 0) targets.set(snapshotId, round);
    }
    return targets;
  }
}
