import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { restores } from '../domain/compatibility.ts';
import { AenvError } from '../domain/errors.ts';
import { type HostRecord, isLargeEnough, type Offer, type OfferRequest } from '../domain/hosts/host.ts';
import { lackOf, type Need, type NoHost, noRoomMessage, type Placed } from '../domain/hosts/placement.ts';
import { derivedId } from '../domain/ids.ts';
import { layersOf, type SnapshotRef } from '../domain/manifest.ts';
import { failureOf } from '../temporal/failures.ts';
import { messageOf } from '../util/errors.ts';
import { shuffled } from '../util/shuffled.ts';
import { SingleFlight } from '../util/single-flight.ts';
import { hostUnreachable } from './channel/index.ts';
import type { DurableSnapshots } from './durable-snapshots.ts';
import type { Answer, Fleet } from './index.ts';
import { scoreOf } from './scoring.ts';

/** The best of a few is nearly as good as the best of all, and costs the same in a fleet of any size. */
const SAMPLE = 4;
/** If that many are full, a try gives up, and the next one asks others. */
const MAX_ASKED = 16;
/** For so long after a host has said that it is full, others are asked first. */
const REFUSAL_KEPT_MS = 10_000;
const MAX_REMEMBERED = 10_000;
const UNSUITABLE: (Offer['verdict'] | undefined)[] = ['incompatible', 'too-large'];
const OFFER_TIMEOUT_MS = 3_000;
/** Once no host has answered in that time. They may only be busy, as with a burst of starts. */
const LAST_RESORT_TIMEOUT_MS = 20_000;
/** About as long as a choice takes to show in the host's own load. */
const SENT_KEPT_MS = 1_000;
const HOLD_MS = 3_000;
/** Clients give up after a minute. */
const CALLER_TIMEOUT_MS = 40_000;
const RETRY_MS = 250;

/** Takes the room that a host has offered, or says why it is gone. */
export type Reserve = (host: string) => Promise<string | undefined>;

function refusalOf(answers: Answer<Offer>[]): NoHost {
  const reasonFor = (verdict: string): string | undefined =>
    answers.flatMap(({ answer }) => (answer?.verdict === verdict && 'reason' in answer ? answer.reason : []))[0];
  const full = reasonFor('full');
  if (full) return { kind: 'exhausted', message: noRoomMessage(full), hope: 'room' };
  const unfit = reasonFor('unfit');
  if (unfit) return { kind: 'unavailable', message: `No host can start a sandbox. ${unfit}`, hope: 'room' };
  const tooLarge = reasonFor('too-large');
  if (tooLarge) return { kind: 'invalid', message: `memoryMB: ${tooLarge}` };
  const incompatible = reasonFor('incompatible');
  if (incompatible && answers.every(({ answer }) => answer)) {
    return { kind: 'failed', message: `No host can run this machine: ${incompatible}.` };
  }
  return { kind: 'unavailable', message: 'No host is taking sandboxes; try again shortly.', hope: 'room' };
}

/** Chooses the host for a machine by asking hosts for offers. The host still has the last word. */
export class Placement {
  readonly #fleet: Fleet;
  readonly #snapshots: DurableSnapshots;
  /** A burst makes the same call many times, and each would take a connection of its own. */
  readonly #offering = new SingleFlight<Offer>();
  readonly #refusedAt = new LRUCache<string, number>({ max: MAX_REMEMBERED, ttl: REFUSAL_KEPT_MS });
  /** Where each wake has claimed room. */
  readonly #claimed = new LRUCache<string, string>({ max: MAX_REMEMBERED, ttl: CALLER_TIMEOUT_MS });
  #sent: { host: string; resources: Need['resources']; at: number }[] = [];

  constructor(fleet: Fleet, snapshots: DurableSnapshots) {
    this.#fleet = fleet;
    this.#snapshots = snapshots;
  }

  /** One try. It does not fail: an outage is a reason to try again. */
  choose(need: Need): Promise<Placed> {
    return this.#choose(need).catch((error: unknown) => ({
      kind: 'unavailable',
      message: messageOf(failureOf(error)),
      hope: 'room',
    }));
  }

  async #choose(need: Need): Promise<Placed> {
    const { resources, snapshot, prefer, leaving, sandbox } = need;
    const live = await this.#fleet.live();
    const able = live.filter((host) => !lackOf(host, need));
    if (able.length === 0 && live[0]) {
      const message = `This sandbox needs a host with ${lackOf(live[0], need)}, and none is up.`;
      return { kind: 'unavailable', message, hope: 'room' };
    }
    const hosts = able.filter((host) => host.name !== leaving && restores(need.vmm, host.vmm));
    const request = { resources, vmm: live.find(({ name }) => name === leaving)?.vmm };
    // The snapshot's own host may be asked without the store, which may be down.
    const own = hosts.filter(({ name }) => name === snapshot?.host);
    const askOwn = (): Promise<Answer<Offer>[]> => this.#offers(own, { resources, snapshotId: snapshot?.id, sandbox });
    const ownFirst = own.some(({ name }) => hosts.length === 1 || (name === prefer && !this.#fleet.isSilent(name)));
    const ownOffers = ownFirst ? await askOwn() : undefined;
    const early = ownOffers && this.#best(ownOffers, need);
    if (early) return early;
    if (!snapshot) return this.#among(hosts, request, need);

    const manifest = await this.#snapshots.manifestOf(snapshot.id);
    if (manifest) {
      const vmm = need.boot ? undefined : manifest.memory?.vmm;
      return this.#among(hosts, { resources, vmm, layers: layersOf(manifest) }, need);
    }
    const offers = ownOffers ?? (await askOwn());
    return this.#best(offers, need) ?? this.#whyNotLocal(snapshot, offers);
  }

  /**
   * Holds a machine briefly while the fleet is full, and for up to `waitMs` while its snapshot is uploaded. A wake is
   * held for as long as its client waits.
   */
  async wait(
    need: Need,
    waitMs: number,
    { signal, reserve }: { signal?: AbortSignal; reserve?: Reserve } = {},
  ): Promise<Placed> {
    const start = Date.now();
    let holdFrom: number | undefined;
    for (;;) {
      let placed = await this.choose(need);
      const message = 'host' in placed && (await reserve?.(placed.host));
      if (message) placed = { kind: 'exhausted', message, hope: 'room' };
      if ('host' in placed || !placed.hope) return placed;
      // From the first refusal, which may itself have taken all of that time.
      if (placed.hope === 'durability' || holdFrom === undefined) holdFrom = Date.now();
      const holdMs = need.sandbox?.waking && placed.kind === 'exhausted' ? CALLER_TIMEOUT_MS : HOLD_MS;
      if (Date.now() > Math.min(holdFrom + holdMs, start + waitMs)) return placed;
      await sleep(RETRY_MS * (0.5 + Math.random()), undefined, { signal });
    }
  }

  /** As `wait`, for a caller that has no use for a refusal. */
  async require(need: Need, reserve?: Reserve): Promise<string> {
    const placed = await this.wait(need, CALLER_TIMEOUT_MS, { reserve });
    if ('host' in placed) return placed.host;
    throw new AenvError(placed.kind, placed.message);
  }

  async #among(hosts: HostRecord[], request: OfferRequest, need: Need): Promise<Placed> {
    const fitting = hosts.filter((host) => restores(host.vmm, request.vmm) && isLargeEnough(host, request.resources));
    // If none fits, a few are asked, to say why.
    const ordered = this.#inOrder(fitting.length > 0 ? fitting : hosts.slice(0, SAMPLE), need);
    const answers: Answer<Offer>[] = [];
    // Hosts that could never run this machine do not count, or a rare kind of host would be missed.
    const suitable = (): number => answers.filter(({ answer }) => !UNSUITABLE.includes(answer?.verdict)).length;
    for (let end = SAMPLE; answers.length < ordered.length && suitable() < MAX_ASKED; end *= SAMPLE) {
      answers.push(...(await this.#offers(ordered.slice(answers.length, end), request)));
      for (const { host, answer } of answers) {
        if (!answer || answer.verdict === 'full' || answer.verdict === 'unfit')
          this.#refusedAt.set(host.name, Date.now());
        else this.#refusedAt.delete(host.name);
      }
      const placed = this.#best(answers, need);
      if (placed) return placed;
    }
    return (await this.#claim(answers, request, need)) ?? refusalOf(answers);
  }

  /** The hosts that the machine has a tie to come first, and those that are draining or have lately refused last. */
  #inOrder(hosts: HostRecord[], { prefer, snapshot, sandbox }: Need): HostRecord[] {
    const tied = [prefer, snapshot?.host, sandbox && this.#claimed.get(sandbox.id)];
    const rankOf = ({ name, draining }: HostRecord): number => {
      if (tied.includes(name)) return -1;
      return draining ? Number.MAX_SAFE_INTEGER : (this.#refusedAt.get(name) ?? 0);
    };
    return shuffled(hosts).sort((a, b) => rankOf(a) - rankOf(b));
  }

  /** A wake's own host may never have room, so it also claims some on one other: the same each time, or all would make room. */
  async #claim(answers: Answer<Offer>[], request: OfferRequest, need: Need): Promise<Placed | undefined> {
    const { sandbox, snapshot } = need;
    if (!sandbox?.waking) return undefined;
    const claimed = this.#claimed.get(sandbox.id);
    const chosen = answers
      .filter(({ host, answer }) => answer?.verdict === 'full' && !host.draining && host.name !== snapshot?.host)
      .map(({ host }) => ({ host, rank: host.name === claimed ? '' : derivedId(sandbox.id, host.name) }))
      .sort((a, b) => a.rank.localeCompare(b.rank))
      .at(0);
    if (!chosen) return undefined;
    this.#claimed.set(sandbox.id, chosen.host.name);
    return this.#best(await this.#offers([chosen.host], { ...request, sandbox }), need);
  }

  async #offers(hosts: HostRecord[], request: OfferRequest): Promise<Answer<Offer>[]> {
    const fleet = this.#fleet;
    const allAreSilent = (await fleet.live()).every(({ name }) => fleet.isSilent(name));
    const timeoutMs = allAreSilent ? LAST_RESORT_TIMEOUT_MS : OFFER_TIMEOUT_MS;
    const key = JSON.stringify([request, timeoutMs]);
    return fleet.callEach(hosts, (host) =>
      this.#offering.run(host.name + key, () => fleet.channel.call(host, 'offer', request, { timeoutMs })),
    );
  }

  #best(answers: Answer<Offer>[], { resources, prefer }: Need): { host: string } | undefined {
    this.#sent = this.#sent.filter(({ at }) => at > Date.now() - SENT_KEPT_MS);
    const [best] = answers
      .flatMap(({ host: { name }, answer }) => {
        if (answer?.verdict !== 'room') return [];
        const sent = this.#sent.filter(({ host }) => host === name).map((choice) => choice.resources);
        return { name, score: name === prefer ? Number.MAX_VALUE : scoreOf({ ...answer, sent }, resources) };
      })
      .sort((a, b) => b.score - a.score);
    if (best) this.#sent.push({ host: best.name, resources, at: Date.now() });
    return best && { host: best.name };
  }

  /** For a snapshot that is not in the store, and that its own host will not start. */
  async #whyNotLocal(snapshot: SnapshotRef, offers: Answer<Offer>[]): Promise<NoHost> {
    const { id, host } = snapshot;
    const lacks = offers.some(({ answer }) => answer?.verdict === 'lacks-snapshot');
    if (lacks || !(await this.#fleet.find(host))) {
      // It may have become durable since it was looked for.
      if (await this.#snapshots.manifestOf(id)) return { ...refusalOf([]), hope: 'durability' };
      return { kind: 'host-lost', message: `Snapshot ${id} was lost on host ${host} before it became durable.` };
    }
    if (offers.some(({ answer }) => !answer)) {
      return { kind: 'unavailable', message: hostUnreachable(host).message, hope: 'room' };
    }
    if (offers.some(({ answer }) => answer?.verdict === 'unfit')) return refusalOf(offers);
    const { durability } = await this.#snapshots.report(id);
    const message = `Snapshot ${id} is not durable yet, and its host ${host} takes no sandboxes; try again shortly.`;
    return { kind: 'exhausted', message, hope: durability === 'failed' ? 'room' : 'durability' };
  }
}
