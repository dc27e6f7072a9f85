// Keeps the pulls of a team without `privateRegistries` away from the operator's networks.
import type { LookupAddress, LookupOptions } from 'node:dns';
import { lookup } from 'node:dns/promises';
import { isIP, type LookupFunction } from 'node:net';
import { networkInterfaces } from 'node:os';
import { destinationOf, isInPublicRange } from '../../domain/closed-ranges.ts';

export class PrivateAddress extends Error {}

function isPublic(text: string): boolean {
  const spelt = (address: string): string => destinationOf(address).toString();
  const own = Object.values(networkInterfaces()).flatMap((addresses = []) => addresses);
  return isInPublicRange(text) && !own.some(({ address }) => spelt(address) === spelt(text));
}

/** One private address is enough to refuse a name, since a proxy may choose any. */
export async function publicAddressesOf(host: string, options?: LookupOptions): Promise<LookupAddress[]> {
  const family = isIP(host);
  const found = family === 0 ? await lookup(host, { ...options, all: true }) : [{ address: host, family }];
  if (found.every(({ address }) => isPublic(address))) return found;
  throw new PrivateAddress();
}

/** A socket connects to just what this has checked, so a name that changes its answer gains nothing. */
export const publicLookup: LookupFunction = (host, options, done) => {
  publicAddressesOf(host, options).then(
    (found) => (options.all ? done(null, found) : done(null, found[0]?.address ?? '', found[0]?.family)),
    (error: unknown) => done(error as NodeJS.ErrnoException, ''),
  );
};
