// What the answered calls and the injected faults imply. It never asks the fleet.

/** A call that began this soon after a harmful fault may still feel it. */
const AFTERMATH_MS = 15_000;

export class Violation extends Error {}

export class Model {
  /** By id, also those that have ended. */
  sandboxes = new Map();
  snapshots = [];
  /** Snapshots that are taken again and again. A version is `unsure` if its call got no answer. The latest is first. */
  names = ['best', 'latest'].map((id) => ({ id, versions: [], busy: false }));
  /** The creates and forks that are under way. */
  births = new Set();
  /** How many sandboxes may exist whose ids nobody was told. */
  unclaimed = 0;
  /** How many are under way. */
  builds = 0;
  isExporting = false;
  #harmEnds = 0;
  #deaths = new Map();
  #losses = [];

  /**
   * `state` is `running`, `paused`, `unsure` after a call that got no clear answer, `expiring` or `ended`. `contents`
   * lists the alternatives. It begins as the caller's to use. One with checkpoints has `steps`: the paths whose writes
   * were answered.
   */
  add(sdk, contents, { checkpoints } = {}) {
    const sandbox = { id: sdk.sandboxId, sdk, state: 'running', contents: [contents].flat(), busy: true, seenAt: 0 };
    if (checkpoints) sandbox.steps = [];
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

  /** As `claim`. */
  claimName(random) {
    const name = random.pick(this.names.filter(({ busy }) => !busy));
    if (name) name.busy = true;
    return name;
  }

  /** What a name may stand for, the latest first. With `isSafe`, the last of them cannot have been lost. */
  versionsOf({ versions }) {
    const safe = versions.findIndex((version) => !version.unsure && !this.mayBeLost(version));
    return { possible: safe < 0 ? versions : versions.slice(0, safe + 1), isSafe: safe >= 0 };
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

  /** `ids` are the sandboxes that have run on that host. One whose pause is durable has no machine to lose. */
  powerCut(ids) {
    for (const id of ids) if (!this.sandboxes.get(id)?.isDurable) this.machineKilled(id);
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

  hasLostHostSince(time) {
    return this.#losses.some(({ endedAt }) => endedAt > time);
  }

  /** Whether a snapshot may have been only on a host that was lost. */
  mayBeLost({ begunAt, durableAt = Infinity }) {
    return this.#losses.some((loss) => loss.endedAt > begunAt && durableAt > loss.begunAt);
  }

  /** Whether the faults so far explain this end. An excuse lapses once the sandbox has answered after its fault. */
  explains(sandbox, { endReason, endDetail }) {
    const { id, seenAt, mayBeKilled, mayExpire } = sandbox;
    const isOfHost = ({ host, spared, endedAt }) => endDetail?.includes(host) && !spared.has(id) && endedAt > seenAt;
    const ofItsUser = { killed: mayBeKilled, timeout: mayExpire };
    if (sandbox.steps) return ofItsUser[endReason];
    return {
      ...ofItsUser,
      'machine-failed': this.#deaths.get(id) > seenAt,
      'host-lost': this.#losses.some(isOfHost),
    }[endReason];
  }
}
