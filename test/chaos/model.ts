// What the answered calls and the injected faults imply. It never asks the fleet.

/** A call that began this soon after a harmful fault may still feel it. */
const AFTERMATH_MS = 15_000;

export class Violation extends Error {}

export class Model {
  /** By id, also those that have ended. */
  sandboxes = new Map();
  snapshots = [];
  /** The creates and forks that are under way. */
  births = new Set();
  /** How many sandboxes may exist whose ids nobody was told. */
  unclaimed = 0;
  /** How many are under way. */
  builds = 0;
  #harmEnds = 0;
  #deaths = new Map();
  #losses = [];

  /**
   * `state` is `running`, `paused`, `unsure` after a call that got no clear answer, `expiring` or `ended`. `contents`
   * lists the alternatives. It begins as the caller's to use.
   */
  add(sdk, contents) {
    const sandbox = { id: sdk.sandboxId, sdk, state: 'running', contents: [contents], busy: true, seenAt: 0 };
    this.sandboxes.set(sandbox.id, sandbox);
    return sandbox;
  }

  living() {
    return [...this.sandboxes.values()].filter(({ state }) => state !== 'ended' && state !== 'expiring');
  }

  /** One that nobody else is using. The caller clears `busy`. */
  claim(random, states) {
    const sandbox = random.pick(this.living().filter(({ busy, state }) => !busy && states.includes(state)));
    if (sandbox) sandbox.busy = true;
    return sandbox;
  }

  /** For a fault that may make a call fail for good, and not just for now. */
  async harming(work) {
    this.#harmEnds = Infinity;
    try {
      return await work();
    } finally {
      this.#harmEnds = Date.now() + AFTERMATH_MS;
    }
  }

  harmedSince(time) {
    return time <= this.#harmEnds;
  }

  machineKilled(id) {
    this.#deaths.set(id, Date.now());
  }

  /** Whatever is known to be durable now must outlive that host. */
  async losing(host, work) {
    const durable = this.living().filter(({ isDurable }) => isDurable);
    const loss = { host, spared: new Set(durable.map(({ id }) => id)), begunAt: Date.now(), endedAt: Infinity };
    this.#losses.push(loss);
    try {
      await this.harming(work);
    } finally {
      loss.endedAt = Date.now();
    }
  }

  /** Whether a snapshot may have been only on a host that was lost. */
  mayBeLost({ begunAt, durableAt = Infinity }) {
    return this.#losses.some((loss) => loss.endedAt > begunAt && durableAt > loss.begunAt);
  }

  /** Whether the faults so far explain this end. An excuse lapses once the sandbox has answered after its fault. */
  explains(sandbox, { endReason, endDetail }) {
    const { id, seenAt, mayBeKilled, mayExpire } = sandbox;
    const isOfHost = ({ host, spared, endedAt }) => endDetail?.includes(host) && !spared.has(id) && endedAt > seenAt;
    return {
      killed: mayBeKilled,
      timeout: mayExpire,
      'machine-failed': this.#deaths.get(id) > seenAt,
      'host-lost': this.#losses.some(isOfHost),
    }[endReason];
  }
}
