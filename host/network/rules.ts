import { CLOSED_RANGES, isInClosedRange } from '../../domain/closed-ranges.ts';
import { AGENT_PORT, GUEST_NETWORK, VOLUME_PORT } from '../../domain/guest.ts';
import { addressAt, formatRange, overlaps, parseRange } from '../../util/address-range.ts';
import { hostAddress, LINK_STEM, type NetworkPlan, relayAddress } from './plan.ts';
import type { Policy } from './policy.ts';

/** The slot's end of its link to the host. */
export const UPLINK = 'uplink';

/**
 * A slot sends with a source in this multicast range, and only the host's table turns that into the slot's address. No
 * kernel delivers or forwards a packet from such a source, so without the table a guest reaches nothing.
 */
export const UNJUDGED_SOURCES = parseRange('224.0.0.0/4');
/** The same for the way back: only the host's table gives a packet this TTL, since forwarding takes one off. */
const JUDGED_TTL = 255;

/** What a guest's agent sends on a connection that the host has made. Such a packet can open none of its own. */
const FROM_AGENT = `tcp sport ${AGENT_PORT} tcp flags & ack == ack`;
/** Where the kernel takes the ports for the host's own connections from, by default. */
const EPHEMERAL_PORTS = '32768-65535';

/** Where a slot sends connections for the name relay. `other` takes every other port's, for an egress proxy. */
export const NAME_RELAY_PORTS = { http: 80, https: 443, other: 1080 };

export interface RelayPorts {
  dns: { udp: number; tcp: number };
  names: Record<keyof typeof NAME_RELAY_PORTS, number>;
  /** Absent on a host that serves none. */
  volumes?: number;
}

/** What `outboundChains` decides, for the connections that the host makes on a guest's behalf. */
export const isClosed = ({ range, allowedRanges }: NetworkPlan, address: string): boolean =>
  overlaps(range, parseRange(address)) || isInClosedRange(address, allowedRanges);

const outboundChains = ({ range, allowedRanges }: NetworkPlan): string => `
  chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
  }
  chain outbound {
    ip daddr ${formatRange(range)} goto refuse
    ${allowedRanges.map((allowed) => `ip daddr ${formatRange(allowed)} accept`).join('\n')}
    ip daddr { ${CLOSED_RANGES.map(formatRange).join(', ')} } goto refuse
  }
`;

/**
 * The host's table. Loading it replaces the one that an earlier run left, in one step. An agent is heard without the
 * kernel's connection tracking, which forgets a connection whose commands have been silent for long. The chain that
 * restores a source also refuses the host's addresses, so that no flush can fall between the two. `uplinks` are the
 * interfaces that forward for guests alone.
 */
export function hostRules(plan: NetworkPlan, { dns, names, volumes }: RelayPorts, uplinks: string[]): string {
  const guests = `"${plan.linkPrefix}*"`;
  const host = hostAddress(plan);
  const relay = relayAddress(plan);
  const slotAddress = `ip saddr & ${addressAt({ ...plan.range, first: 0 }, plan.range.size - 1)} | ${addressAt(plan.range, 0)}`;
  return `
    table inet ${plan.table}
    delete table inet ${plan.table}
    table inet ${plan.table} {
      ${outboundChains(plan)}
      chain admit {
        type filter hook prerouting priority raw - 10;
        iifname ${guests} ip saddr ${formatRange(UNJUDGED_SOURCES)} ip saddr set ${slotAddress}
        iifname ${guests} ip daddr != ${host} fib daddr type { local, broadcast } goto refuse
      }
      chain prerouting {
        type nat hook prerouting priority dstnat - 1;
        iifname ${guests} ip daddr ${host} udp dport 53 dnat ip to ${host}:${dns.udp}
        iifname ${guests} ip daddr ${host} tcp dport 53 dnat ip to ${host}:${dns.tcp}
        iifname ${guests} ip daddr ${host} tcp dport 80 dnat ip to ${host}:${names.http}
        iifname ${guests} ip daddr ${host} tcp dport 443 dnat ip to ${host}:${names.https}
        iifname ${guests} ip daddr ${host} tcp dport ${NAME_RELAY_PORTS.other} dnat ip to ${host}:${names.other}
        ${volumes ? `iifname ${guests} ip daddr ${host} tcp dport ${VOLUME_PORT} dnat ip to ${host}:${volumes}` : ''}
      }
      chain input {
        type filter hook input priority filter;
        iifname ${guests} meta nfproto != ipv4 drop
        iifname ${guests} ct state established,related accept
        iifname ${guests} ip daddr ${host} ct status dnat accept
        iifname ${guests} ip daddr ${host} ${FROM_AGENT} tcp dport ${EPHEMERAL_PORTS} accept
        iifname ${guests} goto refuse
        iifname != "lo" ip daddr ${host} drop
        iifname != "lo" ip daddr ${relay} ct state new,invalid,untracked drop
      }
      chain output {
        type filter hook output priority filter;
        oifname ${guests} ip ttl set ${JUDGED_TTL}
        ip saddr ${relay} oifname "lo" tcp flags rst accept
        ip saddr ${relay} oifname "lo" goto refuse
        ip saddr ${relay} oifname ${guests} goto refuse
        ip saddr ${relay} goto outbound
      }
      chain forward {
        type filter hook forward priority filter;
        iifname ${guests} oifname ${guests} goto refuse
        iifname ${guests} tcp flags syn tcp option maxseg size set rt mtu
        oifname ${guests} tcp flags syn tcp option maxseg size set rt mtu
        oifname ${guests} ct state established,related ip ttl set ${JUDGED_TTL} accept
        oifname ${guests} drop
        iifname ${guests} goto outbound
        ${uplinks.map((name) => `iifname "${name}" oifname != "${LINK_STEM}*" drop`).join('\n')}
      }
      chain postrouting {
        type nat hook postrouting priority srcnat;
        ip saddr ${formatRange(plan.range)} ip saddr != ${host} masquerade
      }
    }
  `;
}

/**
 * Translates between the addresses that every guest has and this slot's own, one to one and without state. Sources
 * are rewritten after routing, which would drop a packet that claims to come from the gateway, and after the kernel's
 * own translation, which restores the guest's address when it changes a port. It also closes all that can be known
 * here, where a flush of the host's rules does not reach. The agent's answers keep a true source, so commands go on
 * without the host's table.
 */
export function slotRules(plan: NetworkPlan, index: number): string {
  const slotAddress = addressAt(plan.range, index);
  const { address: guest, gateway, tap } = GUEST_NETWORK;
  const host = hostAddress(plan);
  return `
    table ip aenv {
      ${outboundChains(plan)}
      chain prerouting {
        type filter hook prerouting priority raw;
        iifname "${tap}" ip saddr != ${guest} drop
        iifname "${tap}" ip daddr ${host} reject
        iifname "${tap}" ip daddr ${gateway} ip daddr set ${host}
        iifname "${UPLINK}" ip saddr != ${host} ip ttl != ${JUDGED_TTL} drop
        iifname "${UPLINK}" ip daddr ${slotAddress} ip daddr set ${guest}
      }
      chain forward {
        type filter hook forward priority filter + 1;
        iifname "${tap}" ip daddr ${host} tcp flags & (syn | ack) != syn accept
        iifname "${tap}" ip daddr ${host} tcp dport { 53, 80, 443, ${NAME_RELAY_PORTS.other}, ${VOLUME_PORT} } accept
        iifname "${tap}" ip daddr ${host} udp dport 53 accept
        iifname "${tap}" goto outbound
      }
      chain postrouting {
        type filter hook postrouting priority srcnat + 1;
        oifname "${UPLINK}" ip daddr ${host} ${FROM_AGENT} ip saddr set ${slotAddress} accept
        oifname "${UPLINK}" ip saddr set ${addressAt(UNJUDGED_SOURCES, index)}
        oifname "${tap}" ip saddr ${host} ip saddr set ${gateway}
      }
    }
  `;
}

/** In one step. A new slot has nothing to delete, which would make it wait for the kernel. */
export const replaceSlotRules = (plan: NetworkPlan, index: number): string =>
  `table ip aenv\ndelete table ip aenv\n${slotRules(plan, index)}`;

/** Holds back all that a guest sends but its agent's answers. Packets are dropped, so TCP sends them again later. */
export const muteRules = (plan: NetworkPlan): string => `
  table ip aenv_mute {
    chain forward {
      type filter hook forward priority filter;
      iifname "${GUEST_NETWORK.tap}" ip daddr ${hostAddress(plan)} ${FROM_AGENT} accept
      iifname "${GUEST_NETWORK.tap}" drop
    }
  }
`;

export const UNMUTE_RULES = 'delete table ip aenv_mute\n';

const setOf = (name: string, type: string, elements: string[]): string => `set ${name} {
  type ${type}; flags interval;
  ${elements.length > 0 ? `elements = { ${elements.join(', ')} }` : ''}
}`;

/**
 * A sandbox's own policy, as a second table in its slot, where it lasts as long as the machine. Each packet is judged,
 * so a change also holds for open connections. What is denied by address and may be allowed by name goes to the name
 * relay. That rule is always there: without it the kernel would stop translating the connections that it has made.
 * The relay also gets each new connection to port 443 if there are header rules, and to any port if there is a proxy.
 */
export function policyRules(plan: NetworkPlan, { allowed, denied, names, resolves, rules, proxy }: Policy): string {
  const { gateway, tap } = GUEST_NETWORK;
  const host = hostAddress(plan);
  const isDenied = `iifname "${tap}" ip daddr != ${host} ip daddr != @allowed ip daddr @denied`;
  const isDirect = `iifname "${tap}" ip daddr != ${host} meta l4proto tcp`;
  const opens = `${isDirect} tcp flags & (syn | ack) == syn`;
  return `
    table ip aenv_policy
    delete table ip aenv_policy
    table ip aenv_policy {
      ${setOf('allowed', 'ipv4_addr', allowed.map(formatRange))}
      ${setOf('denied', 'ipv4_addr', denied.map(formatRange))}
      ${setOf('by_name', 'inet_service', names.length > 0 ? ['80', '443'] : [])}
      chain refuse {
        meta l4proto tcp reject with tcp reset
        reject
      }
      chain dns {
        type filter hook prerouting priority raw - 1;
        ${resolves ? '' : `iifname "${tap}" ip daddr ${gateway} meta l4proto { tcp, udp } th dport 53 goto refuse`}
      }
      chain names {
        type nat hook prerouting priority dstnat;
        ${isDenied} tcp dport @by_name dnat to ${host}
        ${isDenied} accept
        ${rules ? `${opens} tcp dport 443 dnat to ${host}` : ''}
        ${proxy ? `${opens} tcp dport { 80, 443 } dnat to ${host}` : ''}
        ${proxy ? `${opens} dnat to ${host}:${NAME_RELAY_PORTS.other}` : ''}
      }
      chain forward {
        type filter hook forward priority filter;
        ${isDenied} ct state invalid drop
        ${isDenied} goto refuse
        ${(rules ?? proxy) ? `${isDirect} ct state invalid drop` : ''}
        ${proxy ? `${isDirect} goto refuse` : ''}
      }
    }
  `;
}
