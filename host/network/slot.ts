import { closeSync } from 'node:fs';
import type { UnsealedEgress } from '../../domain/egress.ts';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { type Endpoint, endpointOf } from '../../domain/network.ts';
import { addressAt } from '../../util/address-range.ts';
import { forwardFrom } from './forwarding.ts';
import type { Spawner, Program } from '../spawner.ts';
import { hostAddress, linkName, type NetworkPlan } from './plan.ts';
import { allowsName, diverts, isOpen, type Policy, policyOf } from './policy.ts';
import { muteRules, policyRules, replaceSlotRules, slotRules, UNMUTE_RULES, UPLINK } from './rules.ts';

// Each link has two ends and nothing else, so all links share these, and none waits for ARP.
const HOST_END_MAC = '02:ae:00:00:01:01';
const SLOT_END_MAC = '02:ae:00:00:01:02';

const SYSCTLS = { 'ipv4/ip_forward': '1', 'ipv6/conf/default/disable_ipv6': '1' };

const ip = (commands: string[]): Program => ({ program: 'ip', args: ['-batch', '-'], input: commands.join('\n') });
const nft = (rules: string): Program => ({ program: 'nft', args: ['-f', '-'], input: rules });

export interface SlotTools {
  plan: NetworkPlan;
  spawner: Spawner;
}

/**
 * A network namespace for one machine. It has no name and no mount: only this process's descriptor and the VMM keep
 * it alive, so the kernel removes it, with its links, however they end.
 */
export class Slot {
  readonly index: number;
  /** Where the host reaches the guest. */
  readonly address: string;
  readonly namespacePath: string;
  /** One for each connection through the name relay. They are called when the policy changes or the slot closes. */
  readonly watchers = new Set<() => void>();
  /** The HTTP/2 requests on those connections. */
  readonly streams = { open: 0 };
  readonly #tools: SlotTools;
  readonly #descriptor: number;
  /** Undefined while the namespace is known to have no rules for a policy. */
  #policy: Policy | undefined;
  #changing: Promise<unknown> | undefined;
  #closed = false;

  /** Takes over `descriptor`. `policy` is the one in force, if the namespace is not new. */
  constructor(tools: SlotTools, index: number, descriptor: number, policy?: Policy) {
    this.index = index;
    this.address = addressAt(tools.plan.range, index);
    this.namespacePath = `/proc/${process.pid}/fd/${descriptor}`;
    this.#tools = tools;
    this.#descriptor = descriptor;
    this.#policy = policy;
  }

  /**
   * Replaces the guest's policy in one step, or fails and leaves the old one. Await it before the guest's CPUs run. On
   * a new slot, a policy that denies and diverts nothing costs nothing.
   */
  async enforce(egress: UnsealedEgress | undefined): Promise<void> {
    const policy = policyOf(egress);
    await this.#inTurn(async () => {
      if (!this.#policy && isOpen(policy) && !diverts(policy)) return;
      await this.#load(policyRules(this.#tools.plan, policy));
      this.#policy = policy;
      this.#tellWatchers();
    });
  }

  /** Loads the rules that every slot has, in place of those that an earlier run gave it. */
  updateRules(): Promise<void> {
    return this.#inTurn(() => this.#load(replaceSlotRules(this.#tools.plan, this.index)));
  }

  /** For a guest that runs before its policy is known: until `unmute`, only its agent is heard. */
  mute(): Promise<void> {
    return this.#inTurn(() => this.#load(muteRules(this.#tools.plan)));
  }

  unmute(): Promise<void> {
    return this.#inTurn(() => this.#load(UNMUTE_RULES));
  }

  /** Undefined if nothing may come to the name relay: it has never had a policy, or is closed. */
  get policy(): Policy | undefined {
    return this.#closed ? undefined : this.#policy;
  }

  /** Whether the DNS relay may pass on whatever the guest asks, and not only the names that it `allows`. */
  get resolvesAnyName(): boolean {
    return this.#policy?.resolvesAnyName ?? true;
  }

  allows(name: string): boolean {
    return this.policy !== undefined && allowsName(this.policy, name);
  }

  /** What the guest dialled for the connection that has come from `sourcePort` to that port of the name relay. */
  async dialled(relayPort: number, sourcePort: number): Promise<Endpoint> {
    const { plan, spawner } = this.#tools;
    const ends = { server: `${hostAddress(plan)}:${relayPort}`, client: `${GUEST_NETWORK.address}:${sourcePort}` };
    return endpointOf(await spawner.originalDestination(this.namespacePath, ends));
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#tellWatchers();
    // Another slot could get the descriptor's number, and with it the rules that are on their way to this one.
    if (this.#changing) void this.#changing.then(() => closeSync(this.#descriptor));
    else closeSync(this.#descriptor);
  }

  async #inTurn(work: () => Promise<void>): Promise<void> {
    while (this.#changing) await this.#changing;
    if (this.#closed) throw new Error('the network slot has been released');
    const change = work();
    this.#changing = change.catch(() => undefined).then(() => (this.#changing = undefined));
    await change;
  }

  async #load(rules: string): Promise<void> {
    await this.#tools.spawner.run(nft(rules), this.namespacePath);
  }

  #tellWatchers(): void {
    for (const watcher of this.watchers) watcher();
  }
}

export async function createSlot(tools: SlotTools, index: number): Promise<Slot> {
  const { plan, spawner } = tools;
  const slot = new Slot(tools, index, await spawner.createNamespace(SYSCTLS));
  const { address: guest, gateway, prefixLength, mac, gatewayMac, tap } = GUEST_NETWORK;
  const link = linkName(plan, index);
  const host = hostAddress(plan);
  const onHost = [
    `link add ${link} address ${HOST_END_MAC} type veth peer ${UPLINK} address ${SLOT_END_MAC} netns ${slot.namespacePath}`,
    `link set ${link} up`,
    `route add ${slot.address}/32 dev ${link} src ${host}`,
    `neigh add ${slot.address} lladdr ${SLOT_END_MAC} dev ${link} nud permanent`,
  ];
  const inSlot = [
    `tuntap add ${tap} mode tap`,
    `link set ${tap} address ${gatewayMac} up`,
    `address add ${gateway}/${prefixLength} dev ${tap}`,
    `neigh add ${guest} lladdr ${mac} dev ${tap} nud permanent`,
    `link set ${UPLINK} up`,
    `route add default via ${host} dev ${UPLINK} onlink`,
    `neigh add ${host} lladdr ${HOST_END_MAC} dev ${UPLINK} nud permanent`,
  ];
  try {
    await spawner.run(ip(onHost));
    await Promise.all([spawner.run(ip(inSlot), slot.namespacePath), forwardFrom(link)]);
    await spawner.run(nft(slotRules(plan, index)), slot.namespacePath);
    return slot;
  } catch (error) {
    slot.close();
    throw error;
  }
}
