import { once } from 'node:events';
import { closeSync, openSync } from 'node:fs';
import { execa } from 'execa';
import { addressAt } from '../../domain/address-range.ts';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { hostAddress, linkName, type NetworkPlan } from './plan.ts';
import { slotRules, UPLINK } from './rules.ts';

// Each link has two ends and nothing else, so all links share these, and none waits for ARP.
const HOST_END_MAC = '02:ae:00:00:01:01';
const SLOT_END_MAC = '02:ae:00:00:01:02';

/**
 * A network namespace for one machine. It has no name and no mount: only this process's descriptor and the VMM keep
 * it alive, so the kernel removes it, with its links, however they end.
 */
export class Slot {
  readonly index: number;
  /** Where the host reaches the guest. */
  readonly address: string;
  readonly namespacePath: string;
  #descriptor: number | undefined;

  /** Takes hold of the namespace that process `pid` is in. */
  constructor(plan: NetworkPlan, index: number, pid: number) {
    this.index = index;
    this.address = addressAt(plan.range, index);
    this.#descriptor = openSync(`/proc/${pid}/ns/net`, 'r');
    this.namespacePath = `/proc/${process.pid}/fd/${this.#descriptor}`;
  }

  close(): void {
    if (this.#descriptor !== undefined) closeSync(this.#descriptor);
    this.#descriptor = undefined;
  }
}

async function newNamespace(plan: NetworkPlan, index: number): Promise<Slot> {
  // `tee` turns forwarding on, and its echo tells us that it is in the new namespace.
  const holder = execa('unshare', ['--net', 'tee', '/proc/sys/net/ipv4/ip_forward'], { detached: true });
  try {
    holder.stdin.write('1\n');
    await Promise.race([once(holder.stdout, 'data'), holder]);
    if (holder.pid === undefined) throw new Error('unshare did not start');
    return new Slot(plan, index, holder.pid);
  } finally {
    holder.stdin.end();
    await holder;
  }
}

export async function createSlot(plan: NetworkPlan, index: number): Promise<Slot> {
  const slot = await newNamespace(plan, index);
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
  // Detached, so that Ctrl-C does not fail a start that is under way.
  const run = (file: string, args: string[], input: string): Promise<unknown> =>
    execa(file, args, { input, detached: true });
  const enter = `--net=${slot.namespacePath}`;
  try {
    await run('ip', ['-batch', '-'], onHost.join('\n'));
    await run('nsenter', [enter, 'ip', '-batch', '-'], inSlot.join('\n'));
    await run('nsenter', [enter, 'nft', '-f', '-'], slotRules(plan, slot.address));
    return slot;
  } catch (error) {
    slot.close();
    throw error;
  }
}
