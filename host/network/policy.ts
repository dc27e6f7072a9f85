import type { UnsealedEgress } from '../../domain/egress.ts';
import { isNamePattern, matchesName } from '../../domain/network.ts';
import { type AddressRange, overlaps, parseRange } from '../../util/address-range.ts';

const EVERYTHING = parseRange('0.0.0.0/0');

/** The name server of E2B's guests. Policies are written with it in mind, so the host's relay stands in for it. */
const E2B_RESOLVER = parseRange('8.8.8.8');

/** An `Egress` as the host applies it. Only its numbers reach the firewall, never the user's text. */
export interface Policy extends Pick<UnsealedEgress, 'rules' | 'proxy' | 'teamId'> {
  allowed: AddressRange[];
  denied: AddressRange[];
  /** Patterns in lower case. */
  names: string[];
  /** Whether the guest may use the host's DNS relay. */
  resolves: boolean;
  /** Whether it may ask there for more than `names`. A query carries data to whoever serves its name. */
  resolvesAnyName: boolean;
}

/** Sorted, and without those inside another, since a set of nftables refuses overlaps. Guests have no IPv6. */
function rangesOf(entries: string[]): AddressRange[] {
  const ranges = entries.filter((entry) => !entry.includes(':')).map(parseRange);
  let end = 0;
  return ranges
    .sort((a, b) => a.first - b.first || b.size - a.size)
    .filter(({ first, size }) => {
      if (first < end) return false;
      end = first + size;
      return true;
    });
}

export function policyOf(egress: UnsealedEgress = {}): Policy {
  const { allowInternetAccess, allowOut = [], denyOut = [], dnsServers, rules, proxy, teamId } = egress;
  const names = allowOut.filter(isNamePattern).map((name) => name.toLowerCase());
  const addresses = allowOut.filter((entry) => !isNamePattern(entry));
  const allowed = rangesOf(names.length > 0 ? [...addresses, ...(dnsServers ?? [])] : addresses);
  const denied = allowInternetAccess === false ? [EVERYTHING] : rangesOf(denyOut);
  const holdsResolver = (ranges: AddressRange[]): boolean => ranges.some((range) => overlaps(range, E2B_RESOLVER));
  const resolvesAnyName = holdsResolver(allowed) || !holdsResolver(denied);
  const resolves = resolvesAnyName || (names.length > 0 && !dnsServers);
  return { allowed, denied, names, resolves, resolvesAnyName, rules, proxy, teamId };
}

/** Allowing restricts nothing. */
export const isOpen = (policy: Policy): boolean => policy.denied.length === 0;

/** Whether connections come to the name relay that their address alone would let out. */
export const diverts = ({ rules, proxy }: Policy): boolean => (rules ?? proxy) !== undefined;

export const allowsName = ({ names }: Policy, name: string): boolean =>
  names.some((pattern) => matchesName(pattern, name));

export function allowsAddress({ allowed, denied }: Policy, address: string): boolean {
  const holds = overlaps.bind(undefined, parseRange(address));
  return allowed.some(holds) || !denied.some(holds);
}
