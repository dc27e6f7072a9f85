import { randomInt } from 'node:crypto';
import { getServers } from 'node:dns';
import { readFile, readlink, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { execa } from 'execa';
import type { Logger } from 'pino';
import { z } from 'zod';
import { type AddressRange, formatRange, parseRange } from '../../domain/address-range.ts';
import { AenvError } from '../../domain/errors.ts';
import { FORMAT, Format } from '../../domain/record.ts';
import { privateFolder, readRecord, replaceFile } from '../../store/files.ts';
import { currentBootId } from '../process.ts';
import { type DnsRelay, parseResolver, startDnsRelay } from './dns.ts';
import { FIRST_SLOT, hostAddress, networkNames, type NetworkPlan } from './plan.ts';
import { chooseRange } from './range.ts';
import { hostRules } from './rules.ts';
import { createSlot, Slot } from './slot.ts';

export type { Slot };

const FORWARDING = '/proc/sys/net/ipv4/ip_forward';

/** Refilling waits this long after a start, so that it does not take a core from that machine's restore. */
const REFILL_DELAY_MS = 250;

/** The range that a run has claimed and not given back, and the kernel and namespace that it did so in. */
const Claim = z.object({ format: Format, range: z.cidrv4(), place: z.string() });

const Links = z.array(z.object({ ifname: z.string() }));

export interface HostNetworkOptions {
  directory: string;
  logger: Logger;
  /** @default the first of the usual private ranges that is not routed */
  range?: AddressRange;
  /** Private ranges that guests may reach. */
  allowedRanges?: AddressRange[];
  /** @default the host's */
  resolvers?: string[];
  /** How many slots to keep ready. @default 0 */
  spareSlots?: number;
}

async function claimRange(path: string, wanted: AddressRange | undefined): Promise<AddressRange> {
  const place = `${currentBootId()} ${await readlink('/proc/self/ns/net')}`;
  const claim = await readRecord(path, Claim).catch(() => undefined);
  if (claim?.place === place) {
    if (wanted && formatRange(wanted) !== claim.range) {
      throw new AenvError(
        'conflict',
        `Machines of the last run may still use ${claim.range}; start with that AENV_NETWORK_RANGE and stop cleanly before changing it.`,
      );
    }
    return parseRange(claim.range);
  }
  const range = await chooseRange(wanted);
  await replaceFile(path, JSON.stringify({ format: FORMAT, range: formatRange(range), place }));
  return range;
}

/** The host's side of the guests' network: its address range, firewall, name relay, and a slot for each machine. */
export class HostNetwork {
  readonly #plan: NetworkPlan;
  readonly #options: HostNetworkOptions;
  readonly #dns: DnsRelay;
  readonly #held = new Map<number, Slot | undefined>();
  readonly #spare: Promise<Slot | undefined>[] = [];
  #next: number;
  #refillTimer: NodeJS.Timeout | undefined;
  #closed = false;

  private constructor(plan: NetworkPlan, dns: DnsRelay, options: HostNetworkOptions) {
    this.#plan = plan;
    this.#dns = dns;
    this.#options = options;
    this.#next = randomInt(FIRST_SLOT, plan.range.size);
  }

  static async start(options: HostNetworkOptions): Promise<HostNetwork> {
    const range = await claimRange(join(await privateFolder(options.directory), 'claim.json'), options.range);
    const plan = { ...networkNames(options.directory), range };
    // The route keeps packets for ended machines off the host's own network, and shows other homes that the range is taken.
    const claim = [`route replace unreachable ${formatRange(range)}`, `address replace ${hostAddress(plan)}/32 dev lo`];
    await execa('ip', ['-batch', '-'], { input: claim.join('\n') });
    const dns = await startDnsRelay(hostAddress(plan), (options.resolvers ?? getServers()).map(parseResolver));
    const network = new HostNetwork(plan, dns, options);
    try {
      const rules = hostRules(plan, { allowedRanges: options.allowedRanges ?? [], dnsPorts: dns.ports });
      await execa('nft', ['-f', '-'], { input: rules });
      if ((await readFile(FORWARDING, 'utf8')).trim() !== '1') await writeFile(FORWARDING, '1');
    } catch (error) {
      dns.close();
      throw error;
    }
    return network;
  }

  /** A slot that no machine has used. */
  async acquire(): Promise<Slot> {
    const spare = this.#spare.shift();
    clearTimeout(this.#refillTimer);
    this.#refillTimer = setTimeout(() => void this.refill(), REFILL_DELAY_MS).unref();
    return (await spare) ?? this.#create();
  }

  /** The slot of a VMM that an earlier run started. Adopt them all before the first `acquire`. */
  adopt(index: number, pid: number): Slot {
    const slot = new Slot(this.#plan, index, pid);
    this.#held.set(index, slot);
    return slot;
  }

  release(slot: Slot): void {
    slot.close();
    if (this.#held.get(slot.index) === slot) this.#held.delete(slot.index);
  }

  /** Makes spare slots, one at a time, until there are enough. */
  async refill(): Promise<void> {
    while (!this.#closed && this.#spare.length < (this.#options.spareSlots ?? 0)) {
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
    this.#dns.close();
    await Promise.all(this.#spare.splice(0));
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
      `address delete ${hostAddress(plan)}/32 dev lo`,
      `route delete unreachable ${formatRange(plan.range)}`,
    ];
    // The kernel is removing the same links, so some are gone before their turn.
    await execa('ip', ['-force', '-batch', '-'], { input: removals.join('\n'), reject: false });
    await execa('nft', ['-f', '-'], { input: `table inet ${plan.table}\ndelete table inet ${plan.table}\n` });
    await rm(join(this.#options.directory, 'claim.json'), { force: true });
  }

  async #create(): Promise<Slot> {
    for (let attempt = 1; ; attempt++) {
      const index = this.#reserveIndex();
      try {
        const slot = await createSlot(this.#plan, index);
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
