// Which addresses a team's webhook may reach.
import { lookup } from 'node:dns/promises';
import { BlockList, isIP, isIPv6 } from 'node:net';
import { networkInterfaces } from 'node:os';
import { type Client, Connection } from '@temporalio/client';
import { LRUCache } from 'lru-cache';
import type { Settings } from '../../config/settings/schema.ts';
import { destinationOf, isInPublicRange } from '../../domain/closed-ranges.ts';
import type { Fleet } from '../../fleet/index.ts';
import { hasCode } from '../../util/errors.ts';

const SERVICES_CACHED_MS = 60_000;

/** The URL's host, without the brackets of an IPv6 address. */
export const hostOf = (url: string | URL): string => new URL(url).hostname.replace(/^\[|\]$/g, '');

/** The names or addresses of the API's domain, Temporal and its UI, the database, the store and the hosts. */
export async function servicesOf(parts: { settings: Settings; client: Client; fleet: Fleet }): Promise<string[]> {
  const { settings, client, fleet } = parts;
  const temporal = client.connection instanceof Connection ? `grpc://${client.connection.options.address}` : undefined;
  const { domain, temporalUiUrl, databaseUrl, s3Endpoint } = settings;
  const urls = [
    domain && `https://api.${domain}`,
    temporal,
    temporalUiUrl,
    databaseUrl,
    s3Endpoint,
    ...(await fleet.live()).map(({ url }) => url),
  ];
  return urls.flatMap((url = '') => (URL.canParse(url) && hostOf(url)) || []);
}

export class AddressPolicy {
  readonly #allowed = new BlockList();
  readonly #services: () => Promise<string[]>;
  readonly #resolved = new LRUCache<string, string[]>({
    max: 10_000,
    ttl: SERVICES_CACHED_MS,
    ignoreFetchAbort: true,
    fetchMethod: (host) =>
      lookup(host, { all: true }).then(
        (found) => found.map(({ address }) => address),
        (error: unknown) => {
          if (hasCode(error, 'ENOTFOUND')) return [];
          throw error;
        },
      ),
  });

  /** `services` gives the names or addresses of the platform's other machines, which may be public ones. */
  constructor(allowedRanges: string[], services: () => Promise<string[]>) {
    for (const [address = '', prefix] of allowedRanges.map((range) => range.split('/'))) {
      this.#allowed.addSubnet(address, Number(prefix), isIPv6(address) ? 'ipv6' : 'ipv4');
    }
    this.#services = services;
  }

  /** Those of the addresses that a webhook may reach. */
  async permitted(addresses: string[]): Promise<string[]> {
    const isAllowed = (address: string): boolean => {
      const destination = destinationOf(address);
      return this.#allowed.check(destination.toString(), destination.kind());
    };
    const open = addresses.filter((address) => isAllowed(address) || isInPublicRange(address));
    if (open.every(isAllowed)) return open;
    const own = await this.#own();
    return open.filter((address) => isAllowed(address) || !own.has(destinationOf(address).toString()));
  }

  async #own(): Promise<Set<string>> {
    const local = Object.values(networkInterfaces()).flatMap((links = []) => links.map(({ address }) => address));
    const others = await Promise.all(
      (await this.#services()).map(async (host) => (isIP(host) ? host : this.#resolved.forceFetch(host))),
    );
    return new Set([...local, ...others.flat()].map((address) => destinationOf(address).toString()));
  }
}
