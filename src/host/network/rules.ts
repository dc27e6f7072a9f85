import { type AddressRange, formatRange } from '../../domain/address-range.ts';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { hostAddress, type NetworkPlan } from './plan.ts';

/** The slot's end of its link to the host. */
export const UPLINK = 'uplink';

const CLOSED_RANGES = [
  '0.0.0.0/8',
  '10.0.0.0/8',
  '100.64.0.0/10',
  '127.0.0.0/8',
  '169.254.0.0/16',
  '172.16.0.0/12',
  '192.0.0.0/24',
  '192.168.0.0/16',
  '198.18.0.0/15',
  '224.0.0.0/3',
];

export interface HostRuleOptions {
  allowedRanges: AddressRange[];
  dnsPorts: { udp: number; tcp: number };
}

/** The host's table. Loading it replaces the one that an earlier run left, in one step. */
export function hostRules(plan: NetworkPlan, { allowedRanges, dnsPorts }: HostRuleOptions): string {
  const guests = `"${plan.linkPrefix}*"`;
  const host = hostAddress(plan);
  const allowed = allowedRanges.map((range) => `iifname ${guests} ip daddr ${formatRange(range)} accept`);
  return `
    table inet ${plan.table}
    delete table inet ${plan.table}
    table inet ${plan.table} {
      chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
      }
      chain prerouting {
        type nat hook prerouting priority dstnat - 1;
        iifname ${guests} ip daddr ${host} udp dport 53 dnat ip to ${host}:${dnsPorts.udp}
        iifname ${guests} ip daddr ${host} tcp dport 53 dnat ip to ${host}:${dnsPorts.tcp}
      }
      chain input {
        type filter hook input priority filter;
        iifname ${guests} ct state established,related accept
        iifname ${guests} ip daddr ${host} udp dport ${dnsPorts.udp} accept
        iifname ${guests} ip daddr ${host} tcp dport ${dnsPorts.tcp} accept
        iifname ${guests} goto refuse
        iifname != "lo" ip daddr ${host} drop
      }
      chain forward {
        type filter hook forward priority filter;
        iifname ${guests} oifname ${guests} goto refuse
        iifname ${guests} tcp flags syn tcp option maxseg size set rt mtu
        oifname ${guests} tcp flags syn tcp option maxseg size set rt mtu
        oifname ${guests} ct state established,related accept
        oifname ${guests} drop
        ${allowed.join('\n')}
        iifname ${guests} ip daddr { ${CLOSED_RANGES.join(', ')} } goto refuse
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
 * are rewritten after routing, which would drop a packet that claims to come from the gateway.
 */
export function slotRules(plan: NetworkPlan, slotAddress: string): string {
  const { address: guest, gateway, tap } = GUEST_NETWORK;
  const host = hostAddress(plan);
  return `
    table ip aenv {
      chain prerouting {
        type filter hook prerouting priority raw;
        iifname "${tap}" ip saddr != ${guest} drop
        iifname "${tap}" ip daddr ${host} reject
        iifname "${tap}" ip daddr ${gateway} ip daddr set ${host}
        iifname "${UPLINK}" ip daddr ${slotAddress} ip daddr set ${guest}
      }
      chain postrouting {
        type filter hook postrouting priority raw;
        oifname "${UPLINK}" ip saddr set ${slotAddress}
        oifname "${tap}" ip saddr ${host} ip saddr set ${gateway}
      }
    }
  `;
}
