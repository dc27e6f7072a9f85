const BURST_MS = 10_000;
const MEMORY_MS = 600_000;

/** The largest burst of the last ten minutes. */
export class Demand {
  /** By the number of the ten seconds that they fell in. */
  readonly #counts = new Map<number, number>();

  record(now: number): void {
    const period = Math.floor(now / BURST_MS);
    this.#counts.set(period, (this.#counts.get(period) ?? 0) + 1);
  }

  peak(now: number): number {
    let peak = 0;
    for (const [period, count] of this.#counts) {
      if (period * BURST_MS < now - MEMORY_MS) this.#counts.delete(period);
      // A burst may straddle two periods.
      else peak = Math.max(peak, count + (this.#counts.get(period + 1) ?? 0));
    }
    return peak;
  }
}
