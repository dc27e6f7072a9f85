import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { type Metric, SAMPLE_SECONDS } from '../domain/telemetry.ts';
import type { RunningSandbox } from '../host/sandboxes/running.ts';
import type { Supervisor } from '../host/sandboxes/supervisor.ts';
import { usageOf } from '../host/sandboxes/usage.ts';
import type { Recorder } from '../host/timeline/recorder.ts';
import { repeat } from '../util/timers.ts';

const CHECK_MS = 1_000;
const SAMPLE_MS = SAMPLE_SECONDS * 1000;
/** A guest that has used less than this share of a core since it was last looked at is not woken for a sample. */
const BUSY_SHARE = 0.05;
/** A share of the CPUs needs two readings. */
const FIRST_SPAN_MS = 200;
/** An RPC does not wait longer for a guest, which may be stopped for a snapshot. */
const TIMEOUT_MS = 3_000;
const GUEST_TIMEOUT_MS = 30_000;
/** Each costs two reads of /proc on the event loop. On a host with more, sandboxes take turns. */
const LOOKS_PER_CHECK = 250;
/** Samples alone are not worth a write to the store every few seconds. */
const STORED_WITHIN_MS = 60_000;

interface Watch {
  checkedAt: number;
  cpuMs: number;
  sampledAt?: number;
  sampling?: Promise<void>;
  latest?: Metric;
}

/** Records what each guest uses in its sandbox's record. No sample counts as traffic. */
export class Sampler {
  readonly #supervisor: Supervisor;
  readonly #recorder: Pick<Recorder, 'add'>;
  readonly #logger: Logger;
  readonly #watches = new WeakMap<RunningSandbox, Watch>();

  constructor(supervisor: Supervisor, recorder: Pick<Recorder, 'add'>, logger: Logger) {
    this.#recorder = recorder;
    this.#supervisor = supervisor;
    this.#logger = logger;
  }

  watch(signal: AbortSignal): Promise<void> {
    return repeat(CHECK_MS, signal, () => {
      const checkedAt = (sandbox: RunningSandbox): number => this.#watches.get(sandbox)?.checkedAt ?? 0;
      const due = this.#sandboxes().sort((a, b) => checkedAt(a) - checkedAt(b));
      for (const sandbox of due.slice(0, LOOKS_PER_CHECK)) if (this.#hasWorked(sandbox)) void this.#sample(sandbox);
    });
  }

  /** Samples a sandbox that runs here, unless its latest sample is new enough, and gives that. */
  async refresh(id: string): Promise<Metric | undefined> {
    const sandbox = this.#supervisor.find(id);
    if (!sandbox || sandbox.isBuild) return undefined;
    await Promise.race([this.#sample(sandbox), sleep(TIMEOUT_MS, undefined, { ref: false })]);
    return this.#watchOf(sandbox).latest;
  }

  #sandboxes(): RunningSandbox[] {
    return this.#supervisor.running().filter(({ isBuild }) => !isBuild);
  }

  #watchOf(sandbox: RunningSandbox): Watch {
    const watch = this.#watches.get(sandbox) ?? { checkedAt: Date.now(), cpuMs: usageOf(sandbox.vmmPid)?.cpuMs ?? 0 };
    this.#watches.set(sandbox, watch);
    return watch;
  }

  /** True at most once in each interval. */
  #hasWorked(sandbox: RunningSandbox): boolean {
    const watch = this.#watchOf(sandbox);
    const { checkedAt, cpuMs } = watch;
    const now = Date.now();
    if (now < checkedAt + SAMPLE_MS) return false;
    Object.assign(watch, { checkedAt: now, cpuMs: usageOf(sandbox.vmmPid)?.cpuMs ?? cpuMs });
    return sandbox.traffic.usedSince(checkedAt) || watch.cpuMs - cpuMs > BUSY_SHARE * (now - checkedAt);
  }

  async #sample(sandbox: RunningSandbox): Promise<void> {
    const watch = this.#watchOf(sandbox);
    // Checks come a little early or late, and none that is due may find the last sample too new.
    if (Date.now() < (watch.sampledAt ?? 0) + SAMPLE_MS - CHECK_MS / 2) return watch.sampling;
    const isFirst = watch.sampledAt === undefined;
    watch.sampledAt = Date.now();
    return (watch.sampling ??= this.#read(sandbox, watch, isFirst).finally(() => (watch.sampling = undefined)));
  }

  async #read({ id, agent }: RunningSandbox, watch: Watch, isFirst: boolean): Promise<void> {
    const signal = AbortSignal.timeout(GUEST_TIMEOUT_MS);
    try {
      if (isFirst) await agent.metrics(signal).then(() => sleep(FIRST_SPAN_MS));
      const { cpuCount, cpuUsedPct, memUsed, memTotal, memCache, diskUsed, diskTotal } = await agent.metrics(signal);
      // Clients ask in whole seconds, and tell samples apart by them.
      const timestampUnix = Math.floor(Date.now() / 1000);
      const timestamp = new Date(timestampUnix * 1000).toISOString();
      watch.latest = {
        timestamp,
        timestampUnix,
        cpuCount,
        cpuUsedPct,
        memUsed,
        memTotal,
        memCache,
        diskUsed,
        diskTotal,
      };
      this.#recorder.add(id, { type: 'sample', metric: watch.latest }, STORED_WITHIN_MS);
    } catch (error) {
      this.#logger.debug({ err: error, sandbox: id }, 'could not sample a guest');
    }
  }
}
