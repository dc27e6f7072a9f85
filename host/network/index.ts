import { randomInt } from 'node:crypto';
import { getServers } from 'node:dns';
import { openSync } from 'node:fs';
import { join } from 'node:path';
import { execa } from 'execa';
import type { Logger } from 'pino';
import { z } from 'zod';
import type { UnsealedEgress } from '../../domain/egress.ts';
import { AenvError } from '../../domain/errors.ts';
import { privateFolder } from '../../store/files.ts';
import { type AddressRange, formatRange, parseRange } from '../../util/address-range.ts';
import { Bursts } from '../../util/bursts.ts';
import { messageOf } from '../../util/errors.ts';
import { parseResolver, startDnsRelay } from './dns.ts';
import { Firewall } from './firewall.ts';
import type { Interceptor } from './interceptor.ts';
import { startNameRelay } from './name-relay.ts';
import { Spawner } from '../spawner.ts';
import { FIRST_SLOT, hostAddress, networkNames, type NetworkPlan, relayAddress } from './plan.ts';
import { policyOf } from './policy.ts';
import { claimRange, releaseRange } from './range.ts';
import { isClosed } from './rules.ts';
import { createSlot, Slot, type SlotTools } from './slot.ts';

export type { Slot };

/** Refilling waits this long after a start, so that it does not take a core from that machine's restore. */
const REFILL_DELAY_MS = 250;
const REPAIR_INTERVAL_MS = 2_000;
const TRIM_INTERVAL_MS = 60_000;
const MAX_SPARE_SLOTS = 128;

const Links = z.array(z.object({ ifname: z.string() }));

export interface HostNetworkOptions {
  directory: string;
  /** The folder of `aenv-netns`. */
  nativeDir: string;
  logger: Logger;
  /** @default the first of the usual private ranges that is not routed */
  range?: AddressRange;
  /** Private ranges that guests may reach. */
  allowedRanges?: AddressRange[];
  /** @default the host's */
  resolvers?: string[];
  /** Adds the headers of rules. Without it, a connection to a name with a rule is cut. */
  interceptor?: Interceptor;
  /** The fewest slots to keep ready; after a burst there are as many as it took. @default none, ever */
  spareSlots?: number;
}

const ownAddresses = (plan: NetworkPlan): string[] => [hostAddress(plan), relayAddress(plan)];

/** The host's side of the guests' network: its address range, firewall, relays, and a slot for each machine. */
export class HostNetwork {
  readonly #plan: NetworkPlan;
  readonly #options: HostNetworkOptions;
  readonly #tools: SlotTools;
  readonly #relays: { close(): void }[] = [];
  readonly #demand = new Bursts({ burstMs: 10_000, memoryMs: 600_000 });
  readonly #trimTimer = setInterval(() => this.#trim(), TRIM_INTERVAL_MS).unref();
  readonly #held = new Map<number, Slot | undefined>();
  readonly #spare: Promise<Slot | undefined>[] = [];
  /** Adopted slots that still have the rules of an earlier run. */
  readonly #outdated = new Set<Slot>();
  #firewall: Firewall | undefined;
  #problem: string | undefined;
  #repairTimer: NodeJS.Timeout | undefined;
  #repairing: Promise<void> | undefined;
  #next: number;
  #refillTimer: NodeJS.Timeout | undefined;
  #closed = false;

  private constructor(plan: NetworkPlan, options: HostNetworkOptions) {
    this.#plan = plan;
    this.#tools = { plan, spawner: new Spawner(join(options.nativeDir, 'aenv-netns')) };
    this.#options = options;
    this.#next = randomInt(FIRST_SLOT, plan.range.size);
  }

  static async start(options: HostNetworkOptions): Promise<HostNetwork> {
    const range = await claimRange(await privateFolder(options.directory), options.range);
    const plan = { ...networkNames(options.directory), range, allowedRanges: options.allowedRanges ?? [] };
    // The route keeps packets for ended machines off the host's own network, and shows other homes that the range is taken.
    const claim = [
      `route replace unreachable ${formatRange(range)}`,
      ...ownAddresses(plan).map((address) => `address replace ${address}/32 dev lo`),
    ];
    await execa('ip', ['-batch', '-'], { input: claim.join('\n') });
    const network = new HostNetwork(plan, options);
    try {
      await network.#open();
    } catch (error) {
      await network.detach();
      throw error;
    }
    return network;
  }

  /** The host's own, among the guests'. */
  get address(): string {
    return hostAddress(this.#plan);
  }

  /** Why this host should take no sandboxes: its rules are not as they should be, and could not be restored. */
  get problem(): string | undefined {
    return this.#problem;
  }

  get spareCount(): number {
    return this.#spare.length;
  }

  /** Lets guests reach the server of volumes, at that port of the host's address. */
  async routeVolumes(port: number): Promise<void> {
    while (this.#repairing) await this.#repairing;
    this.#firewall?.setVolumePort(port);
    await this.#repairOnce();
  }

  /** A slot that no machine has used. */
  async acquire(): Promise<Slot> {
    const spare = this.#spare.shift();
    this.#demand.record(performance.now());
    clearTimeout(this.#refillTimer);
    this.#refillTimer = setTimeout(() => {
      this.#refillTimer = undefined;
      void this.refill();
    }, REFILL_DELAY_MS).unref();
    return (await spare) ?? this.#create();
  }

  /** The slot of a VMM that an earlier run started, where `egress` is in force. Adopt them all before the first `acquire`. */
  adopt(index: number, pid: number, egress?: UnsealedEgress): Slot {
    const slot = new Slot(this.#tools, index, openSync(`/proc/${pid}/ns/net`, 'r'), policyOf(egress));
    this.#held.set(index, slot);
    this.#outdated.add(slot);
    // The next repair tries again, and reports it.
    this.#update(slot).catch(() => undefined);
    return slot;
  }

  release(slot: Slot): void {
    this.#outdated.delete(slot);
    slot.close();
    if (this.#held.get(slot.index) === slot) this.#held.delete(slot.index);
  }

  /** Makes spare slots, one at a time, until there are enough or a start needs the cores. */
  async refill(): Promise<void> {
    while (!this.#closed && this.#spare.length < this.#sparesWanted()) {
      if (this.#refillTimer) return;
      const slot = this.#create().catch((error: unknown) => {
        this.#options.logger.warn({ err: error }, 'could not make a spare network slot');
        return undefined;
      });
      this.#spare.push(slot);
      if (!(await slot)) return;
    }
  }

  /** Lets go of everything, and leaves the network working for the machines that still run. */
  async detach(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#refillTimer);
    clearInterval(this.#trimTimer);
    clearInterval(this.#repairTimer);
    await this.#repairing;
    for (const relay of this.#relays.splice(0)) relay.close();
    await Promise.all(this.#spare.splice(0));
    this.#tools.spawner.close();
    for (const slot of this.#held.values()) slot?.close();
    this.#held.clear();
  }

  /** Removes all that `start` and the slots added to the host. */
  async stop(): Promise<void> {
    await this.detach();
    const plan = this.#plan;
    const links = Links.parse(JSON.parse((await execa('ip', ['-json', 'link', 'show'])).stdout));
    const removals = [
      ...links.filter(({ ifname }) => ifname.startsWith(plan.linkPrefix)).map(({ ifname }) => `link delete ${ifname}`),
      ...ownAddresses(plan).map((address) => `address delete ${address}/32 dev lo`),
      `route delete unreachable ${formatRange(plan.range)}`,
    ];
    // The kernel is removing the same links, so some are gone before their turn.
    await execa('ip', ['-force', '-batch', '-'], { input: removals.join('\n'), reject: false });
    await this.#firewall?.remove();
    await releaseRange(this.#options.directory);
  }

  async #open(): Promise<void> {
    const plan = this.#plan;
    const { resolvers = getServers(), interceptor, logger } = this.#options;
    const address = hostAddress(plan);
    const slotAt = (peer: string): Slot | undefined => this.#held.get(parseRange(peer).first - plan.range.first);
    const dns = await startDnsRelay({ address, resolvers: resolvers.map(parseResolver), slotAt });
    this.#relays.push(dns);
    const names = await startNameRelay({
      address,
      sourceAddress: relayAddress(plan),
      resolvers,
      slotAt,
      isClosed: (target) => isClosed(plan, target),
      interceptor,
      logger,
    });
    this.#relays.push(names);
    const firewall = new Firewall({ ...this.#tools, ports: { dns: dns.ports, names: names.ports }, logger });
    this.#firewall = firewall;
    await firewall.ensure();
    this.#repairTimer = setInterval(() => void this.#repairOnce(), REPAIR_INTERVAL_MS).unref();
  }

  #repairOnce(): Promise<void> {
    return (this.#repairing ??= this.#repair().finally(() => (this.#repairing = undefined)));
  }

  async #update(slot: Slot): Promise<void> {
    await slot.updateRules();
    this.#outdated.delete(slot);
  }

  async #repair(): Promise<void> {
    try {
      await this.#firewall?.ensure();
      for (const slot of this.#outdated) await this.#update(slot);
      this.#problem = undefined;
    } catch (error) {
      const problem = `The guests' firewall rules cannot be restored: ${messageOf(error)}`;
      if (problem !== this.#problem) this.#options.logger.error(problem);
      this.#problem = problem;
    }
  }

  #sparesWanted(): number {
    const { spareSlots } = this.#options;
    if (spareSlots === undefined) return 0;
    const free = this.#plan.range.size - FIRST_SLOT - (this.#held.size - this.#spare.length);
    return Math.min(Math.max(spareSlots, this.#demand.peak(performance.now())), MAX_SPARE_SLOTS, free);
  }

  #trim(): void {
    for (const spare of this.#spare.splice(this.#sparesWanted())) void spare.then((slot) => slot && this.release(slot));
  }

  async #create(): Promise<Slot> {
    for (let attempt = 1; ; attempt++) {
      const index = this.#reserveIndex();
      try {
        const slot = await createSlot(this.#tools, index);
        this.#held.set(index, slot);
        return slot;
      } catch (error) {
        this.#held.delete(index);
        // The kernel may not have finished removing the last link of that name.
        if (attempt === 3) throw error;
      }
    }
  }

  /** Goes round the whole range, so that late packets for an ended machine do not reach the next one. */
  #reserveIndex(): number {
    const { range } = this.#plan;
    if (this.#held.size >= range.size - FIRST_SLOT) {
      throw new AenvError('exhausted', `Every address in ${formatRange(range)} is in use; widen AENV_NETWORK_RANGE.`);
    }
    do this.#next = this.#next + 1 < range.size ? this.#next + 1 : FIRST_SLOT;
    while (this.#held.has(this.#next));
    this.#held.set(this.#next, undefined);
    return this.#next;
  }
}
