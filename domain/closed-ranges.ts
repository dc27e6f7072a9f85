import ipaddr from 'ipaddr.js';
import { type AddressRange, overlaps, parseRange } from '../util/address-range.ts';

/** Where nothing connects on a user's behalf, unless the operator allows it. */
export const CLOSED_RANGES = [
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
  // Clouds' own services at public addresses. Most metadata services are in the ranges above.
  '168.63.129.16/32', // Azure's platform
  '161.26.0.0/16', // IBM Cloud's infrastructure services
  '166.8.0.0/14', // IBM Cloud's service endpoints
].map(parseRange);

/** `address` is IPv4. */
export function isInClosedRange(address: string, allowedRanges: AddressRange[]): boolean {
  const holds = overlaps.bind(undefined, parseRange(address));
  return CLOSED_RANGES.some(holds) && !allowedRanges.some(holds);
}

const GLOBAL_UNICAST = ipaddr.parseCIDR('2000::/3');
/** An IPv4 address as a socket or a NAT64 gateway takes it. */
const CARRIERS = ['::ffff:0:0/96', '64:ff9b::/96'].map((range) => ipaddr.parseCIDR(range));

/** Where a packet to this address ends up, in one spelling. */
export function destinationOf(text: string): ipaddr.IPv4 | ipaddr.IPv6 {
  const address = ipaddr.parse(text);
  const isCarried = address.kind() === 'ipv6' && CARRIERS.some((range) => address.match(range));
  return ipaddr.fromByteArray(address.toByteArray().slice(isCarried ? -4 : 0));
}

/** Of IPv4 or IPv6. */
export function isInPublicRange(text: string): boolean {
  const address = destinationOf(text);
  if (address.kind() === 'ipv4') return !isInClosedRange(address.toString(), []);
  return address.match(GLOBAL_UNICAST) && address.range() === 'unicast';
}
